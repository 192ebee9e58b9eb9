"""The full covariance held as its inverse, the precision, to which rows simply add."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from pgf_lightning.filter.covariances.base import ROUNDING, Covariance
from pgf_lightning.filter.covariances.dense import Dense
from pgf_lightning.linalg import cholesky, diagonal


class Information:
    """The inverse is taken only when something asks for it, and then kept."""

    def __init__(self, precision: Tensor) -> None:
        self.precision = precision

    def __getstate__(self) -> dict[str, Tensor]:
        return {"precision": self.precision}

    @classmethod
    def of(cls, covariance: Covariance) -> Information:
        return covariance if isinstance(covariance, cls) else cls(_inverse(cholesky(covariance.matrix)))

    @cached_property
    def root(self) -> Tensor:
        """L, with L Lᵀ = precision."""
        return cholesky(self.precision)

    @cached_property
    def matrix(self) -> Tensor:
        matrix = _inverse(self.root)
        diagonal(matrix).mul_(1 + ROUNDING)
        return matrix

    def whiten(self, rows: Tensor) -> Tensor:
        """Rows (M, k, D) whose products with each other are rows C rowsᵀ."""
        return torch.linalg.solve_triangular(self.root, rows.mT, upper=False).mT

    def solve(self, vector: Tensor) -> Tensor:
        """C vector, for (M, D), without the inverse."""
        return torch.linalg.solve_triangular(self.root.mT, self.whiten(vector[:, None]).mT, upper=True)[..., 0]

    @property
    def blocks(self) -> list[Tensor]:
        return [self.matrix]

    @property
    def variance(self) -> Tensor:
        return diagonal(self.matrix)

    def patience(self, outputs: int) -> int:
        return 0

    def times(self, rows: Tensor) -> Tensor:
        return self._dense.times(rows)

    def color(self, draws: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root.mT, draws, upper=True)

    def rescaled(self, scale: Tensor, added: Tensor) -> Dense:
        return self._dense.rescaled(scale, added)

    def take(self, index: Tensor, sizes: Sequence[int]) -> Dense:
        return self._dense.take(index, sizes)

    def plus(self, gains: Tensor, change: Tensor | None) -> Dense:
        return self._dense.plus(gains, change)

    def truncated(self) -> Information:
        return self

    def blend(self, other: Covariance, gap: Tensor, share: float) -> tuple[Dense, Tensor]:
        return self._dense.blend(other, gap, share)

    @property
    def _dense(self) -> Dense:
        return Dense(self.blocks)


def _inverse(root: Tensor) -> Tensor:
    return torch.cholesky_inverse(root).mT.contiguous()


register_pytree_node(Information, lambda held: ([held.precision], None), lambda parts, _: Information(*parts))
