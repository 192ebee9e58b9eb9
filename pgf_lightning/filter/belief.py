"""The Gaussian belief over the weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances import Covariance, Dense, Diagonal, Information, Prior
from pgf_lightning.filter.covariances.base import changed, rescale


class Belief(NamedTuple):
    """N(mean, C) for each member, with C = diag(scale) held diag(scale) + diag(added) + gainsᵀ change gains.

    Rewriting the held covariance is costly, and a thin form loses a part of what is added to it. So updates are
    gathered exactly, and applied together. Parts that are absent are None.
    """

    mean: Tensor  # (M, D)
    held: Covariance
    gains: Tensor | None = None  # (M, pending, D)
    change: Tensor | None = None  # As `Covariance.plus` takes it.
    scale: Tensor | None = None  # (M, D)
    added: Tensor | None = None  # (M, D)

    @classmethod
    def of(cls, prior: Prior) -> Belief:
        return cls(prior.mean, Diagonal(prior.variance))

    @property
    def variance(self) -> Tensor:
        """(M, D)"""
        return self._applied_to(Diagonal(self.held.variance)).variance

    @property
    def covariance(self) -> Tensor:
        """(M, D, D)"""
        matrix = self.held.matrix
        if self.scale is not None and self.added is not None:
            matrix = rescale(matrix, self.scale, self.added)
        return matrix if self.gains is None else matrix.baddbmm(self.gains.mT, changed(self.change, self.gains))

    def times(self, rows: Tensor, by_structure: Callable[[list[Tensor]], Tensor] | None = None) -> Tensor:
        """rows (M, k, D) @ C, as a new tensor. `by_structure` is a cheaper way to take the rows times dense blocks."""
        if self.scale is not None and self.added is not None:
            scale = self.scale.unsqueeze(1)
            product = self.held.times(rows * scale).mul_(scale).addcmul_(rows, self.added.unsqueeze(1))
        elif by_structure and isinstance(self.held, Dense | Information):
            product = by_structure(self.held.blocks)
        else:
            product = self.held.times(rows)
        if self.gains is None:
            return product
        if self.change is None:
            return product.baddbmm_(rows.bmm(self.gains.mT), self.gains, alpha=-1)
        return product.baddbmm_(changed(self.change, self.gains.bmm(rows.mT)).mT, self.gains)

    def color(self, draws: Tensor) -> Tensor:
        """Turn columns (D, S) of covariance I into columns (M, D, S) of covariance C, as far as its form keeps C."""
        return self._applied_to(self.held).color(draws)

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor | None) -> Belief:
        """m += shiftᵀ G and C += Gᵀ change G, for G (M, k, D) and shift (M, k, 1). `change` is of the pending kind."""
        mean = self.mean + (shift * gain if gain.shape[1] == 1 else shift.mT.bmm(gain)).squeeze(1)
        if self.gains is not None:
            gain = torch.cat([self.gains, gain], 1)
            change = None if change is None or self.change is None else torch.cat([self.change, change], 1)
        return Belief(mean, self.held, gain, change, self.scale, self.added)

    def rescaled(self, scale: Tensor, added: Tensor) -> Belief:
        """C ← diag(scale) C diag(scale) + diag(added), for two (M, D)."""
        gains = None if self.gains is None else self.gains * scale.unsqueeze(1)
        if self.scale is not None and self.added is not None:
            scale, added = scale * self.scale, added.addcmul(self.added, scale.square())
        return Belief(self.mean, self.held, gains, self.change, scale, added)

    def forget(self, base: Belief, share: float) -> Belief:
        """Forget a share of what has been learnt since `base`, which is diagonal or of this form. 0 < share < 1."""
        held, move = self._applied_to(self.held).blend(base.flush().held, base.mean - self.mean, share)
        return Belief(self.mean + move, held)

    def flush(self) -> Belief:
        """Apply the updates that have been gathered."""
        return Belief(self.mean, self._applied_to(self.held).truncated())

    def flush_if_due(self, outputs: int) -> Belief:
        return self if self.gains is None or self.gains.shape[1] < self.held.patience(outputs) else self.flush()

    def _applied_to(self, held: Covariance) -> Covariance:
        if self.scale is not None and self.added is not None:
            held = held.rescaled(self.scale, self.added)
        return held if self.gains is None else held.plus(self.gains, self.change)
