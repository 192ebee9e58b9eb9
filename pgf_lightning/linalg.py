"""Linear algebra on batches of covariance matrices, and on point sets for N(0, I)."""

import torch
from torch import Tensor

_COLUMNS_PER_THREAD = 500  # With fewer, a thread costs more than it saves.


def diagonal(matrices: Tensor) -> Tensor:
    """A view of the diagonals of a batch."""
    return matrices.diagonal(0, -2, -1)


def matrix_root(covariance: Tensor) -> Tensor:
    """An L with L Lᵀ = covariance, for a batch of matrices that may be singular."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return root
    values, vectors = torch.linalg.eigh(covariance)
    return root.where(failed[..., None, None] == 0, vectors * values.clamp(min=0).sqrt().unsqueeze(-2))


def times_symmetric(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows (M, k, D) @ matrix (M, D, D).

    For a single row the time goes into reading the matrix, which BLAS does on one thread. As a batch of
    panels, it is read by all of them.
    """
    members, count, size = rows.shape
    panels = min(torch.get_num_threads(), size // _COLUMNS_PER_THREAD)
    if members * count > 1 or panels < 2 or not rows.is_cpu:
        return rows.bmm(matrix)
    step, overlap = divmod(size, panels)
    products = rows.expand(panels, 1, size).bmm(matrix[0].unfold(0, step + overlap, step))[:, 0]
    return torch.cat([products[:-1, :step].flatten(), products[-1]]).view(1, 1, size)


def whiten(half: Tensor) -> Tensor:
    """Give the points ±half (k, N/2) covariance exactly I, moving them least."""
    values, vectors = torch.linalg.eigh(half @ half.T / half.shape[1])
    return (vectors * values.rsqrt()) @ vectors.T @ half


def random_samples(dimension: int, count: int, seed: int = 0) -> Tensor:
    """Half (k, N/2) of N = `count` symmetric random points, whitened if there are enough to span the space."""
    generator = torch.Generator().manual_seed(seed)
    half = torch.randn(dimension, count // 2, generator=generator, dtype=torch.float64)
    return whiten(half) if count // 2 > dimension else half
