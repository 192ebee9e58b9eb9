"""The members' predictions as one: their mixture."""

import math
from typing import Any

import torch
from torch import Tensor

from pgf_lightning.distributions.base import MomentPrediction, Prediction, Shape
from pgf_lightning.distributions.continuous import GaussianPrediction
from pgf_lightning.distributions.discrete import (
    BernoulliPrediction,
    CategoricalPrediction,
    ClassPrediction,
    CountPrediction,
)
from pgf_lightning.distributions.mixture import MixturePrediction

_BISECTIONS = 30
_POOLED_QUANTILES = 512


def mix_members(parts: Prediction, members: int, weights: Tensor | None = None) -> Prediction:
    """`parts` holds the first member's n rows, then the second's, and so on.

    With `weights` (M,), real targets get the Gaussian that has the mixture's moments.
    """
    if members == 1:
        return parts
    means, epistemic, noise = (
        values.reshape(members, len(values) // members, values.shape[1:].numel())
        for values in (parts.mean, parts.epistemic_variance, parts.noise_variance)
    )
    shares = 1 / members if weights is None else weights.view(-1, 1, 1)
    mean = (shares * means).sum(0)
    epistemic, noise = (shares * (epistemic + (means - mean).square())).sum(0), (shares * noise).sum(0)
    if isinstance(parts, ClassPrediction):
        kind = CategoricalPrediction if isinstance(parts, CategoricalPrediction) else BernoulliPrediction
        return kind(mean, epistemic)
    if weights is not None:
        return GaussianPrediction(mean, epistemic, noise)
    return EnsemblePrediction(parts, members, mean, epistemic, noise)


class EnsemblePrediction(MomentPrediction):
    """The members' disagreement counts as epistemic variance."""

    def __init__(self, parts: Prediction, members: int, *moments: Tensor) -> None:
        super().__init__(*moments)
        self.parts, self._members, self._rows = parts, members, -len(self.batch_shape)

    def log_prob(self, value: Any) -> Tensor:
        return self._by_member(self.parts.log_prob(self._tiled(value))).logsumexp(0) - math.log(self._members)

    def cdf(self, value: Any) -> Tensor:
        return self._by_member(self.parts.cdf(self._tiled(value))).mean(0)

    def icdf(self, value: Tensor) -> Tensor:
        value = value + torch.zeros_like(self.mean)
        if isinstance(self.parts, MixturePrediction):
            return self._pooled_quantiles(value)
        low, high = self._by_member(self.parts.icdf(self._tiled(value))).aminmax(dim=0)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            reached = self.cdf(middle) >= value
            low, high = low.where(reached, middle), middle.where(reached, high)
        return high.floor() if isinstance(self.parts, CountPrediction) else high

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        draws = self._by_member(self.parts.sample(sample_shape))
        chosen = torch.randint(self._members, (1, *sample_shape, len(self.mean)), device=draws.device)
        return draws.take_along_dim(chosen[..., None] if self.mean.ndim == 2 else chosen, 0)[0]

    def _pooled_quantiles(self, value: Tensor) -> Tensor:
        """For parts that have no cdf."""
        levels = (torch.arange(_POOLED_QUANTILES, dtype=value.dtype, device=value.device) + 0.5) / _POOLED_QUANTILES
        pooled = self._by_member(self.parts.icdf(levels.view(-1, *[1] * self.mean.ndim))).flatten(0, 1)
        ranks = (value * len(pooled)).long().clamp(max=len(pooled) - 1).reshape(-1, *self.batch_shape)
        return pooled.sort(dim=0).values.gather(0, ranks).view(value.shape)

    def _tiled(self, value: Any) -> Tensor:
        return torch.cat([self.align(value) + torch.zeros_like(self.mean)] * self._members, self._rows)

    def _by_member(self, values: Tensor) -> Tensor:
        return values.unflatten(self._rows, (self._members, len(self.mean))).movedim(self._rows - 1, 0)
