"""Independent weights. A lift keeps each weight's marginal, and drops the correlations."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_ROUNDING = 1e-14


class DiagonalBelief(NamedTuple):
    mean: Tensor
    variance: Tensor

    @property
    def covariance(self) -> Tensor:
        return self.variance.diag_embed()

    def times(self, matrix: Tensor) -> Tensor:
        return matrix * self.variance[:, None]

    def color(self, draws: Tensor) -> Tensor:
        return self.variance.sqrt()[..., None] * draws

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor) -> "DiagonalBelief":
        if gain.shape[1] == 1:  # The common case, with half the temporaries.
            mean, change = self.mean.addcmul(shift[:, 0], gain[:, 0]), (change * gain).mul_(gain)[:, 0]
        else:
            mean, change = self.mean + (shift @ gain)[:, 0], (change @ gain).mul_(gain).sum(1)
        return DiagonalBelief(mean, change.div_(self.variance).add_(1).clamp_(min=_ROUNDING).mul_(self.variance))

    def widen(self, variance: Tensor | float) -> "DiagonalBelief":
        return DiagonalBelief(self.mean, self.variance + variance)

    def forget(self, base: "DiagonalBelief", share: float) -> "DiagonalBelief":
        variance = 1 / ((1 - share) / self.variance + share / base.variance)
        return DiagonalBelief(self.mean.lerp(base.mean, share * variance / base.variance), variance)

    def flush(self) -> "DiagonalBelief":
        return self

    def split(self, sizes: Sequence[int]) -> list["DiagonalBelief"]:
        return list(map(DiagonalBelief, self.mean.split(sizes, 1), self.variance.split(sizes, 1)))
