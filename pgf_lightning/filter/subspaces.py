"""The three choices of z = A θ, the part of the weights that one row's likelihood depends on.

Each also predicts, in the way that matches how it trains.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Self

import torch
from torch import Tensor

from pgf_lightning.distributions.outputs import NUM_NODES, GaussianOutputs, Outputs, SampledOutputs
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Dense
from pgf_lightning.filter.drift import Drift
from pgf_lightning.filter.projection import Projection
from pgf_lightning.linalg import random_samples
from pgf_lightning.networks import MLP, Network

_MANY_OUTPUTS = 4  # From here on, it pays to use the structure of an MLP's Jacobian.

OutputsOf = Callable[[Tensor], Outputs]
"""Maps inputs (n, ...) to the belief about their outputs, as M n rows: the first member's, then the second's."""


class Subspace(ABC):
    """The k numbers z through which the weights of `network` reach one row's likelihood.

    Shapes: x is one row (1, ...), z is (M, k, N) for N samples, and outputs are (M, N, K).
    """

    dimension: int  # k, the length of z.
    values_per_function: int  # Roughly how many numbers a prediction holds for each row, member and sampled function.
    values_per_prediction: int  # And for each row and member.

    def __init__(self, network: Network) -> None:
        self.network, self.dimension, self.values_per_function = network, network.num_weights, network.width
        self.values_per_prediction = _num_prediction_samples(network.num_weights) * network.width

    @abstractmethod
    def project(self, belief: Belief, x: Tensor, point: Tensor, drift: Drift | None = None) -> Projection:
        """Only `OutputSpace` takes several rows. It is linearised at `point`, and the weights drift between them."""

    def around(self, point: Tensor) -> Self:
        """For predictions under the linearisation point (M, D) that training is using."""
        return self

    @abstractmethod
    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        """May overwrite z."""

    def functions(self, mean: Tensor, deviations: Tensor, mirrored: bool) -> Callable[[Tensor], Tensor]:
        """Maps rows to the outputs (M, S, n, K) of the weights mean (M, D) + deviations (M, D, S), then any −."""
        deviations = torch.cat([deviations, -deviations], 2) if mirrored else deviations
        evaluate = self.network.evaluator((mean[:, None] + deviations.mT).flatten(0, 1))
        return lambda x: evaluate(x).double().unflatten(0, (len(mean), -1))

    def predictor(self, belief: Belief) -> OutputsOf:
        """Push one fixed set of weight samples through the network."""
        functions = self._fixed_functions(belief)
        return lambda x: SampledOutputs(functions(x).transpose(0, 1).flatten(1, 2))

    def joint(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (M, n K) and covariance (M, n K, n K) of all outputs on rows x."""
        samples = self._fixed_functions(belief)(x).flatten(2)
        deviations = samples - samples.mean(1, keepdim=True)
        return samples.mean(1), deviations.mT @ deviations / samples.shape[1]

    def _fixed_functions(self, belief: Belief) -> Callable[[Tensor], Tensor]:
        half = belief.color(_prediction_samples(self.network.num_weights, belief.mean.device))
        return self.functions(belief.mean, half, mirrored=True)


class WeightSpace(Subspace):
    """z is all the weights: the paper's Algorithm 1 to the letter, with the network as a black box."""

    def project(self, belief: Belief, x: Tensor, point: Tensor, drift: Drift | None = None) -> Projection:
        covariance = belief.covariance
        return Projection(belief.mean[..., None], covariance, covariance, lambda columns: columns)

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return torch.stack([self.network.evaluate(member.T, x)[:, 0] for member in z])


class ActivationSpace(Subspace):
    """z is an `MLP`'s first pre-activations and later weights: `WeightSpace`'s posterior, from fewer samples."""

    network: MLP

    def __init__(self, network: MLP) -> None:
        if not isinstance(network, MLP) or network.skip:
            raise ValueError("ActivationSpace needs an MLP without a skip path")
        super().__init__(network)
        units, fan_in = network.shapes[0]
        self.dimension = network.num_weights - units * (fan_in - 1)

    def project(self, belief: Belief, x: Tensor, point: Tensor, drift: Drift | None = None) -> Projection:
        units, fan_in = self.network.shapes[0]
        extended = torch.nn.functional.pad(x, (0, 1), value=1.0)

        def times_a(matrix: Tensor) -> Tensor:
            first, later = matrix.tensor_split([units * fan_in], 1)
            return torch.cat([(extended @ first.unflatten(1, (units, fan_in)))[:, :, 0], later], 1)

        if isinstance(belief.held, Dense) and len(belief.held.blocks) == 1:  # A is never formed.
            cross_covariance = times_a(belief.covariance)
        else:
            ones = extended.new_ones(self.dimension)
            a = torch.block_diag(torch.kron(ones[:units].diag(), extended), ones[units:].diag())
            cross_covariance = belief.times(a.expand(len(belief.mean), -1, -1))
        return Projection(times_a(belief.mean[..., None]), times_a(cross_covariance.mT), cross_covariance, times_a)

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return self.network.evaluate_from_first_layer(z)


class OutputSpace(Subspace):
    """z is the outputs of the network, linearised at a recent mean θ₀: f(θ₀) + J (θ − θ₀)."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.dimension = self.values_per_function = network.num_outputs
        self.values_per_prediction = network.num_outputs * (3 * network.num_weights + NUM_NODES)
        self._point: Tensor | None = None

    def project(self, belief: Belief, x: Tensor, point: Tensor, drift: Drift | None = None) -> Projection:
        center, jacobian = self._linearize(belief.mean, x, point)
        if drift and len(x) > 1:
            return drift.project(belief, center, jacobian, len(x))
        cross_covariance = self._times(belief, jacobian, x, point)
        return Projection(center, cross_covariance.bmm(jacobian.mT), cross_covariance, jacobian.bmm)

    def around(self, point: Tensor) -> Self:
        twin = copy.copy(self)
        twin._point = point  # noqa: SLF001
        return twin

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return z.mT

    def functions(self, mean: Tensor, deviations: Tensor, mirrored: bool) -> Callable[[Tensor], Tensor]:
        def evaluate(x: Tensor) -> Tensor:
            outputs, jacobian = self._linearize(mean, x, self._point)
            signs = outputs.new_tensor([1, -1] if mirrored else [1])[:, None, None]
            values = outputs.mT[:, None].addcmul(signs, deviations.mT.bmm(jacobian.mT)[:, None])
            return values.flatten(1, 2).unflatten(2, (len(x), self.dimension))

        return evaluate

    def predictor(self, belief: Belief) -> OutputsOf:
        def predict(x: Tensor) -> GaussianOutputs:
            outputs, jacobian = self._linearize(belief.mean, x, self._point)
            shape = len(outputs) * len(x), self.dimension, self.network.num_weights
            cross_covariance, jacobian = self._times(belief, jacobian, x, self._point).view(shape), jacobian.view(shape)
            return GaussianOutputs(outputs.view(shape[:2]), cross_covariance @ jacobian.mT)

        return predict

    def joint(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor]:
        center, covariance, _, _ = self.project(belief, x, belief.mean if self._point is None else self._point)
        return center[..., 0], covariance

    def _times(self, belief: Belief, jacobian: Tensor, x: Tensor, point: Tensor | None) -> Tensor:
        if self.dimension < _MANY_OUTPUTS or not isinstance(self.network, MLP):
            return belief.times(jacobian)
        return belief.times(jacobian, partial(self.network.jacobian_times, belief.mean if point is None else point, x))

    def _linearize(self, mean: Tensor, x: Tensor, point: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs (M, n K, 1) at the mean, and their Jacobian."""
        outputs, jacobian = self.network.linearize(mean if point is None else point, x)
        if point is None or point is mean:
            return outputs.unsqueeze(2), jacobian
        return outputs.unsqueeze(2).baddbmm(jacobian, (mean - point).unsqueeze(2)), jacobian


def _num_prediction_samples(num_weights: int) -> int:
    """Just enough to be whitened, which makes the linear part of the variance exact."""
    return 2 * min(max(num_weights + 1, 512), 2048)


@lru_cache(maxsize=4)
def _prediction_samples(num_weights: int, device: torch.device) -> Tensor:
    return random_samples(num_weights, _num_prediction_samples(num_weights)).to(device)
