"""The full covariance: O(D²) memory, and O(k D²) for a row."""

from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.diagonal import DiagonalBelief
from pgf_lightning.linalg import diagonal, matrix_root, times_symmetric

_ROUNDING = 1e-14  # Of the variances, added with each update so that rounding leaves C positive definite.
_LARGE_SHARE = 0.01


class FullBelief(NamedTuple):
    """C = dense + gainsᵀ changes + added I.

    Rewriting a D×D matrix for every row would cost more than the rest of its update, so thin updates are
    gathered and applied as one product.
    """

    mean: Tensor
    dense: Tensor
    gains: Tensor  # (M, pending, D)
    changes: Tensor  # (M, pending, D)
    added: float

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor) -> "FullBelief":
        nothing = mean.new_empty(len(mean), 0, mean.shape[1])
        return cls(mean, covariance, nothing, nothing, 0.0)

    @classmethod
    def from_diagonal(cls, belief: DiagonalBelief) -> "FullBelief":
        return cls.of(belief.mean, belief.covariance)

    @property
    def variance(self) -> Tensor:
        return diagonal(self.dense) + (self.gains * self.changes).sum(1) + self.added

    @property
    def covariance(self) -> Tensor:
        if not self.gains.shape[1] and not self.added:
            return self.dense
        covariance = self.dense.baddbmm(self.gains.mT, self.changes)
        diagonal(covariance).add_(diagonal(self.dense), alpha=_ROUNDING).add_(self.added)
        return covariance

    def times(self, matrix: Tensor) -> Tensor:
        product = times_symmetric(matrix, self.dense).baddbmm_(matrix.bmm(self.gains.mT), self.changes)
        return product.add_(matrix, alpha=self.added) if self.added else product

    def color(self, draws: Tensor) -> Tensor:
        return matrix_root(self.covariance) @ draws

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor) -> "FullBelief":
        _, count, size = gain.shape
        if count == 1:
            mean, changes = self.mean.addcmul(shift[:, 0], gain[:, 0]), change * gain
        else:
            mean, changes = self.mean + shift.bmm(gain)[:, 0], change.bmm(gain)
        if pending := self.gains.shape[1]:
            gain, changes = torch.cat([self.gains, gain], 1), torch.cat([self.changes, changes], 1)
        belief = FullBelief(mean, self.dense, gain, changes, self.added)
        return belief if pending + count < max(32, size // 48) else belief.flush()

    def widen(self, variance: Tensor | float) -> "FullBelief":
        if isinstance(variance, Tensor):
            return self._replace(dense=self.dense + variance.diag_embed())
        return self._replace(added=self.added + variance)

    def forget(self, base: "FullBelief | DiagonalBelief", share: float) -> "FullBelief":
        """A Kalman update of N(m, C / (1 − share)) by an observation m₀ of covariance R = C₀ / share.

        That never inverts C, however small it has become.
        """
        covariance, residual = self.covariance, (base.mean - self.mean)[..., None]
        if isinstance(base, DiagonalBelief) and share > _LARGE_SHARE:
            # As R − R (C / (1 − share) + R)⁻¹ R it costs a third, but would cancel where R is huge.
            noise = base.variance / share
            total = covariance / (1 - share)
            diagonal(total).add_(noise)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(total)).mT
            mean = self.mean + (covariance @ (inverse @ residual))[..., 0] / (1 - share)
            diagonal(inverse.mul_(noise[:, None]).mul_(-noise[..., None])).add_(noise, alpha=1 + _ROUNDING)
            return FullBelief.of(mean, inverse.contiguous())
        covariance = (covariance + covariance.mT).div_(2 * (1 - share))
        root = torch.linalg.cholesky(covariance.add(base.covariance, alpha=1 / share))
        gain = torch.linalg.solve_triangular(root, covariance, upper=False)
        shift = gain.mT @ torch.linalg.solve_triangular(root, residual, upper=False)
        return FullBelief.of(self.mean + shift[..., 0], covariance.baddbmm_(gain.mT, gain, alpha=-1))

    def flush(self) -> "FullBelief":
        return FullBelief.of(self.mean, self.covariance)

    def swap_prior(self, old: DiagonalBelief, new: DiagonalBelief, share: float = 0.0) -> "FullBelief | None":
        """Forget `share` of the data's part of the belief, and put the rest on another prior.

        None if that is no Gaussian, which happens only where rows have widened the belief beyond its prior.
        """
        root, failed = torch.linalg.cholesky_ex(self.covariance)
        if failed.any():
            return None
        precision = torch.cholesky_inverse(root).mul_(1 - share)
        # The gradient of the new log density at the old mean, which a Newton step takes to the new one.
        slope = (new.mean - self.mean) / new.variance - (1 - share) * (old.mean - self.mean) / old.variance
        diagonal(precision).add_(1 / new.variance - (1 - share) / old.variance)
        root, failed = torch.linalg.cholesky_ex(precision)
        if failed.any():
            return None
        covariance = torch.cholesky_inverse(root).mT.contiguous()
        return FullBelief.of(self.mean + (covariance @ slope[..., None])[..., 0], covariance)
