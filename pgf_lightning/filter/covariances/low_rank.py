"""A precision that is diagonal plus low rank (Chang et al., 2023): O(r D) in memory and for a row.

The r best-determined directions are kept whole. Of the others only the precision's diagonal remains.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.diagonal import DiagonalBelief
from pgf_lightning.linalg import diagonal

_LEAST_LEFT = 1e-12  # Of a direction's variance. Below it the subtraction is all rounding.


class LowRankBelief(NamedTuple):
    """Held as its inverse, C = diag(ceiling) − factorᵀ factor − recentᵀ recent, to which a lift just adds rows."""

    mean: Tensor
    ceiling: Tensor  # (M, D)
    factor: Tensor  # (M, r, D)
    recent: Tensor  # (M, pending, D)

    @classmethod
    def from_diagonal(cls, belief: DiagonalBelief, rank: int) -> "LowRankBelief":
        members, size = belief.mean.shape
        return cls(*belief, *(belief.mean.new_zeros(members, rows, size) for rows in (rank, 0)))

    @property
    def variance(self) -> Tensor:
        return self.ceiling - self._rows.square_().sum(1)

    @property
    def covariance(self) -> Tensor:
        rows = self._rows
        return self.ceiling.diag_embed() - rows.mT @ rows

    def times(self, matrix: Tensor) -> Tensor:
        product = matrix * self.ceiling[:, None]
        for rows in (self.factor, self.recent):
            product.baddbmm_(matrix.bmm(rows.mT), rows, alpha=-1)
        return product

    def color(self, draws: Tensor) -> Tensor:
        left, rotation, rows = self._directions()
        directions = rotation @ rows
        # Shrinks a draw's part along each direction by √left.
        shrinkers = directions / (1 + left.sqrt())
        draws = torch.baddbmm(draws, shrinkers.mT, directions @ draws, alpha=-1)
        return draws.mul_(self.ceiling.sqrt()[..., None])

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor) -> "LowRankBelief":
        """A row that would widen the belief in some direction leaves it as it is there."""
        if gain.shape[1] == 1:
            rows = gain * change.neg().clamp_(min=0).sqrt_()
        else:
            values, vectors = torch.linalg.eigh(-change)
            rows = (vectors * values.clamp_(min=0).sqrt_()[:, None]).mT @ gain
        belief = self._replace(
            mean=self.mean[:, None].baddbmm(shift, gain)[:, 0], recent=torch.cat([self.recent, rows], 1)
        )
        return belief if 2 * belief.recent.shape[1] < self.factor.shape[1] else belief.flush()

    def widen(self, variance: Tensor | float) -> "LowRankBelief":
        return self._replace(ceiling=self.ceiling + variance)

    def forget(self, base: "LowRankBelief | DiagonalBelief", share: float) -> "LowRankBelief":
        base = base if isinstance(base, LowRankBelief) else self.from_diagonal(base, 0)
        base_rows, gap = base.precision_rows(), (base.mean - self.mean)[:, None]
        precision = (1 - share) / self.ceiling + share / base.ceiling
        rows = torch.cat([(1 - share) ** 0.5 * self.precision_rows(), share**0.5 * base_rows], 1)
        pull = share * (gap / base.ceiling[:, None] + gap @ base_rows.mT @ base_rows)
        exact = _from_precision(self.mean, precision, rows)
        return exact._replace(mean=self.mean + exact.times(pull)[:, 0]).truncated(self.factor.shape[1])

    def flush(self) -> "LowRankBelief":
        return self.truncated(self.factor.shape[1]) if self.recent.shape[1] else self

    def truncated(self, rank: int) -> "LowRankBelief":
        dropped, kept = self.precision_rows().tensor_split([-rank], 1)
        return _from_precision(self.mean, dropped.square_().sum(1).add_(1 / self.ceiling), kept)

    @property
    def _rows(self) -> Tensor:
        return torch.cat([self.factor, self.recent], 1)

    def _directions(self) -> tuple[Tensor, Tensor, Tensor]:
        """In units of the ceiling, C = I − Bᵀ B for B = rotation @ rows, and the variance left along each of those."""
        rows = self._rows.mul_(self.ceiling.rsqrt()[:, None])
        removed, rotation = torch.linalg.eigh(rows @ rows.mT)
        return (1 - removed).clamp_(min=_LEAST_LEFT)[..., None], rotation.mT, rows

    def precision_rows(self) -> Tensor:
        """W, with C⁻¹ = diag(1 / ceiling) + Wᵀ W and the best-determined direction last."""
        left, rotation, rows = self._directions()
        return ((rotation * left.rsqrt()) @ rows).mul_(self.ceiling.rsqrt()[:, None])


def _from_precision(mean: Tensor, precision: Tensor, rows: Tensor) -> LowRankBelief:
    """Invert diag(precision) + rowsᵀ rows, by Woodbury's identity. It overwrites the rows."""
    rows = rows.mul_(std := precision.rsqrt()[:, None])
    inner = rows @ rows.mT
    diagonal(inner).mul_(1 + _LEAST_LEFT / 100).add_(1)
    root, identity = torch.linalg.cholesky(inner), torch.ones_like(diagonal(inner)).diag_embed()
    factor = (torch.linalg.solve_triangular(root, identity, upper=False) @ rows).mul_(std)
    return LowRankBelief(mean, 1 / precision, factor, mean.new_empty(len(mean), 0, mean.shape[1]))
