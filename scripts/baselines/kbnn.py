"""The Kalman Bayesian neural network of Wagner, Wu & Huber (2023).

Each neuron has its own Gaussian over its weights. Moments go forward through ReLU layers, and a
Rauch-Tung-Striebel smoother carries the target back. NumPy is faster than torch at these sizes.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from baselines.base import Baseline

_TINY = 1e-12


class _Layer(NamedTuple):
    """One layer's forward pass. Shapes are (rows, inputs + 1) for the first two, and then (rows, units)."""

    input_mean: np.ndarray
    input_variance: np.ndarray
    variance: np.ndarray  # Of the pre-activation.
    output_mean: np.ndarray
    output_variance: np.ndarray
    covariance: np.ndarray  # Of the pre-activation and the output.


@dataclass(kw_only=True)
class KBNN(Baseline):
    noise: float = 0.01  # Added to the output's variance.
    hidden_noise: float = 0.01  # Added to every hidden unit's.
    fan_in: bool = False  # Whether the prior N(N(0, 1), 1) is scaled down by the fan-in.

    def learn(self, x: Tensor, y: Tensor) -> None:
        random, self.means, self.covariances = np.random.default_rng(self.seed), [], []
        for inputs, units in pairwise([x.shape[1], *self.hidden, 1]):
            variance = 1 / (inputs + 1) if self.fan_in else 1.0
            self.means.append(np.c_[random.normal(0, math.sqrt(variance), (units, inputs)), np.zeros(units)])
            self.covariances.append(np.tile(variance * np.eye(inputs + 1), (units, 1, 1)))
        for row, target in zip(x.numpy(), y.tolist(), strict=True):
            self._smooth(self._forward(row[None]), target)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, float]:
        last = self._forward(x.numpy())[-1]
        return (
            torch.tensor(last.output_mean[:, 0]),
            torch.tensor(last.output_variance[:, 0] - self.noise),
            self.noise,
        )

    def _forward(self, x: np.ndarray) -> list[_Layer]:
        layers, mean, variance = [], x, np.zeros_like(x)
        for weights, covariances in zip(self.means, self.covariances, strict=True):
            mean, variance = (
                np.hstack([mean, np.ones((len(x), 1))]),
                np.hstack([variance, np.zeros((len(x), 1))]),
            )
            spread = (
                variance @ (weights**2 + covariances.diagonal(axis1=1, axis2=2)).T
                + ((mean @ covariances) * mean).sum(2).T
            )
            center, spread, last = mean @ weights.T, np.maximum(spread, _TINY), weights is self.means[-1]
            activate = _relu if not last else _sigmoid if self.classifies else _identity
            output, output_variance, covariance = activate(center, spread)
            output_variance = np.maximum(output_variance, _TINY) + (self.noise if last else self.hidden_noise)
            layers.append(_Layer(mean, variance, spread, output, output_variance, covariance))
            mean, variance = output, output_variance
        return layers

    def _smooth(self, layers: list[_Layer], target: float) -> None:
        mean, variance = np.array([target]), np.zeros(1)
        for batch, weights, covariances in zip(layers[::-1], self.means[::-1], self.covariances[::-1], strict=True):
            layer = _Layer(*(part[0] for part in batch))
            gain = layer.covariance / layer.output_variance
            moved, widened = gain * (mean - layer.output_mean), gain**2 * (variance - layer.output_variance)
            to_weights = covariances @ layer.input_mean / layer.variance[:, None]
            to_inputs = layer.input_variance * weights / layer.variance[:, None]
            weights += to_weights * moved[:, None]
            covariances += (widened[:, None] * to_weights)[:, :, None] * to_weights[:, None]
            mean = (layer.input_mean + moved @ to_inputs)[:-1]
            variance = np.maximum(layer.input_variance + widened @ to_inputs**2, _TINY)[:-1]


# Each maps a ~ N(mean, variance) to E f(a), Var f(a) and Cov(a, f(a)).


def _identity(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
    return mean, variance, variance


def _relu(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
    deviation = np.sqrt(variance)
    active, edge = ndtr(mean / deviation), deviation * _density(mean / deviation)
    first = mean * active + edge
    return first, (mean**2 + variance) * active + mean * edge - first**2, variance * active


def _sigmoid(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
    """By the probit approximation."""
    slope = math.sqrt(math.pi / 8)
    damping = np.sqrt(1 + slope**2 * variance)
    first = ndtr(slope * mean / damping)
    return (
        first,
        first * (1 - first) * (1 - 1 / damping),
        slope * variance / damping * _density(slope * mean / damping),
    )


def _density(values: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * values**2) / math.sqrt(2 * math.pi)
