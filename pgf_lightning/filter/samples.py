"""Point-symmetric sample sets for N(0, I), stored as (k, N/2): the set is ± each column."""

from functools import lru_cache

import torch
from torch import Tensor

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


def spread(center: Tensor, factor: Tensor, half: Tensor) -> Tensor:
    """The points center ± factor e as (k, N), in the set's precision. One product serves both signs."""
    center, offsets = center.to(half.dtype).unsqueeze(1), factor.to(half.dtype) @ half
    points = offsets.new_empty(len(offsets), 2, half.shape[1])
    torch.add(center, offsets, out=points[:, 0])
    torch.sub(center, offsets, out=points[:, 1])
    return points.flatten(1)


def reorient(factor: Tensor, turn: int) -> Tensor:
    """Permute and flip the columns, so that the sample set's errors don't pile up in fixed directions."""
    orders, signs = _orientations(len(factor), factor.device)
    return factor.T.index_select(0, orders[turn % _TURNS]).mul_(signs[turn % _TURNS]).T


@lru_cache(maxsize=8)
def _orientations(dimension: int, device: torch.device) -> tuple[Tensor, Tensor]:
    draws = torch.rand(2, _TURNS, dimension, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return draws[0].argsort(1).to(device), (1 - 2 * draws[1].round()).unsqueeze(2).to(device)
