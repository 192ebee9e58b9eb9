"""Where the points that stand for N(0, I) come from."""

from collections.abc import Callable

import torch
from scipy import special
from torch import Tensor

from pgf_lightning._utils.rows import as_tensor
from pgf_lightning.filter.sampling.cache import cached_lcd_samples
from pgf_lightning.linalg import whiten

_SMALL_DIMENSION = 16  # Up to here samples stay float64: it costs nothing, and resolves tiny variances.

Sampler = Callable[[int, int], Tensor]
"""`sampler(count, dimension)` returns points (count, dimension) that stand for N(0, I).

It is called once. The filter adds the points' mirror images and whitens the set, so that a flat likelihood
changes nothing.
"""


def lcd_sampler(count: int, dimension: int) -> Tensor:
    """The paper's deterministic points (count, dimension), optimised once for each size and cached on disk."""
    half = cached_lcd_samples(dimension, 2 * count)
    if dimension == 1:
        return half.T
    # LCD radii vary too little, so narrowing one direction widens all others slightly. Over thousands of precise
    # rows, unobserved weights would drift apart without bound. So the radii become a Gaussian's quantiles.
    radii = half.norm(dim=0)
    levels = (radii.argsort().argsort() + 0.5) / count
    return (half * torch.from_numpy(special.chdtri(dimension, 1 - levels.double().numpy())).sqrt() / radii).T


def random_sampler(count: int, dimension: int, seed: int = 0) -> Tensor:
    """Seeded Gaussian draws (count, dimension)."""
    return torch.randn(dimension, count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).T


def draw_half(sampler: Sampler, num_samples: int, dimension: int) -> Tensor:
    """One of each pair ±e of a whitened set, as (k, N/2)."""
    shape = (num_samples + 1) // 2, dimension
    points = as_tensor(sampler(*shape), "the sampler's result").cpu()
    if points.shape != shape:
        raise ValueError(f"the sampler must return points of shape {shape}, not {tuple(points.shape)}")
    if not points.isfinite().all() or torch.linalg.matrix_rank(points.T @ points, hermitian=True) < dimension:
        raise ValueError(f"the sampler's points must be finite, and span all {dimension} dimensions")
    half = whiten(points.T)
    return half if dimension <= _SMALL_DIMENSION else half.float()
