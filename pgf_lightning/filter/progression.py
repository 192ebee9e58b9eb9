"""Algorithm 1 of Winheim & Hanebeck (2025) for one row, in whitened coordinates u ~ N(0, I)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.belief import matrix_root


class Cloud(NamedTuple):
    """The samples u = shift ± factor e, and the network's outputs at them: all + first, then all −."""

    shift: Tensor  # (k,)
    factor: Tensor  # (k, k)
    outputs: Tensor  # (N, K)


class StepRule(NamedTuple):
    """How much of the likelihood one step applies. `fixed=None` adapts it."""

    fixed: float | None = None
    max_steps: int = 200

    def step_size(self, log_likelihood: Tensor, remaining: float) -> float:
        """The largest step that keeps the ratio of any two weights within N."""
        lowest, highest = (bound.item() for bound in log_likelihood.aminmax())
        if not math.isfinite(highest):
            cause = "zero for every sample" if highest < 0 else "NaN or infinite for some samples"
            raise ValueError(f"the likelihood is {cause}")
        if self.fixed is not None:
            return remaining if remaining < self.fixed * (1 + 1e-9) else self.fixed
        if lowest == -math.inf:
            lowest = log_likelihood[log_likelihood.isfinite()].min().item()
        limit = math.log(len(log_likelihood))
        return remaining if (highest - lowest) * remaining <= limit else limit / (highest - lowest)


class Progress(NamedTuple):
    """What one row's progression did."""

    step_sizes: tuple[float, ...]
    effective_share: float  # The lowest effective sample size of any step, over N.
    capped: bool  # It ran out of steps, so only sum(step_sizes) of the likelihood was absorbed.


def progress(
    cloud: Cloud,
    draw: Callable[[Tensor, Tensor], Cloud],
    log_likelihood: Callable[[Tensor], Tensor],
    samples: Tensor,
    rule: StepRule,
    power: float = 1.0,
) -> tuple[Tensor, Tensor, Progress]:
    """Absorb likelihood ** power step by step, fitting a Gaussian to the weighted samples after each.

    Starts from `cloud`; `draw(shift, factor)` gives the next one. Returns the posterior of u as
    N(shift, I + change), and the diagnostics.
    """
    remaining, step_sizes, effective_share = power, [], 1.0
    while True:
        values = log_likelihood(cloud.outputs)
        step_size = rule.step_size(values, remaining)
        weights = torch.softmax(step_size * values, dim=0)
        mean, covariance = _weighted_moments(weights, samples)
        shift = cloud.shift.addmv(cloud.factor, mean)

        remaining -= step_size
        step_sizes.append(step_size)
        effective_share = min(effective_share, 1 / (len(weights) * weights.dot(weights).item()))
        # Where few samples carry weight, shrink no further than an adaptive step can.
        if effective_share * len(weights) < len(mean) + 1:
            covariance.diagonal().add_(1 / len(weights))
        if remaining <= 0 or len(step_sizes) == rule.max_steps:
            change = cloud.factor @ covariance @ cloud.factor.T
            change.diagonal().sub_(1)
            return shift, change, Progress(tuple(step_sizes), effective_share, capped=remaining > 0)
        cloud = draw(shift, cloud.factor @ matrix_root(covariance))


def _weighted_moments(weights: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of ±samples."""
    plus, minus = weights.view(2, -1)
    mean = (samples @ (plus - minus).to(samples.dtype)).double()
    # Equal weights give exactly I. Summing only the departure from them keeps float32's error out of it.
    departure = (plus + minus - 1 / len(plus)).to(samples.dtype)
    covariance = ((samples * departure) @ samples.T).double().addr_(mean, mean, alpha=-1)
    covariance.diagonal().add_(1)
    return mean, covariance
