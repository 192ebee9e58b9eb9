"""Independent weights. An update keeps each weight's marginal, and drops the correlations."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pgf_lightning.filter.covariances.base import ROUNDING, Covariance, changed


class Diagonal(NamedTuple):
    variance: Tensor

    @property
    def matrix(self) -> Tensor:
        return self.variance.diag_embed()

    def patience(self, outputs: int) -> int:
        return 1

    def times(self, rows: Tensor) -> Tensor:
        return rows * self.variance.unsqueeze(1)

    def color(self, draws: Tensor) -> Tensor:
        return self.variance.sqrt()[..., None] * draws

    def rescaled(self, scale: Tensor, added: Tensor) -> Diagonal:
        return Diagonal(added.addcmul(self.variance, scale.square()))

    def take(self, index: Tensor, sizes: Sequence[int]) -> Diagonal:
        return Diagonal(self.variance[:, index])

    def plus(self, gains: Tensor, change: Tensor | None) -> Diagonal:
        changes = changed(change, gains).mul_(gains)
        changes = changes.squeeze(1) if gains.shape[1] == 1 else changes.sum(1)
        return Diagonal(changes.div_(self.variance).add_(1).clamp_(min=ROUNDING).mul_(self.variance))

    def truncated(self) -> Diagonal:
        return self

    def blend(self, other: Covariance, gap: Tensor, share: float) -> tuple[Diagonal, Tensor]:
        variance = 1 / ((1 - share) / self.variance + share / other.variance)
        return Diagonal(variance), gap * share * variance / other.variance
