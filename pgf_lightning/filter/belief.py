"""The Gaussian belief over the weights, and conditioning it through a subspace."""

from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor


class Belief(Protocol):
    """N(m, C) for each member, whatever the form in which C is held."""

    @property
    def mean(self) -> Tensor:
        """(M, D)"""

    @property
    def variance(self) -> Tensor:
        """(M, D)"""

    @property
    def covariance(self) -> Tensor:
        """(M, D, D)"""

    def times(self, matrix: Tensor) -> Tensor:
        """matrix (M, k, D) @ C."""

    def color(self, draws: Tensor) -> Tensor:
        """Turn columns (D, S) of covariance I into columns (M, D, S) of covariance C."""

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor) -> Self:
        """m += shift G and C += Gᵀ change G, for G (M, k, D), shift (M, 1, k) and change (M, k, k)."""

    def widen(self, variance: Tensor | float) -> Self:
        """Add to C's diagonal."""

    def forget(self, base: Any, share: float) -> Self:
        """Blend the natural parameters P = C⁻¹ and η = P m:  (P, η) ← (1 − share) (P, η) + share (P₀, η₀).

        `base` is diagonal or of this belief's kind, and 0 < share < 1.
        """

    def flush(self) -> Self:
        """Apply any updates that have been gathered."""


class Projection(NamedTuple):
    """z = A θ in whitened coordinates: z = center + root u, with u ~ N(0, I) and Cov(u, θ) = gain."""

    center: Tensor  # (M, k)
    covariance: Tensor  # (M, k, k)
    root: Tensor  # (M, k, k)
    gain: Tensor  # (M, k, D)


def project(center: Tensor, covariance: Tensor, cross_covariance: Tensor) -> Projection:
    """Whiten z ~ N(center, covariance), given Cov(z, θ): L Lᵀ = A C Aᵀ and G = L⁻¹ A C."""
    if covariance.shape[1] == 1:  # The common case, without LAPACK's overhead.
        whitener = covariance.rsqrt().nan_to_num_(0.0, 0.0)
        return Projection(center, covariance, covariance * whitener, cross_covariance * whitener)
    root, failed = torch.linalg.cholesky_ex(covariance)
    gain = torch.linalg.solve_triangular(root, cross_covariance, upper=False)
    if not failed.any():
        return Projection(center, covariance, root, gain)
    # Saturated units or a repeated row leave directions without variance. Those stay where they are.
    values, vectors = torch.linalg.eigh(covariance)
    alive = values > values[:, -1:].clamp(min=0) * values.shape[1] * torch.finfo(values.dtype).eps
    whitener, sound = vectors * torch.where(alive, values.rsqrt(), 0)[:, None], failed[:, None, None] == 0
    root, gain = root.where(sound, whitener * values[:, None]), gain.where(sound, whitener.mT @ cross_covariance)
    return Projection(center, covariance, root, gain)


def kalman_update(
    belief: Belief, covariance: Tensor, cross_covariance: Tensor, errors: Tensor, noise: Tensor
) -> Belief:
    """The progression's closed form for Gaussian noise on linearised outputs. It is right even 30 sd from the forecast.

    It takes the outputs' covariance (M, K, K), theirs with the weights (M, K, D), and errors and noise (M, 1, K).
    """
    total = covariance + noise[:, 0].diag_embed()
    whitened = project(errors[:, 0], total, torch.cat([cross_covariance, errors.mT], 2)).gain
    return belief.lift(whitened[..., :-1], whitened[..., -1:].mT, -torch.ones_like(noise[:, 0]).diag_embed())
