"""Deterministic samples that minimise the distance between localized cumulative distributions (LCD).

This is the limit of the modified Cramér-von Mises distance for unbounded kernel widths, which needs no
quadrature. For L equally weighted points x and Z, Z' ~ N(0, I), with φ(c) = c ln c:

    8 D = Σᵢⱼ φ(|xᵢ − xⱼ|²) / L²  −  2 Σᵢ E φ(|xᵢ − Z|²) / L  +  E φ(|Z − Z'|²)

Everything is float64, because D is the small difference of large terms.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize, special
from threadpoolctl import ThreadpoolController
from torch import Tensor

from pgf_lightning.filter.samples import random_samples, whiten

_BLOCK_PAIRS = 2**18  # Pairs of points held at once: few enough to stay in the cache.
_WORK_BUDGET = 3e10  # In units of pairs × (dimension + 100): about two seconds on two cores.


def lcd_distance(half: Tensor) -> tuple[float, Tensor]:
    """The distance of ±half (k, N/2) from N(0, I), and its gradient."""
    points = half.T.contiguous()
    dimension, weight = len(half), 1 / (2 * len(points))
    norms = points.square().sum(1)
    pairs, pairs_gradient = _pair_terms(points, norms)
    expected, slope = _expected_kernel(norms, dimension)
    constant = 2 * dimension * (math.log(4) + special.digamma(dimension / 2 + 1))
    distance = (2 * weight**2 * pairs - 4 * weight * expected.sum().item() + constant) / 8
    return float(distance), (weight**2 * pairs_gradient - weight * slope.unsqueeze(1) * points).T


def evaluation_budget(dimension: int, count: int) -> int:
    """Set by size, not by the clock, so that a set is reproducible. Large sets gain least from more."""
    return int(np.clip(_WORK_BUDGET / ((count / 2) ** 2 * (dimension + 100)), 6, 100))


def lcd_samples(dimension: int, count: int, on_evaluation: Callable[[], object] = lambda: None) -> Tensor:
    """Optimise `count` points by L-BFGS from a seeded random start, then whiten them."""
    start = random_samples(dimension, count)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        distance, gradient = lcd_distance(torch.from_numpy(flat).view(start.shape))
        on_evaluation()
        return count * distance, count * gradient.flatten().numpy()  # Or gradients would vanish with N.

    options = {"maxfun": evaluation_budget(dimension, count) - 1, "maxcor": 5, "ftol": 1e-12, "gtol": 1e-9}
    # SciPy's idle threads spin against torch's, which slows this up to thirtyfold.
    with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
        best = optimize.minimize(objective, start.flatten().numpy(), jac=True, method="L-BFGS-B", options=options)
    return whiten(torch.from_numpy(best.x).view(start.shape))


def _pair_terms(points: Tensor, norms: Tensor) -> tuple[float, Tensor]:
    """Σᵢⱼ φ(|sᵢ ∓ sⱼ|²) over both signs, and Σⱼ (sᵢ ∓ sⱼ) ln |sᵢ ∓ sⱼ|². Only i ≤ j is computed."""
    total, gradient = 0.0, torch.zeros_like(points)
    size = math.isqrt(_BLOCK_PAIRS)
    blocks = [slice(start, start + size) for start in range(0, len(points), size)]
    for index, rows in enumerate(blocks):
        for columns in blocks[index:]:
            products, sums = points[rows] @ points[columns].T, norms[rows, None] + norms[columns]
            near = sums.sub(products, alpha=2).clamp_(min=1e-300)
            far = sums.add_(products, alpha=2).clamp_(min=1e-300)
            if rows == columns:
                near.fill_diagonal_(1)  # A point's distance from itself adds nothing, nor does ln 1.
            log_near, log_far = near.log(), far.log()
            block_total = near.flatten().dot(log_near.flatten()) + far.flatten().dot(log_far.flatten())
            total += (1 if rows == columns else 2) * block_total.item()
            own, other = log_far + log_near, log_far.sub_(log_near)
            gradient[rows] += own.sum(1, keepdim=True) * points[rows] + other @ points[columns]
            if rows != columns:
                gradient[columns] += own.sum(0).unsqueeze(1) * points[columns] + other.T @ points[rows]
    return total, gradient


def _expected_kernel(norms: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    """g(r) = E φ(|x − Z|²) at r = |x|², and g'(r) − 1. |x − Z|² is a Poisson mixture of chi-squares."""
    rates = norms.unsqueeze(1) / 2
    highest = rates.max().item()
    terms = torch.arange(int(highest + 10 * math.sqrt(highest) + 30), dtype=norms.dtype)
    mixture = torch.softmax(torch.xlogy(terms, rates) - torch.lgamma(terms + 1), dim=1)
    logs = math.log(2) + torch.digamma(dimension / 2 + terms + 1)
    return mixture @ ((dimension + 2 * terms) * logs), mixture @ logs
