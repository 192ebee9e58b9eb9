"""Deterministic samples that minimise the distance between localized cumulative distributions (LCD).

This is the limit of the modified Cramér-von Mises distance for unbounded kernel widths, which needs no
quadrature. For L equally weighted points x and Z, Z' ~ N(0, I), with φ(c) = c ln c:

    8 D = Σᵢⱼ φ(|xᵢ − xⱼ|²) / L²  −  2 Σᵢ E φ(|xᵢ − Z|²) / L  +  E φ(|Z − Z'|²)

Everything is float64, because D is the small difference of large terms.
"""

import math
from collections.abc import Callable

import torch
from scipy import special
from torch import Tensor

from pgf_lightning.linalg import random_samples, whiten

_BLOCK_PAIRS = 2**18  # Pairs of points held at once: few enough to stay in the cache.
_WORK_BUDGET = 3e10  # In units of pairs × (dimension + 100): about two seconds on two cores.
_HISTORY = 5  # Of L-BFGS.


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
    return int(min(max(_WORK_BUDGET / ((count / 2) ** 2 * (dimension + 100)), 6), 100))


def lcd_samples(dimension: int, count: int, on_evaluation: Callable[[], object] = lambda: None) -> Tensor:
    """Optimise `count` points by L-BFGS from a seeded random start, then whiten them.

    SciPy's L-BFGS takes up to twenty times as long, because its threads and torch's spin against each other.
    """
    points, history, length = random_samples(dimension, count).flatten(), list[tuple[Tensor, Tensor]](), 1.0
    distance, gradient = lcd_distance(points.view(dimension, -1))
    for _ in range(evaluation_budget(dimension, count) - 1):
        on_evaluation()
        step = -length * _inverse_hessian_times(gradient.flatten(), history)
        new_distance, new_gradient = lcd_distance((points + step).view(dimension, -1))
        if not new_distance < distance:
            length /= 4
            continue
        if step.dot(change := (new_gradient - gradient).flatten()) > 0:
            history = [*history, (step, change)][-_HISTORY:]
        points, distance, gradient, length = points + step, new_distance, new_gradient, 1.0
    return whiten(points.view(dimension, -1))


def _inverse_hessian_times(vector: Tensor, history: list[tuple[Tensor, Tensor]]) -> Tensor:
    """L-BFGS's two-loop recursion, over the latest steps and the changes that they made in the gradient."""
    shares = []
    for step, change in reversed(history):
        shares.append(step.dot(vector) / step.dot(change))
        vector = vector - shares[-1] * change
    vector = vector * (
        history[-1][0].dot(history[-1][1]) / history[-1][1].square().sum() if history else 1 / vector.norm()
    )
    for (step, change), share in zip(history, reversed(shares), strict=True):
        vector = vector + (share - change.dot(vector) / step.dot(change)) * step
    return vector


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
