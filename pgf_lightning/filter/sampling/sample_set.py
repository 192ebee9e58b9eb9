"""The points that a progression weighs, stored as (k, N/2): the set is ± each column."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pgf_lightning.linalg import diagonal

_TURNS = 1021  # Prime, so that no rhythm of rows and steps keeps meeting the same few.


class SampleSet:
    def __init__(self, half: Tensor) -> None:
        self.half, self.size = half, 2 * half.shape[1]
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def origin(self, members: int) -> tuple[Tensor, Tensor]:
        """The mean (M, k, 1) and root (M, k, k) of N(0, I)."""
        if members not in self._origins:
            identity = torch.eye(len(self.half), dtype=torch.float64, device=self.half.device).expand(members, -1, -1)
            self._origins[members] = identity.new_zeros(()).expand(members, len(self.half), 1), identity
        return self._origins[members]

    def outputs(self, evaluate: Callable[[Tensor], Tensor], center: Tensor, factor: Tensor) -> Tensor:
        """What `evaluate` makes of the points center ± factor e, as (M, N, K)."""
        return evaluate(_mirrored(center, factor.to(self.half.dtype) @ self.half)).double()

    def moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (M, k, 1) and covariance (M, k, k) of the points under weights (M, N)."""
        plus, minus = weights.unsqueeze(1).chunk(2, 2)
        # Equal weights give exactly I. Summing only the departure from them keeps float32's error out of it.
        mean, covariance = self.sums(
            (plus - minus).to(self.half.dtype), (plus + minus - 2 / self.size).to(self.half.dtype)
        )
        diagonal(covariance.addcmul_(mean.mT, mean, value=-1)).add_(1)
        return mean.mT, covariance

    def sums(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Σ first eᵀ and Σ second e eᵀ over the columns e, for coefficients (M, 1, N/2)."""
        return (first @ self.half.T).double(), ((second * self.half) @ self.half.T).double()


def _mirrored(center: Tensor, offsets: Tensor) -> Tensor:
    """The points center ± offsets as (..., k, N), for (..., k, 1) and (..., k, N/2). One product serves both signs."""
    center, points = center.to(offsets.dtype), offsets.new_empty(*offsets.shape[:-1], 2, offsets.shape[-1])
    plus, minus = points.unbind(-2)
    torch.add(center, offsets, out=plus)
    torch.sub(center, offsets, out=minus)
    return points.flatten(-2)


def reorient(factor: Tensor, turn: int) -> Tensor:
    """Permute and flip the columns, so that the sample set's errors don't pile up in fixed directions."""
    if factor.shape[-1] == 1:  # The set is its own mirror image.
        return factor
    orders, signs = _orientations(factor.shape[-1], factor.device)
    return factor.mT.index_select(-2, orders[turn % _TURNS]).mul_(signs[turn % _TURNS]).mT


@lru_cache(maxsize=8)
def _orientations(dimension: int, device: torch.device) -> tuple[Tensor, Tensor]:
    draws = torch.rand(2, _TURNS, dimension, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return draws[0].argsort(1).to(device), (1 - 2 * draws[1].round()).unsqueeze(2).to(device)
