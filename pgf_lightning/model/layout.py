"""From standardised features to the inputs of an `AdditiveMLP`: effects, then ramps, then the features themselves.

The ramps and the features are the additive model's terms. An effect is one column's sum of them.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from pgf_lightning._utils.interpolation import interpolate

_SCORE_LEVELS = special.ndtr(np.linspace(-3.2, 3.2, 25))
# The skewness and kurtosis from which evening is worth its kinks. Those spoil a precise fit, but labels allow none.
_UNEVEN = {False: (1.2, 6.0), True: (0.3, 4.0)}
_TAIL = 4.0  # Standard deviations, beyond which a skewed feature grows as its logarithm.
_DECIMALS = 9  # Standardised values that differ by less are the same.
_MOST_SEEN = 32  # Features that come later reach the hidden layer until it has so many inputs.


class Evening(NamedTuple):
    """Takes S skewed features half-way to their normal scores."""

    features: Tensor  # (S,)
    knots: Tensor  # (S, Q)
    scores: Tensor  # (S, Q)
    center: Tensor  # (S,)

    @classmethod
    def of(cls, z: Tensor, candidates: list[int], classifies: bool) -> Evening:
        """For those of the `candidates` among the features z (n, F) that are skewed or heavy-tailed."""
        values = z.cpu().numpy().round(_DECIMALS)
        skewed = [feature for feature in candidates if _is_uneven(values[:, feature], *_UNEVEN[classifies])]
        tables = np.array([_score_table(values[:, feature]) for feature in skewed])
        knots, scores = z.new_tensor(tables).reshape(len(skewed), 2, len(_SCORE_LEVELS) + 1).unbind(1)
        features = torch.tensor(skewed, dtype=torch.int64, device=z.device)
        evening = cls(features, knots.contiguous(), scores.contiguous(), z.new_zeros(len(skewed)))
        return evening._replace(center=evening(z)[:, features].mean(0))

    def __call__(self, z: Tensor) -> Tensor:
        if not len(self.features):
            return z
        values = z[:, self.features]
        scores, _ = interpolate(values.maximum(self.knots[:, 0]), self.knots, self.scores)
        return z.index_copy(1, self.features, _rounded((_TAIL * (values / _TAIL).asinh() + scores) / 2) - self.center)


class Ramps(NamedTuple):
    """Each of R ramps rises by 1 between two quantiles of its feature."""

    features: Tensor
    low: Tensor
    width: Tensor
    center: Tensor

    @classmethod
    def of(cls, w: Tensor, candidates: list[int], count: int) -> Ramps:
        """Up to `count` for each of the `candidates` among the features w (n, F)."""
        values, pieces = w.cpu().numpy().round(_DECIMALS), list[tuple[float, float, float]]()
        for feature in candidates:
            knots = np.unique(values[:, feature])
            if len(knots) > count + 1:
                knots = np.unique(np.quantile(values[:, feature], np.linspace(0, 1, count + 1), method="nearest"))
            if len(knots) > 2:
                pieces += [(feature, low, width) for low, width in zip(knots, np.diff(knots), strict=False)]
        features, low, width = w.new_tensor(pieces).view(-1, 3).T.contiguous()
        ramps = cls(features.long(), low, width, torch.zeros_like(low))
        return ramps._replace(center=ramps(w).mean(0))

    def __call__(self, w: Tensor) -> Tensor:
        return w[:, self.features].sub_(self.low).div_(self.width).clamp_(0, 1).sub_(self.center)


class Layout(NamedTuple):
    """Made for P terms and E effects. Features that have come since then follow the others, as they are."""

    evening: Evening
    ramps: Ramps
    effects: Tensor  # (P, E): each one's weights.
    seen: tuple[int, ...]  # The places of the hidden layer's inputs.
    groups: Tensor  # (P,): terms of one group share their prior variance.
    kinds: Tensor  # Of each group, as `relevance` has them.
    variances: Tensor  # (P,): as the additive model found them by itself.

    def __call__(self, z: Tensor) -> Tensor:
        w = self.evening(z)
        terms = torch.cat([self.ramps(w), w], 1)
        return torch.cat([_rounded(terms[:, : len(self.effects)] @ self.effects), terms], 1)

    @property
    def first_feature(self) -> int:
        return self.effects.shape[1] + len(self.ramps.features)

    def by_input(self, values: Tensor) -> Tensor:
        """For each of the network's inputs, the value (F,) of the feature that it stems from."""
        by_term = torch.cat([values[self.ramps.features], values])
        return torch.cat([by_term[self.effects.abs().argmax(0)], by_term])

    def extended(self, before: int, after: int) -> Layout:
        """From `before` features to `after`."""
        added = range(self.first_feature + before, self.first_feature + after)
        return self._replace(seen=(*self.seen, *added[: max(_MOST_SEEN - len(self.seen), 0)]))


def _rounded(values: Tensor) -> Tensor:
    """Without the last bits, which depend on how many rows were computed together."""
    return values.round(decimals=7)


def _is_uneven(values: np.ndarray, skewness: float, kurtosis: float) -> bool:
    if len(np.unique(values)) < 3:
        return False
    standard = (values - values.mean()) / values.std()
    return bool(abs((standard**3).mean()) > skewness or (standard**4).mean() > kurtosis)


def _score_table(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots and their normal scores. Flat pieces above the largest bring all tables to one length."""
    ordered = np.sort(values)
    knots = np.unique(np.quantile(ordered, _SCORE_LEVELS, method="nearest"))
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")) / 2
    scores, padding = special.ndtri(ranks / len(ordered)), len(_SCORE_LEVELS) + 1 - len(knots)
    return np.r_[knots, knots[-1] + np.arange(1, padding + 1)], np.pad(scores, (0, padding), mode="edge")
