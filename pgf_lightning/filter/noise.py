"""Learning the noise: one scalar Gaussian over s = log noise variance for each target.

Sampling s jointly with the weights overestimates it and slows learning, so it has its own filter.
Variances are shares of the target's. A handful of scalars is faster in Python than in tensors, on any device.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from numpy.polynomial.hermite_e import hermegauss

_WIDE_RULE, _NARROW_RULE = ([array.tolist() for array in hermegauss(size)] for size in (21, 7))
_FLOOR = -18.0  # Below it, a repeated row makes the belief singular.
_PROCESS_NOISE = 0.003  # Added to the variance of s before a row, so that the large early residuals are forgotten.
_FADING_ROWS = 300  # From here on it fades.
_MOST_SDS = 20.0  # A residual beyond this many standard deviations of the noise refutes it.

LogEvidence = Callable[[float, float, float], float]
"""log p(residual | the output's predictive variance, the noise variance), up to a constant."""


class NoiseBelief(NamedTuple):
    """s ~ N(mean, variance)."""

    mean: float = -3.0
    variance: float = 1.0

    @property
    def median(self) -> float:
        """e^s̄: the noise variance that training uses."""
        return math.exp(self.mean)

    @property
    def expected(self) -> float:
        """E[eˢ]: the noise variance that predictions use."""
        return math.exp(self.mean + self.variance / 2)

    @property
    def collapsed(self) -> bool:
        return self.mean < _FLOOR + 1

    def predict(self, rows: int, weight: float = 1.0) -> "NoiseBelief":
        """The predict step: add the process noise under which it remembers a fixed share of `rows` rows."""
        return NoiseBelief(self.mean, self.variance + _PROCESS_NOISE * min(1.0, weight * (_FADING_ROWS / rows) ** 2))

    def update(self, residual: float, output_variance: float, log_evidence: LogEvidence) -> "NoiseBelief":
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

    def revive(self, residual: float) -> "NoiseBelief":
        """Repeated or noise-free rows drive the noise so low that the next real one would tear the belief apart."""
        level = 2 * math.log(residual / _MOST_SDS)
        return NoiseBelief(mean=level) if level > self.mean else self

    def restart(self, residual: float) -> "NoiseBelief":
        """Start again, from a level at which `residual` is believable."""
        level = NoiseBelief().mean + 2 * math.log(min(1.0, abs(residual))) if residual else self.mean
        return NoiseBelief(mean=max(self.mean, level))


Noise = tuple[NoiseBelief, ...]
"""One member's: a belief for each target, or none where the likelihood has no additive noise."""
