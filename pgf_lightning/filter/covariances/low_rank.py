"""A precision that is diagonal plus low rank (Chang et al., 2023): O(r D) in memory and for a row.

The r best-determined directions are kept whole. Of the others only the precision's diagonal remains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.base import Covariance, changed
from pgf_lightning.linalg import diagonal

_LEAST_LEFT = 1e-12  # Of a direction's variance. Below it the subtraction is all rounding.


class LowRank(NamedTuple):
    """Held as its inverse, C = diag(ceiling) − factorᵀ factor, to which an update just adds rows."""

    ceiling: Tensor  # (M, D)
    factor: Tensor  # (M, r or more, D)
    rank: int

    @classmethod
    def from_variance(cls, variance: Tensor, rank: int) -> LowRank:
        return cls(variance, variance.new_zeros(len(variance), rank, variance.shape[1]), rank)

    @property
    def variance(self) -> Tensor:
        return self.ceiling - self.factor.square().sum(1)

    @property
    def matrix(self) -> Tensor:
        return self.ceiling.diag_embed() - self.factor.mT @ self.factor

    def patience(self, outputs: int) -> int:
        return -(-self.rank // 2)

    def times(self, rows: Tensor) -> Tensor:
        return (rows * self.ceiling[:, None]).baddbmm_(rows.bmm(self.factor.mT), self.factor, alpha=-1)

    def color(self, draws: Tensor) -> Tensor:
        left, rotation, rows = self._directions()
        directions = rotation @ rows
        # Shrinks a draw's part along each direction by √left.
        shrinkers = directions / (1 + left.sqrt())
        draws = torch.baddbmm(draws, shrinkers.mT, directions @ draws, alpha=-1)
        return draws.mul_(self.ceiling.sqrt()[..., None])

    def rescaled(self, scale: Tensor, added: Tensor) -> LowRank:
        return LowRank(added.addcmul(self.ceiling, scale.square()), self.factor * scale[:, None], self.rank)

    def take(self, index: Tensor, sizes: Sequence[int]) -> LowRank:
        return LowRank(self.ceiling[:, index], self.factor[..., index], self.rank)

    def plus(self, gains: Tensor, change: Tensor | None) -> LowRank:
        """Rows that would widen the belief in some direction leave it as it is there."""
        if change is not None:
            values, vectors = torch.linalg.eigh(-change.reshape(-1, change.shape[2], change.shape[2]))
            gains = changed((vectors * values.clamp_(min=0).sqrt_()[:, None]).mT.reshape(change.shape), gains)
        return self._replace(factor=torch.cat([self.factor, gains], 1))

    def truncated(self) -> LowRank:
        if self.factor.shape[1] == self.rank:
            return self
        dropped, kept = self.precision_rows().tensor_split([-self.rank], 1)
        return self._from_precision(dropped.square_().sum(1).add_(1 / self.ceiling), kept)

    def blend(self, other: Covariance, gap: Tensor, share: float) -> tuple[LowRank, Tensor]:
        other = other if isinstance(other, LowRank) else self.from_variance(other.variance, 0)
        other_rows, gap = other.precision_rows(), gap[:, None]
        rows = torch.cat([(1 - share) ** 0.5 * self.precision_rows(), share**0.5 * other_rows], 1)
        pull = share * (gap / other.ceiling[:, None] + gap @ other_rows.mT @ other_rows)
        exact = self._from_precision((1 - share) / self.ceiling + share / other.ceiling, rows)
        return exact.truncated(), exact.times(pull)[:, 0]

    def precision_rows(self) -> Tensor:
        """W, with C⁻¹ = diag(1 / ceiling) + Wᵀ W and the best-determined direction last."""
        left, rotation, rows = self._directions()
        return ((rotation * left.rsqrt()) @ rows).mul_(self.ceiling.rsqrt()[:, None])

    def _directions(self) -> tuple[Tensor, Tensor, Tensor]:
        """In units of the ceiling, C = I − Bᵀ B for B = rotation @ rows, and the variance left along each of those."""
        rows = self.factor * self.ceiling.rsqrt()[:, None]
        removed, rotation = torch.linalg.eigh(rows @ rows.mT)
        return (1 - removed).clamp_(min=_LEAST_LEFT)[..., None], rotation.mT, rows

    def _from_precision(self, precision: Tensor, rows: Tensor) -> LowRank:
        """Invert diag(precision) + rowsᵀ rows, by Woodbury's identity. It overwrites the rows."""
        rows = rows.mul_(std := precision.rsqrt()[:, None])
        inner = rows @ rows.mT
        diagonal(inner).mul_(1 + _LEAST_LEFT / 100).add_(1)
        root, identity = torch.linalg.cholesky(inner), torch.ones_like(diagonal(inner)).diag_embed()
        factor = (torch.linalg.solve_triangular(root, identity, upper=False) @ rows).mul_(std)
        return LowRank(1 / precision, factor, self.rank)
