"""Learning the noise: one scalar Gaussian over s = log noise variance for each member and target.

Sampling s jointly with the weights overestimates it and slows learning, so it has its own filter.
Variances are shares of the target's.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

INITIAL_MEAN = -3.0
_FLOOR = -18.0  # Below it, a repeated row makes the belief singular.
_PROCESS_NOISE = 0.003  # Added to the variance of s for each row, so that the large early residuals are forgotten.
_FADING_ROWS = 300  # From here on it fades.
_DRIFT = 0.001  # Its lasting amount under drift. A quicker noise would explain away what the weights must follow.
_MOST_SDS = 20.0  # A residual beyond this many standard deviations of the noise refutes it.
_NODES = 21

LogEvidence = Callable[[Tensor, Tensor, Tensor], Tensor]
"""log p(residual | the output's predictive variance, the noise variance), up to a constant."""


class NoiseBelief(NamedTuple):
    """s ~ N(mean, variance), each (M, T). T is 0 where the likelihood has no additive noise."""

    mean: Tensor
    variance: Tensor

    @property
    def median(self) -> Tensor:
        """e^s̄: the noise variance that training uses."""
        return self.mean.exp()

    @property
    def expected(self) -> Tensor:
        """E[eˢ]: the noise variance that predictions use."""
        return self.mean.add(self.variance, alpha=0.5).exp_()

    def predict(self, rows: int | Tensor, horizon: int | None, weight: float = 1.0) -> NoiseBelief:
        """The predict step for `rows` rows, under which it remembers a fixed share of `horizon` rows.

        Without a horizon, the noise drifts.
        """
        rate = _PROCESS_NOISE * min(1.0, weight * (_FADING_ROWS / horizon) ** 2) if horizon else _DRIFT
        return NoiseBelief(self.mean, (self.variance + rows * rate).clamp_(max=1))

    def update(
        self, residuals: Tensor, variances: Tensor, log_evidence: LogEvidence, counts: Tensor | None = None
    ) -> NoiseBelief:
        """Match the posterior's moments by Gauss-Hermite quadrature.

        The rows' residuals, their outputs' predictive variances and whether each one `counts` are (M, n, T).
        """
        nodes, log_weights, powers = _quadrature(self.mean.device)
        deviation = self.variance.sqrt()
        levels = self.mean.addcmul(nodes, deviation).exp_()
        logs = log_evidence(residuals, variances, levels.unsqueeze(2))  # (nodes, M, n, T)
        logs = (logs if counts is None else logs.where(counts, 0)).sum(2).permute(1, 2, 0)
        shift, second = ((logs + log_weights).softmax(2) @ powers).unbind(2)
        # A wild residual puts all weight on the last node. That says "larger", not "exactly this".
        shrinkage = second.addcmul(shift, shift, value=-1).clamp_(min=0.1)
        return NoiseBelief(self.mean.addcmul(deviation, shift).clamp_(min=_FLOOR), self.variance * shrinkage)

    def scaled(self, factor: Tensor, freedom: Tensor) -> NoiseBelief:
        """By each member's factor (M, 1), as estimated with that many degrees of freedom over all its targets."""
        variance = (2 * self.mean.shape[1] / freedom).clamp(max=1).expand_as(self.mean).contiguous()
        return NoiseBelief((self.mean + factor.clamp(min=0).log()).clamp_(min=_FLOOR), variance)

    def at_level(self, level: Tensor, rows: int) -> NoiseBelief:
        """At variances (M, T) that were estimated from so many rows."""
        return NoiseBelief(level.log().clamp_(min=_FLOOR), torch.full_like(self.variance, 2 / rows))

    def revive(self, residuals: Tensor, where: Tensor) -> NoiseBelief:
        """Repeated or noise-free rows drive the noise so low that the next real one would tear the belief apart."""
        level = 2 * (residuals.abs() / _MOST_SDS).log()
        where = where & (level > self.mean)
        return NoiseBelief(level.where(where, self.mean), self.variance.masked_fill(where, 1))


@lru_cache(maxsize=4)
def _quadrature(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    nodes, weights = (torch.from_numpy(part).to(device) for part in hermegauss(_NODES))
    return nodes.view(-1, 1, 1), weights.log(), torch.stack([nodes, nodes.square()], 1)
