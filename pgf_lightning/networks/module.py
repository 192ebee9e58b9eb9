"""Any `nn.Module` as a function of its parameters that require gradients."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from pgf_lightning._utils.locks import lock_of


def check_module(module: nn.Module) -> None:
    """Refuse layers whose output on a row is not a fixed function of that row and the weights."""
    if not isinstance(module, nn.Module):
        raise ValueError(f"network must be a torch.nn.Module, not {type(module).__name__}")
    for name, layer in module.named_modules():
        label = f"layer '{name}' ({type(layer).__name__})"
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
            raise ValueError(
                f"{label} uses batch statistics, but rows arrive one at a time. "
                "Call .eval() on it if it has running statistics, or use LayerNorm or GroupNorm"
            )
        if isinstance(layer, _DropoutNd) and layer.training and layer.p > 0:
            raise ValueError(f"{label} is random in training mode. Call .eval() on the network")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("the network has no parameter with requires_grad=True, so there is nothing to learn")


_CHUNK_VALUES = 2**22


class ModuleNetwork:
    """Any module as a function of its flat weights. It runs in its own precision, and is never changed.

    Args:
        module: Maps rows (n, ...) to outputs (n, K). Its parameters with `requires_grad` are the weights.
        example: One row of inputs, (1, ...).

    Attributes:
        weights: The module's current weights, (D,).

    Raises:
        ValueError: If the module fails on the example, or gives random outputs.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        self.module = module
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.num_weights = sum(self.sizes)
        self.weights = torch.cat([p.detach().flatten() for p in self.parameters.values()])
        self._example, self.input_shape = example, example.shape[1:]
        self.num_outputs, self.width = self._probe()
        owners = groupby(self.parameters.items(), key=lambda item: item[0].rpartition(".")[0])
        self.layer_sizes: Sequence[int] = [sum(parameter.numel() for _, parameter in items) for _, items in owners]

    def evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        if self._evaluates_in_batches:
            return vmap(self._call, in_dims=(0, None))(weights, x)
        return torch.stack([self._call(one, x) for one in weights])

    def evaluator(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(self.evaluate, weights.to(self.weights.dtype).contiguous())

    def linearize(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if len(x) > 1 and self._linearizes_in_batches:
            results = [self._linearize_batch(member, x) for member in weights]
        else:
            results = [self._linearize_row(member, row) for member in weights for row in x.split(1)]
        outputs, jacobians = (torch.stack(parts).double() for parts in zip(*results, strict=True))
        shape = len(weights), len(x) * self.num_outputs
        return outputs.view(shape), jacobians.view(*shape, self.num_weights)

    def extrapolate(self, point: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        if point is weights:
            return self.evaluate(weights, x).double()
        moves, size = (weights - point)[..., None], max(_CHUNK_VALUES // (weights.numel() * self.num_outputs), 1)
        parts = (
            outputs + (jacobian @ moves)[..., 0]
            for outputs, jacobian in map(partial(self.linearize, point), x.split(size))
        )
        return torch.cat(list(parts), 1).view(len(weights), len(x), -1)

    def check_differentiable(self) -> None:
        """Raise unless gradients reach every parameter that the outputs depend on."""
        advice = 'Use subspace="weights", which needs no gradients'
        # round(), sign() and detach() raise nothing: their slope is zero wherever the weights are.
        offsets = torch.randn(16, self.num_weights, generator=torch.Generator().manual_seed(0))
        trials = self.weights + offsets.to(self.weights)
        try:
            slopes = torch.cat([self._linearize_row(trial, self._example)[1] for trial in trials])
        except RuntimeError as error:
            raise ValueError(f"the network cannot be differentiated ({error}). {advice}") from error
        unmoved = self._call(self.weights, self._example)
        for name, part in zip(self.parameters, torch.arange(self.num_weights).split(self.sizes), strict=True):
            if not slopes[:, part].any():
                moved = self.weights.repeat(len(trials), 1)
                moved[:, part] = trials[:, part]
                if (self.evaluate(moved, self._example) - unmoved).abs().max() > 1e-5 * unmoved.abs().max():
                    raise ValueError(f"the network has no gradient for its parameter '{name}'. {advice}")

    def _call(self, weights: Tensor, x: Tensor) -> Tensor:
        parts = zip(self.parameters.items(), weights.to(self.weights.dtype).split(self.sizes), strict=True)
        named = {name: part.view(parameter.shape) for (name, parameter), part in parts}
        with lock_of(self.module):  # The call swaps the module's parameters while it runs.
            outputs = functional_call(self.module, named, (x.to(self.weights.dtype, copy=True),))
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
            received = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ValueError(f"the network must return a tensor of shape ({len(x)}, K), not {received}")
        return outputs.reshape(len(x), -1)

    def _linearize_row(self, weights: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), lock_of(self.module), _without_cudnn():
            leaf = weights.to(self.weights.dtype, copy=True).requires_grad_()
            outputs = self._call(leaf, row)[0]
            gradients = [torch.autograd.grad(output, leaf, retain_graph=True)[0] for output in outputs]
        return outputs.detach(), torch.stack(gradients)

    def _linearize_batch(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        def twice(weights: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            outputs = self._call(weights, row.unsqueeze(0))[0]
            return outputs, outputs

        with torch.inference_mode(False):  # Within it, some releases of torch give a Jacobian of zeros.
            jacobians, outputs = vmap(jacrev(twice, has_aux=True), in_dims=(None, 0))(weights.clone(), x.clone())
        return outputs, jacobians

    @cached_property
    def _evaluates_in_batches(self) -> bool:
        return _runs(lambda: vmap(self._call, in_dims=(0, None))(self.weights.expand(2, -1), self._example))

    @cached_property
    def _linearizes_in_batches(self) -> bool:
        return _runs(lambda: self._linearize_batch(self.weights, torch.cat([self._example] * 2)))

    def _probe(self) -> tuple[int, int]:
        """The number of outputs, and the largest output of any layer."""
        sizes: list[int] = []

        def record(layer: nn.Module, inputs: object, output: object) -> None:
            parts = output if isinstance(output, tuple) else (output,)
            sizes.extend(part.numel() for part in parts if isinstance(part, Tensor))

        hooks = [layer.register_forward_hook(record) for layer in self.module.modules()]
        try:
            first, second = (self._call(self.weights, self._example) for _ in range(2))
        except RuntimeError as error:
            shape = tuple(self._example.shape)
            raise ValueError(f"the network fails on inputs of shape {shape}: {error}") from error
        finally:
            for hook in hooks:
                hook.remove()
        if not torch.allclose(first, second, equal_nan=True):
            raise ValueError("the network gives different outputs for the same row. Call .eval() on it")
        return first.shape[1], max(sizes)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """It differentiates recurrent layers in training mode only. `cudnn.flags` would reset the user's other flags."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _runs(attempt: Callable[[], object]) -> bool:
    """Whether vmap copes with the module. Recurrent layers, NumPy calls and branches defeat it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop")
        try:
            attempt()
        except RuntimeError, UserWarning:
            return False
    return True
