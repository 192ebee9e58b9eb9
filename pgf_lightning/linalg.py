"""Linear algebra on batches of covariance matrices, and on point sets for N(0, I)."""

import numpy as np
import torch
from torch import Tensor

_COLUMNS_PER_THREAD = 500  # With fewer, a thread costs more than it saves.
_PANEL_ROWS, _MOST_PANELS = 160, 6  # Thinner panels would save few operations, and multiply slowly.
_PANEL_WORK = 100_000  # k D. With less, the mirroring costs more than it saves.
_HUGE_VALUES = 2**21  # From here on, the allocator fetches fresh pages for each matrix.
_JITTERS = (1e-13, 1e-11, 1e-9, 1e-7, 1e-5)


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


def cholesky(matrix: Tensor) -> Tensor:
    """Of a batch that is positive definite but for rounding: the diagonal is raised where, and as far as, needed."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    for jitter in _JITTERS:
        if not failed.any():
            return root
        matrix = matrix + (diagonal(matrix) * (failed[:, None] > 0) * jitter).diag_embed()
        root, failed = torch.linalg.cholesky_ex(matrix)
    raise ValueError("the belief is no longer a Gaussian. The network's outputs may be NaN or infinite")


def block_diagonal(blocks: list[Tensor]) -> Tensor:
    """`torch.block_diag` for batches of square blocks."""
    if len(blocks) == 1:
        return blocks[0]
    size, start = sum(block.shape[1] for block in blocks), 0
    matrix = blocks[0].new_zeros(len(blocks[0]), size, size)
    for block in blocks:
        stop = start + block.shape[1]
        matrix[:, start:stop, start:stop], start = block, stop
    return matrix


def plus_symmetric(matrix: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """beta · matrix + alpha · leftᵀ right, where both terms are symmetric, for (M, D, D) and two (M, k, D).

    A CPU computes the lower half, panel by panel, and mirrors it.
    """
    size = matrix.shape[1]
    panels = min(size // _PANEL_ROWS, _MOST_PANELS)
    if panels < 2 or left.shape[1] * size < _PANEL_WORK or not matrix.is_cpu:
        return matrix.baddbmm(left.mT, right, alpha=alpha, beta=beta)
    # NumPy asks for huge pages, which are four times as fast to fill for the first time.
    result = torch.from_numpy(np.empty(matrix.shape)) if matrix.numel() > _HUGE_VALUES else torch.empty_like(matrix)
    for panel in range(panels):
        start, stop = size * panel // panels, size * (panel + 1) // panels
        rows = result[:, start:stop, :stop].copy_(matrix[:, start:stop, :stop])
        rows.baddbmm_(left[..., start:stop].mT, right[..., :stop], alpha=alpha, beta=beta)
        if start:
            result[:, :start, start:stop] = rows[..., :start].mT
    return result


def times_symmetric(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows (M, k, D) @ matrix (M, D, D).

    For a single row the time goes into reading the matrix, which BLAS does on one thread. As a batch of
    panels, it is read by all of them.
    """
    members, count, size = rows.shape
    panels = min(torch.get_num_threads(), size // _COLUMNS_PER_THREAD)
    if members * count > 1 or panels < 2 or not rows.is_cpu:
        return rows.bmm(matrix.mT if count > 1 else matrix)  # MKL is a little faster on the transpose.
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
