"""Predictions of labels and counts."""

import math
from typing import Any

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import constraints

from pgf_lightning.distributions.base import MomentPrediction, Prediction, Shape


class ClassPrediction(Prediction):
    """`probs` holds the probabilities, and the variances are those of the classes' indicators."""

    probs: Any

    @property
    def noise_variance(self) -> Tensor:  # type: ignore[override]
        return (self.probs * (1 - self.probs) - self.epistemic_variance).clamp(min=0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        raise TypeError("classes have no intervals. Use probs and epistemic_variance")


class BernoulliPrediction(ClassPrediction, distributions.Bernoulli):
    """`probs` is the probability of label 1."""

    def __init__(self, probs: Tensor, epistemic_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance.squeeze(1)
        super().__init__(probs.squeeze(1), validate_args=False)

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(_checked_labels(self.align(value), 2))


class CategoricalPrediction(ClassPrediction, distributions.Categorical):
    """`probs`, `mean` and the variances are (n, classes). `mode` is the likeliest label."""

    def __init__(self, probs: Tensor, epistemic_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance
        super().__init__(probs, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(_checked_labels(self.align(value), self.probs.shape[1]))


class CountPrediction(MomentPrediction):
    """A Poisson with an uncertain rate: the negative binomial that has the rate's mean and variance."""

    support = constraints.nonnegative_integer

    def __init__(self, rate: Tensor, rate_variance: Tensor) -> None:
        super().__init__(rate, rate_variance, rate)
        self._shape = (self.mean.square() / self.epistemic_variance).clamp(max=1e8)
        self._counts = distributions.NegativeBinomial(
            self._shape, logits=(self.mean / self._shape).log(), validate_args=False
        )

    def log_prob(self, value: Any) -> Tensor:
        y = self.align(value)
        return torch.where(self.support.check(y), self._counts.log_prob(y), -math.inf)

    def cdf(self, value: Any) -> Tensor:
        counts, shape = self.align(value).floor(), self._shape
        arguments = (shape, counts.clamp(min=0) + 1, shape / (shape + self.mean))
        levels = special.betainc(*(argument.cpu().numpy() for argument in arguments))
        return torch.where(counts < 0, 0, torch.from_numpy(levels).to(shape))

    def icdf(self, value: Tensor) -> Tensor:
        # Bisection, from the bound that Markov's inequality gives.
        high = (self.mean / (1 - value)).ceil().clamp(max=2**52)
        low = torch.full_like(high, -1)
        while (high - low > 1).any():
            middle = ((low + high) / 2).floor()
            reached = self.cdf(middle) >= value
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._counts.sample(sample_shape)


def _checked_labels(y: Tensor, num_classes: int) -> Tensor:
    if not constraints.integer_interval(0, num_classes - 1).check(y).all():
        raise ValueError(f"y must hold labels from 0 to {num_classes - 1}")
    return y
