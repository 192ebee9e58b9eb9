"""What a belief needs from the form in which it holds its covariance."""

from collections.abc import Sequence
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

    def patience(self, outputs: int) -> int:
        """How many rows of gains are worth gathering before they are added, if each row of data brings `outputs`."""

    def times(self, rows: Tensor) -> Tensor:
        """rows (M, k, D) @ C, as a new tensor."""

    def color(self, draws: Tensor) -> Tensor:
        """Turn columns (D, S) of covariance I into columns (M, D, S) of covariance C."""

    def rescaled(self, scale: Tensor, added: Tensor) -> Covariance:
        """diag(scale) C diag(scale) + diag(added), for two (M, D)."""

    def take(self, index: Tensor, sizes: Sequence[int]) -> Covariance:
        """Of the weights at `index`, in layers of these `sizes`. Each must stay in its layer."""

    def plus(self, gains: Tensor, change: Tensor | None) -> Covariance:
        """C + gainsᵀ change gains, for gains (M, n k, D).

        `change` is block diagonal, and given as its n blocks on top of each other, (M, n k, k). None stands for −I.
        """

    def truncated(self) -> Covariance:
        """Back at its usual size, where `plus` has grown it."""

    def blend(self, other: Covariance, gap: Tensor, share: float) -> tuple[Covariance, Tensor]:
        """Blend the natural parameters P = C⁻¹ and η = P m:  (P, η) ← (1 − share) (P, η) + share (P₀, η₀).

        `other` is C₀, diagonal or of this form, `gap` is m₀ − m, and 0 < share < 1. Also returns the mean's move.
        """


class Prior(NamedTuple):
    """Independent Gaussians over the weights, each (M, D)."""

    mean: Tensor
    variance: Tensor


def changed(change: Tensor | None, columns: Tensor) -> Tensor:
    """change @ columns (M, n k, c), for a change as `Covariance.plus` takes it."""
    if change is None:
        return -columns
    if (size := change.shape[2]) == 1:
        return change * columns
    return change.reshape(-1, size, size).bmm(columns.reshape(-1, size, columns.shape[2])).view(columns.shape)


def rescale(matrix: Tensor, scale: Tensor, added: Tensor) -> Tensor:
    matrix = (matrix * scale[:, None]).mul_(scale[..., None])
    diagonal(matrix).add_(added)
    return matrix
