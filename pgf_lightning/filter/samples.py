"""Point-symmetric sample sets for N(0, I), stored as (k, N/2): the set is ± each column."""

import torch
from torch import Tensor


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
