"""The Gaussian belief over the weights, and the way into and out of a subspace."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

_ROUNDING = 1e-14  # Of the variances, added with each update so that rounding leaves C positive definite.


class Belief(NamedTuple):
    """N(mean, covariance) over the flat weight vector: shapes (D,) and (D, D).

    The covariance is held as  settled + gainsᵀ changes + added I.  Rewriting a D×D matrix for every row
    would cost more than the rest of its update, so thin updates are gathered and applied as one product.
    """

    mean: Tensor
    settled: Tensor
    gains: Tensor  # (pending, D)
    changes: Tensor  # (pending, D)
    added: float

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor) -> "Belief":
        nothing = mean.new_empty(0, len(mean))
        return cls(mean, covariance, nothing, nothing, 0.0)

    @property
    def covariance(self) -> Tensor:
        if not self.gains.shape[0] and not self.added:
            return self.settled
        covariance = self.settled.addmm(self.gains.T, self.changes)
        covariance.diagonal().add_(self.settled.diagonal(), alpha=_ROUNDING).add_(self.added)
        return covariance

    def times(self, matrix: Tensor) -> Tensor:
        """matrix (k, D) @ covariance."""
        product = matrix.mm(self.settled).addmm_(linear(matrix, self.gains), self.changes)
        return product.add_(matrix, alpha=self.added) if self.added else product

    def moved(self, mean: Tensor, gains: Tensor, changes: Tensor) -> "Belief":
        """With this mean, and gainsᵀ changes added to the covariance."""
        if self.gains.shape[0]:
            gains, changes = torch.cat([self.gains, gains]), torch.cat([self.changes, changes])
        belief = Belief(mean, self.settled, gains, changes, self.added)
        return belief if gains.shape[0] < max(32, gains.shape[1] // 24) else belief.settle()

    def settle(self) -> "Belief":
        return Belief.of(self.mean, self.covariance)


class Prior(NamedTuple):
    """Independent Gaussians over the weights: shapes (D,) and (D,)."""

    mean: Tensor
    variance: Tensor

    def belief(self) -> Belief:
        return Belief.of(self.mean, self.variance.diag())


class Projection(NamedTuple):
    """z = A θ in whitened coordinates: z = center + root u, with u ~ N(0, I) and Cov(u, θ) = gain."""

    center: Tensor  # (1, k)
    covariance: Tensor  # (k, k)
    root: Tensor  # (k, k)
    gain: Tensor  # (k, D)


def matrix_root(covariance: Tensor) -> Tensor:
    """An L with L Lᵀ = covariance, for a batch of matrices that may be singular."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return root
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt().unsqueeze(-2)


def project(center: Tensor, covariance: Tensor, cross_covariance: Tensor) -> Projection:
    """Whiten z ~ N(center, covariance), given Cov(z, θ): L Lᵀ = A C Aᵀ and G = L⁻¹ A C."""
    if covariance.shape[0] == 1 and covariance.item() > 0:  # The common case, without LAPACK's overhead.
        root = covariance.sqrt()
        return Projection(center, covariance, root, cross_covariance / root)
    root, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        return Projection(center, covariance, root, torch.linalg.solve_triangular(root, cross_covariance, upper=False))
    # Saturated units or a repeated row leave directions without variance. Those stay where they are.
    values, vectors = torch.linalg.eigh(covariance)
    alive = values > values[-1].clamp(min=0) * len(values) * torch.finfo(values.dtype).eps
    whitener = vectors * torch.where(alive, values.rsqrt(), 0)
    return Projection(center, covariance, whitener * values, whitener.T @ cross_covariance)


def lift(belief: Belief, projection: Projection, shift: Tensor, change: Tensor) -> Belief:
    """Move all weights, given that u is now N(shift, I + change):  m += Gᵀ shift,  C += Gᵀ change G."""
    gain = projection.gain
    return belief.moved(belief.mean.addmv(gain.T, shift), gain, change @ gain)
