"""The three choices of z = A θ, the part of the weights that one row's likelihood depends on.

Each also predicts, in the way that matches how it trains.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pgf_lightning.distributions.outputs import NUM_NODES, GaussianOutputs, Outputs, SampledOutputs
from pgf_lightning.filter.belief import Belief, Projection, project
from pgf_lightning.filter.covariances import FullBelief
from pgf_lightning.linalg import matrix_root, random_samples
from pgf_lightning.networks import MLP, Network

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
    def project(self, belief: Belief, x: Tensor) -> Projection: ...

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

    def project(self, belief: Belief, x: Tensor) -> Projection:
        covariance = belief.covariance
        root = matrix_root(covariance)
        return Projection(belief.mean, covariance, root, root.mT)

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

    def project(self, belief: Belief, x: Tensor) -> Projection:
        units, fan_in = self.network.shapes[0]
        extended = torch.nn.functional.pad(x, (0, 1), value=1.0)

        def times_a(matrix: Tensor) -> Tensor:
            first, later = matrix.tensor_split([units * fan_in], 1)
            return torch.cat([(extended @ first.unflatten(1, (units, fan_in)))[:, :, 0], later], 1)

        if isinstance(belief, FullBelief):  # A is never formed.
            cross_covariance = times_a(belief.covariance)
        else:
            ones = extended.new_ones(self.dimension)
            a = torch.block_diag(torch.kron(ones[:units].diag(), extended), ones[units:].diag())
            cross_covariance = belief.times(a.expand(len(belief.mean), -1, -1))
        return project(times_a(belief.mean[..., None])[..., 0], times_a(cross_covariance.mT), cross_covariance)

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return self.network.evaluate_from_first_layer(z)


class OutputSpace(Subspace):
    """z is the outputs of the network, linearised at the mean m: f(m) + J (θ − m)."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.dimension = self.values_per_function = network.num_outputs
        self.values_per_prediction = network.num_outputs * (3 * network.num_weights + NUM_NODES)

    def project(self, belief: Belief, x: Tensor) -> Projection:
        return project(*self.moments(belief, x))

    def moments(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs' mean (M, n K), their covariance, and their covariance with the weights (M, n K, D)."""
        outputs, jacobian = self.network.linearize(belief.mean, x)
        cross_covariance = belief.times(jacobian)
        return outputs, cross_covariance.bmm(jacobian.mT), cross_covariance

    def evaluate(self, z: Tensor, x: Tensor) -> Tensor:
        return z.mT

    def functions(self, mean: Tensor, deviations: Tensor, mirrored: bool) -> Callable[[Tensor], Tensor]:
        def evaluate(x: Tensor) -> Tensor:
            outputs, jacobian = self.network.linearize(mean, x)
            signs = outputs.new_tensor([1, -1] if mirrored else [1])[:, None, None]
            values = outputs[:, None, None].addcmul(signs, deviations.mT.bmm(jacobian.mT)[:, None])
            return values.flatten(1, 2).unflatten(2, (len(x), self.dimension))

        return evaluate

    def predictor(self, belief: Belief) -> OutputsOf:
        def predict(x: Tensor) -> GaussianOutputs:
            outputs, jacobian = self.network.linearize(belief.mean, x)
            shape = len(outputs) * len(x), self.dimension, self.network.num_weights
            cross_covariance, jacobian = belief.times(jacobian).view(shape), jacobian.view(shape)
            return GaussianOutputs(outputs.view(shape[:2]), cross_covariance @ jacobian.mT)

        return predict

    def joint(self, belief: Belief, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.moments(belief, x)[:2]


def _num_prediction_samples(num_weights: int) -> int:
    """Just enough to be whitened, which makes the linear part of the variance exact."""
    return 2 * min(max(num_weights + 1, 512), 2048)


@lru_cache(maxsize=4)
def _prediction_samples(num_weights: int, device: torch.device) -> Tensor:
    return random_samples(num_weights, _num_prediction_samples(num_weights)).to(device)
