"""Algorithm 1 of Winheim & Hanebeck (2025) for one row, in whitened coordinates u ~ N(0, I)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.belief import diagonal
from pgf_lightning.filter.samples import SampleSet


class Cloud(NamedTuple):
    """The samples u = shift ± factor e, and the network's outputs at them: all + first, then all −."""

    shift: Tensor  # (M, k, 1)
    factor: Tensor  # (M, k, k)
    outputs: Tensor  # (M, N, K)


class StepRule(NamedTuple):
    """How much of the likelihood one step applies. `fixed=None` adapts it."""

    fixed: float | None = None
    max_steps: int = 200

    def step_sizes(self, log_likelihood: Tensor, remaining: Sequence[float]) -> list[float]:
        """For each member, the largest step that keeps the ratio of any two weights within N."""
        possible = log_likelihood.nan_to_num(neginf=math.inf)
        bounds = torch.stack([possible.amin(1), log_likelihood.amax(1)], 1).tolist()  # A step's one wait for a GPU.
        limit = math.log(log_likelihood.shape[1])
        return [
            left and self._size(low, high, left, limit) for (low, high), left in zip(bounds, remaining, strict=True)
        ]

    def _size(self, lowest: float, highest: float, remaining: float, limit: float) -> float:
        if not math.isfinite(highest):
            cause = "zero for every sample" if highest < 0 else "NaN or infinite for some samples"
            raise ValueError(f"the likelihood is {cause}")
        if self.fixed is not None:
            return remaining if remaining < self.fixed * (1 + 1e-9) else self.fixed
        return remaining if (highest - lowest) * remaining <= limit else limit / (highest - lowest)


class Progress(NamedTuple):
    """What one member's progression did with one row."""

    step_sizes: tuple[float, ...]
    effective_share: float  # The lowest effective sample size of any step, over N.
    capped: bool  # It ran out of steps, so only sum(step_sizes) of the likelihood was absorbed.


def progress(
    cloud: Cloud,
    draw: Callable[[Tensor, Tensor], Cloud],
    log_likelihood: Callable[[Tensor], Tensor],
    samples: SampleSet,
    rule: StepRule,
    powers: Sequence[float],
) -> tuple[Tensor, Tensor, tuple[Progress, ...]]:
    """Absorb likelihood ** power step by step, fitting a Gaussian to the weighted samples after each.

    Starts from `cloud`; `draw(shift, factor)` gives the next one. A member that is done takes steps of
    size 0, which change nothing. Returns the posterior of u as N(shift, I + change), and the diagnostics.
    """
    remaining, history, concentrations = powers, [], []
    while True:
        values = log_likelihood(cloud.outputs)
        step_sizes = rule.step_sizes(values, remaining)
        weights = (values.new_tensor(step_sizes)[:, None] * values).nan_to_num_(0.0).softmax(1)
        mean, covariance = samples.moments(weights)
        shift = cloud.shift.baddbmm(cloud.factor, mean)

        # Where few samples carry weight, shrink no further than an adaptive step can.
        concentrations.append(weights.square().sum(1, keepdim=True))
        diagonal(covariance).add_(concentrations[-1] > 1 / (mean.shape[1] + 1), alpha=1 / samples.size)

        history.append(step_sizes)
        remaining = [left - size for left, size in zip(remaining, step_sizes, strict=True)]
        if not any(remaining) or len(history) == rule.max_steps:
            break
        root, failed = torch.linalg.cholesky_ex(covariance)
        cloud = draw(shift, cloud.factor.bmm(root).where(failed[:, None, None] == 0, cloud.factor))

    change = cloud.factor.bmm(covariance).bmm(cloud.factor.mT)
    diagonal(change).sub_(1)
    members = zip(zip(*history, strict=True), torch.cat(concentrations, 1).tolist(), remaining, strict=True)
    steps = (Progress(tuple(filter(None, sizes)), 1 / (samples.size * max(c)), left > 0) for sizes, c, left in members)
    return shift.mT, change, tuple(steps)
