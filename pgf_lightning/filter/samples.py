"""Point-symmetric sample sets for N(0, I), stored as (k, N/2): the set is ± each column."""

from collections.abc import Callable
from functools import lru_cache

import torch
from scipy import special
from torch import Tensor

from pgf_lightning.filter.belief import diagonal

_TURNS = 1021  # Prime, so that no rhythm of rows and steps keeps meeting the same few.


def whiten(half: Tensor) -> Tensor:
    """Give the set covariance exactly I, moving its points least. Then a flat likelihood changes nothing."""
    values, vectors = torch.linalg.eigh(half @ half.T / half.shape[1])
    return (vectors * values.rsqrt()) @ vectors.T @ half


def random_samples(dimension: int, count: int, seed: int = 0) -> Tensor:
    """`count` random points, whitened if there are enough of them to span the space."""
    generator = torch.Generator().manual_seed(seed)
    half = torch.randn(dimension, count // 2, generator=generator, dtype=torch.float64)
    return whiten(half) if count // 2 > dimension else half


def with_gaussian_radii(half: Tensor) -> Tensor:
    """Stretch the points, in order, to the quantiles of a Gaussian's radius.

    LCD radii vary too little, so narrowing one direction widens all others slightly. Over thousands of
    precise rows, the weights that those rows don't bear on would drift apart without bound.
    """
    radii = half.norm(dim=0)
    levels = (radii.argsort().argsort() + 0.5) / len(radii)
    return whiten(half * torch.from_numpy(special.chdtri(len(half), 1 - levels.double().numpy())).sqrt() / radii)


class SampleSet:
    """The N points that a progression weighs."""

    def __init__(self, half: Tensor) -> None:
        self.half, self.size = half, 2 * half.shape[1]

    def outputs(self, evaluate: Callable[[Tensor], Tensor], center: Tensor, factor: Tensor) -> Tensor:
        """What `evaluate` makes of the points center ± factor e, as (M, N, K)."""
        return evaluate(spread(center, factor.to(self.half.dtype) @ self.half)).double()

    def moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (M, k, 1) and covariance (M, k, k) of the points under weights (M, N)."""
        plus, minus = weights[:, None].chunk(2, 2)
        # Equal weights give exactly I. Summing only the departure from them keeps float32's error out of it.
        mean, covariance = self.sums(
            (plus - minus).to(self.half.dtype), (plus + minus - 2 / self.size).to(self.half.dtype)
        )
        diagonal(covariance.addcmul_(mean.mT, mean, value=-1)).add_(1)
        return mean.mT, covariance

    def sums(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Σ first eᵀ and Σ second e eᵀ over the columns e, for coefficients (M, 1, N/2)."""
        return (first @ self.half.T).double(), ((second * self.half) @ self.half.T).double()


def spread(center: Tensor, offsets: Tensor) -> Tensor:
    """The points center ± offsets as (..., k, N), for (..., k, 1) and (..., k, N/2). One product serves both signs."""
    center, points = center.to(offsets.dtype), offsets.new_empty(*offsets.shape[:-1], 2, offsets.shape[-1])
    torch.add(center, offsets, out=points[..., 0, :])
    torch.sub(center, offsets, out=points[..., 1, :])
    return points.flatten(-2)


def reorient(factor: Tensor, turn: int) -> Tensor:
    """Permute and flip the columns, so that the sample set's errors don't pile up in fixed directions."""
    orders, signs = _orientations(factor.shape[-1], factor.device)
    return factor.mT.index_select(-2, orders[turn % _TURNS]).mul_(signs[turn % _TURNS]).mT


@lru_cache(maxsize=8)
def _orientations(dimension: int, device: torch.device) -> tuple[Tensor, Tensor]:
    draws = torch.rand(2, _TURNS, dimension, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return draws[0].argsort(1).to(device), (1 - 2 * draws[1].round()).unsqueeze(2).to(device)
