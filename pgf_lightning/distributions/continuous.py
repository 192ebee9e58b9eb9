"""Predictions of real numbers."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import constraints

from pgf_lightning.distributions.base import MomentPrediction, Prediction, Shape


class GaussianPrediction(Prediction, distributions.Normal):
    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance.squeeze(1)
        self.noise_variance = noise_variance.expand_as(mean).squeeze(1)
        deviation = (self.epistemic_variance + self.noise_variance).sqrt()
        super().__init__(mean.squeeze(1), deviation, validate_args=False)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(self.align(value))

    def cdf(self, value: Any) -> Tensor:
        return super().cdf(self.align(value))


class StudentTPrediction(MomentPrediction):
    """A Gaussian plus Student-t noise. The t is a mixture of Gaussians over their variance, so this is too."""

    support = constraints.real

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, squared_scale: Tensor, df: float) -> None:
        super().__init__(mean, epistemic_variance, squared_scale * df / (df - 2))
        self.df, self._squared_scale = df, squared_scale.expand_as(mean).squeeze(1)

    def _components(self) -> Iterator[tuple[float, distributions.Normal]]:
        for weight, precision in _precision_nodes(self.df):
            deviation = (self.epistemic_variance + self._squared_scale / precision).sqrt()
            yield weight, distributions.Normal(self.mean, deviation, validate_args=False)

    def log_prob(self, value: Any) -> Tensor:
        y, total = self.align(value), self.mean.new_tensor(-math.inf)
        for weight, component in self._components():
            total = torch.logaddexp(total, math.log(weight) + component.log_prob(y))
        return total

    def cdf(self, value: Any) -> Tensor:
        y = self.align(value)
        return sum((weight * component.cdf(y) for weight, component in self._components()), y.new_zeros(()))

    def icdf(self, value: Tensor) -> Tensor:
        # Newton's method from the centre never overshoots: the cdf is concave above it and convex below.
        y = self.mean + torch.zeros_like(value)
        for _ in range(100):
            error = value - self.cdf(y)
            if not (error.abs() > 1e-10).any():
                break
            y = y + error / self.log_prob(y).exp()
        return y

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        noise = distributions.StudentT(self.df, self.mean, self._squared_scale.sqrt()).sample(sample_shape)
        return noise + self.epistemic_variance.sqrt() * torch.randn_like(noise)


@lru_cache
def _precision_nodes(df: float) -> list[tuple[float, float]]:
    """Weights and nodes for λ ~ Gamma(df/2, df/2), evenly spaced in log λ, where the rule converges fast."""
    shape = df / 2
    ends = special.gammaincinv(shape, 1e-18), special.gammainccinv(shape, 1e-12)
    nodes = np.geomspace(*ends, 64) / shape
    weights = special.softmax(shape * (np.log(nodes) - nodes))
    return list(zip(weights.tolist(), nodes.tolist(), strict=True))
