"""Learning the noise: one scalar Gaussian over s = log noise variance for each target.

Sampling s jointly with the weights overestimates it and slows learning, so it has its own filter.
Units are the target's spread. A handful of scalars is faster in Python than in tensors, on any device.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from numpy.polynomial.hermite_e import hermegauss

_WIDE_RULE, _NARROW_RULE = ([array.tolist() for array in hermegauss(size)] for size in (21, 7))
_FLOOR = -18.0  # Below it, a repeated row makes the belief singular.
_WANDER = 0.003  # Variance added before a row, so that the large early residuals are forgotten.
_WANDER_ROWS = 300

LogEvidence = Callable[[float, float, float], float]
"""log p(residual | the output's predictive variance, the noise variance), up to a constant."""


class NoiseBelief(NamedTuple):
    """s ~ N(mean, variance)."""

    mean: float = -3.0
    variance: float = 1.0

    @property
    def typical(self) -> float:
        """e^s̄: the noise variance that training uses."""
        return math.exp(self.mean)

    @property
    def expected(self) -> float:
        """E[eˢ]: the noise variance that predictions use."""
        return math.exp(self.mean + self.variance / 2)

    @property
    def collapsed(self) -> bool:
        return self.mean < _FLOOR + 1

    def wander(self, rows: int, weight: float = 1.0) -> "NoiseBelief":
        """Loosen the belief, so that it remembers a fixed share of `rows` rows."""
        return NoiseBelief(self.mean, self.variance + _WANDER * min(1.0, weight * (_WANDER_ROWS / rows) ** 2))

    def observe(self, residual: float, output_variance: float, log_evidence: LogEvidence) -> "NoiseBelief":
        """Match the posterior's moments by Gauss-Hermite quadrature."""
        nodes, weights = _WIDE_RULE if self.variance > 0.1 else _NARROW_RULE
        deviation = math.sqrt(self.variance)
        logs = [log_evidence(residual, output_variance, math.exp(self.mean + deviation * t)) for t in nodes]
        highest = max(logs)
        total = first = second = 0.0
        for node, weight, log in zip(nodes, weights, logs, strict=True):
            weight *= math.exp(log - highest)
            total += weight
            first += weight * node
            second += weight * node * node
        shift = first / total
        # A wild residual puts all weight on the last node. That says "larger", not "exactly this".
        shrinkage = max(second / total - shift * shift, 0.1)
        return NoiseBelief(max(self.mean + deviation * shift, _FLOOR), self.variance * shrinkage)
