"""What a belief needs from the form in which it holds its covariance."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pgf_lightning.linalg import diagonal

ROUNDING = 1e-14  # Of the variances, added with each update so that rounding leaves C positive definite.


class Covariance(Protocol):
    """A matrix C (M, D, D), of which a form may keep only a part."""

    @property
    def variance(self) -> Tensor:
        """(M, D)"""

    @property
    def matrix(self) -> Tensor:
        """(M, D, D)"""

    @property
    def patience(self) -> int:
        """How many rows of gains are worth gathering before they are added."""

    def times(self, rows: Tensor) -> Tensor:
        """rows (M, k, D) @ C, as a new tensor."""

    def color(self, draws: Tensor) -> Tensor:
        """Turn columns (D, S) of covariance I into columns (M, D, S) of covariance C."""

    def rescaled(self, scale: Tensor, added: Tensor) -> "Covariance":
        """diag(scale) C diag(scale) + diag(added), for two (M, D)."""

    def plus(self, gains: Tensor, change: Tensor | None) -> "Covariance":
        """C + gainsᵀ change gains, for (M, k, D) and (M, k, k). None stands for a change of −I."""

    def truncated(self) -> "Covariance":
        """Back at its usual size, where `plus` has grown it."""

    def blend(self, other: "Covariance", gap: Tensor, share: float) -> tuple["Covariance", Tensor]:
        """Blend the natural parameters P = C⁻¹ and η = P m:  (P, η) ← (1 − share) (P, η) + share (P₀, η₀).

        `other` is C₀, diagonal or of this form, `gap` is m₀ − m, and 0 < share < 1. Also returns the mean's move.
        """


class Prior(NamedTuple):
    """Independent Gaussians over the weights, each (M, D)."""

    mean: Tensor
    variance: Tensor


def rescale(matrix: Tensor, scale: Tensor, added: Tensor) -> Tensor:
    matrix = (matrix * scale[:, None]).mul_(scale[..., None])
    diagonal(matrix).add_(added)
    return matrix
