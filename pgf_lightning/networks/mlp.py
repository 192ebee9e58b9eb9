"""The built-in multilayer perceptron.

The flat weights hold one matrix (units, inputs + 1) for each layer, row by row, with the bias last.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]  # May overwrite its input.
    backward: Callable[[Tensor, Tensor], Tensor]  # (gradient, pre-activation) -> gradient


ActivationName = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "tanh", "sigmoid"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": Activation(torch.relu, torch.relu_, lambda g, a: g * (a > 0)),
    "leaky_relu": Activation(functional.leaky_relu, functional.leaky_relu_, lambda g, a: g.where(a > 0, 0.01 * g)),
    "elu": Activation(functional.elu, functional.elu_, lambda g, a: g * a.clamp(max=0).exp()),
    "gelu": Activation(functional.gelu, torch.ops.aten.gelu_.default, torch.ops.aten.gelu_backward.default),
    "silu": Activation(functional.silu, torch.ops.aten.silu_.default, torch.ops.aten.silu_backward.default),
    "softplus": Activation(functional.softplus, functional.softplus, lambda g, a: g * a.sigmoid()),
    "tanh": Activation(torch.tanh, torch.tanh_, lambda g, a: g * (1 - a.tanh().square())),
    "sigmoid": Activation(torch.sigmoid, torch.sigmoid_, lambda g, a: g * a.sigmoid() * (-a).sigmoid()),
}


class MLP:
    """Dense layers with a linear output. Without hidden layers it is a linear model.

    Args:
        num_inputs: The width of a row.
        hidden: The units in each hidden layer.
        num_outputs: K.
        activation: Of the hidden layers.
        skip: Whether the last layer also sees the inputs, which makes linear trends cheap. For `OutputSpace`.

    Attributes:
        num_weights: D, the length of the flat vector of weights.
    """

    def __init__(
        self,
        num_inputs: int,
        hidden: Sequence[int],
        num_outputs: int,
        activation: ActivationName = "relu",
        skip: bool = False,
    ) -> None:
        shapes = [(units, inputs + 1) for inputs, units in pairwise([num_inputs, *hidden, num_outputs])]
        self.skip = skip and bool(hidden)
        self._take_shapes([*shapes[:-1], (num_outputs, hidden[-1] + num_inputs + 1)] if self.skip else shapes)
        self.input_shape, self.num_outputs = torch.Size([num_inputs]), num_outputs
        self.width = max([*hidden, num_outputs])
        self.activation = ACTIVATIONS[activation]

    def _take_shapes(self, shapes: list[tuple[int, int]]) -> None:
        self.shapes = shapes
        self.layer_sizes: Sequence[int] = [units * fan_in for units, fan_in in shapes]
        self.num_weights = sum(self.layer_sizes)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the first layer and the skip path take of rows x, each with a last column of ones."""
        inputs = with_ones(x)
        return inputs, inputs

    def layers(self, weights: Tensor) -> list[Tensor]:
        """Views (..., units, inputs + 1) of weights (..., D)."""
        parts, batch = weights.split_with_sizes(self.layer_sizes, -1), weights.shape[:-1]
        return [part.view(*batch, *shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        return self._through(self.layers(weights.float()), x)

    def evaluator(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        # Contiguous, the first layers of all the samples make one matrix.
        return partial(self._through, [layer.contiguous() for layer in self.layers(weights.float())])

    def _through(self, layers: list[Tensor], x: Tensor) -> Tensor:
        first, skipping = self.split(x.float())
        values = layers[0] @ first.T  # (S, units, n)
        for layer in layers[1:]:
            units = values.shape[1]
            direct = layer[..., -1:] if layer.shape[2] == units + 1 else layer[..., units:] @ skipping.T
            values = torch.baddbmm(direct, layer[..., :units], self.activation.in_place(values))
        return values.mT

    def evaluate_from_first_layer(self, z: Tensor) -> Tensor:
        """Outputs (M, N, K) for one row. z (M, k, N) holds the first pre-activations, then all later weights.

        It is overwritten, which keeps the work within the processor's cache.
        """
        values, *parts = z.split_with_sizes([self.shapes[0][0], *self.layer_sizes[1:]], 1)
        for part, shape in zip(parts, self.shapes[1:], strict=True):
            layer = part.unflatten(1, shape)
            values = layer[:, :, :-1].mul_(self.activation.in_place(values)[:, None]).sum(2).add_(layer[:, :, -1])
        return values.mT

    def linearize(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, inputs, gradients = self._backpropagate(weights, x)
        last = inputs.pop()
        if (count := self.num_outputs) > 1:
            inputs = [each.repeat_interleave(count, 1) for each in inputs]
            last = (
                (torch.eye(count, dtype=x.dtype, device=x.device)[:, :, None] * last[:, :, None, None])
                .flatten(3)
                .flatten(1, 2)
            )
        blocks = [
            (left.unsqueeze(3) * right.unsqueeze(2)).flatten(2) for left, right in zip(gradients, inputs, strict=True)
        ]
        return outputs.flatten(1), torch.cat([*blocks, last], 2) if blocks else last.contiguous()

    def extrapolate(self, point: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        outputs, inputs, gradients = self._backpropagate(point, x)
        *hidden, last = (each.bmm(layer.mT) for each, layer in zip(inputs, self.layers(weights - point), strict=True))
        for gradient, move in zip(gradients, hidden, strict=True):
            last += (gradient.unflatten(1, (len(x), -1)) * move[:, :, None]).sum(3)
        return outputs + last

    def jacobian_times(self, weights: Tensor, x: Tensor, blocks: list[Tensor]) -> Tensor:
        """J @ a matrix that is one block (M, D, D), or has one for each layer.

        A layer's part of J is an outer product, so this costs as little as it would for a single output.
        """
        _, inputs, gradients = self._backpropagate(weights, x)
        parts = blocks[0].split(self.layer_sizes, 1) if len(blocks) == 1 else blocks
        *hidden, last = (
            (each[:, None] @ part.unflatten(1, shape)).transpose(1, 2)  # (M, n, units, columns)
            for each, part, shape in zip(inputs, parts, self.shapes, strict=True)
        )
        products = [left.unflatten(1, (len(x), -1)) @ right for left, right in zip(gradients, hidden, strict=True)]
        return (sum(products, last) if len(blocks) == 1 else torch.cat([*products, last], 3)).flatten(1, 2)

    def _backpropagate(self, weights: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The outputs (M, n, K), each layer's inputs (M, n, ·), and the gradients (M, n K, ·) at hidden layers."""
        # By hand, because autograd's overhead on one row is several times the whole update.
        first, skipping = (part.expand(weights.shape[0], -1, -1) for part in self.split(x))
        layers, inputs = self.layers(weights), [first]
        values = [inputs[0].bmm(layers[0].mT)]
        for layer in layers[1:]:
            active = self.activation.forward(values[-1])
            skips = self.skip and layer is layers[-1]
            inputs.append(torch.cat([active, skipping], 2) if skips else with_ones(active))
            values.append(inputs[-1].bmm(layer.mT))

        count, gradients = self.num_outputs, list[Tensor]()
        for index in reversed(range(len(layers) - 1)):
            above, value = layers[index + 1].narrow(2, 0, self.shapes[index][0]), values[index]
            above = gradients[0].bmm(above) if gradients else above if count == 1 else above.repeat(1, len(x), 1)
            gradients.insert(
                0, self.activation.backward(above, value if count == 1 else value.repeat_interleave(count, 1))
            )
        return values[-1], inputs, gradients


def with_ones(values: Tensor) -> Tensor:
    return torch.constant_pad_nd(values, (0, 1), 1.0)
