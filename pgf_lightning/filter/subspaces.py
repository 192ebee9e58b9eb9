"""The three choices of z = A θ, the part of the weights that one row's likelihood depends on.

Each also predicts, in the way that matches how it trains.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief, Projection, matrix_root, project
from pgf_lightning.filter.outputs import NUM_NODES, GaussianOutputs, Outputs, SampledOutputs
from pgf_lightning.filter.samples import random_samples, spread
from pgf_lightning.networks import MLP, Network

Predictor = Callable[[Tensor], Outputs]
"""Maps inputs (n, ...) to the belief about their outputs."""


class Subspace(ABC):
    """Shapes: x is one row (1, ...), z is (k, N) for N samples, and outputs are (N, K)."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    @abstractmethod
    def dimension(self) -> int:
        """k, the length of z."""

    @abstractmethod
    def project(self, belief: Belief, x: Tensor) -> Projection: ...

    @abstractmethod
    def evaluate(self, z: Tensor, x: Tensor) -> Tensor: ...

    def functions(self, belief: Belief, weights: Tensor, x: Tensor) -> Tensor:
        """The outputs (S, n, K) that weights (S, D) drawn from the belief give on rows x."""
        return self.network.evaluate(weights, x).double()

    def predictor(self, belief: Belief) -> Predictor:
        """Push one fixed set of weight samples through the network."""
        half = _prediction_samples(self.network.num_weights, belief.mean.device)
        weights = spread(belief.mean, matrix_root(belief.covariance), half).T.contiguous()
        return lambda x: SampledOutputs(self.functions(belief, weights, x))

    def joint(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (n K,) and covariance (n K, n K) of all outputs on rows x."""
        samples = self.predictor(belief)(x).samples.flatten(1)
        deviations = samples - samples.mean(0)
        return samples.mean(0), deviations.T @ deviations / len(samples)

    @property
    def values_per_prediction(self) -> int:
        """Roughly how many numbers the predictor holds for each row."""
        return _num_prediction_samples(self.network.num_weights) * self.values_per_function

    @property
    def values_per_function(self) -> int:
        return self.network.width


class WeightSpace(Subspace):
    """z = θ: Algorithm 1 to the letter, with the network as a black box."""

    @property
    def dimension(self) -> int:
        return self.network.num_weights

    def project(self, belief: Belief, x: Tensor) -> Projection:
        root = matrix_root(belief.covariance)
        return Projection(belief.mean.unsqueeze(0), belief.covariance, root, root.T)

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return self.network.evaluate(z.T, x)[:, 0]


class ActivationSpace(Subspace):
    """z = the first layer's pre-activations and all later weights: the same posterior, from fewer samples."""

    network: MLP

    @property
    def dimension(self) -> int:
        units, fan_in = self.network.shapes[0]
        return self.network.num_weights - units * (fan_in - 1)

    def project(self, belief: Belief, x: Tensor) -> Projection:
        units, fan_in = self.network.shapes[0]
        extended = torch.nn.functional.pad(x[0], (0, 1), value=1.0)

        def times_a(matrix: Tensor) -> Tensor:  # A is never formed.
            first, later = matrix[: units * fan_in], matrix[units * fan_in :]
            return torch.cat([extended @ first.reshape(units, fan_in, -1), later])

        cross_covariance = times_a(belief.covariance)
        center = times_a(belief.mean.unsqueeze(1)).T
        return project(center, times_a(cross_covariance.T), cross_covariance)

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return self.network.evaluate_from_first_layer(z)


class OutputSpace(Subspace):
    """z = f(m) + J (θ − m): the outputs of the network linearised at the mean."""

    @property
    def dimension(self) -> int:
        return self.network.num_outputs

    def project(self, belief: Belief, x: Tensor) -> Projection:
        return project(*self.moments(belief, x))

    def moments(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs' mean (1, K), their covariance (K, K), and their covariance with the weights (K, D)."""
        outputs, jacobians = self.network.linearize(belief.mean, x)
        jacobian = jacobians[0]
        cross_covariance = belief.times(jacobian)
        return outputs, torch.nn.functional.linear(cross_covariance, jacobian), cross_covariance

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return z.T

    def functions(self, belief: Belief, weights: Tensor, x: Tensor) -> Tensor:
        outputs, jacobians = self.network.linearize(belief.mean, x)
        return outputs + (jacobians @ (weights - belief.mean).T).permute(2, 0, 1)

    def predictor(self, belief: Belief) -> Predictor:
        def predict(x: Tensor) -> GaussianOutputs:
            outputs, jacobians = self.network.linearize(belief.mean, x)
            return GaussianOutputs(outputs, belief.times(jacobians.flatten(0, 1)).view_as(jacobians) @ jacobians.mT)

        return predict

    def joint(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, jacobians = self.network.linearize(belief.mean, x)
        jacobian = jacobians.flatten(0, 1)
        return outputs.flatten(), belief.times(jacobian) @ jacobian.T

    @property
    def values_per_prediction(self) -> int:
        return self.dimension * (3 * self.network.num_weights + NUM_NODES)

    @property
    def values_per_function(self) -> int:
        return self.dimension


def _num_prediction_samples(num_weights: int) -> int:
    """Just enough to be whitened, which makes the linear part of the variance exact."""
    return 2 * min(max(num_weights + 1, 512), 2048)


@lru_cache(maxsize=4)
def _prediction_samples(num_weights: int, device: torch.device) -> Tensor:
    return random_samples(num_weights, _num_prediction_samples(num_weights)).to(device)
