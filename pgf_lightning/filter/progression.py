"""Algorithm 1 of Winheim & Hanebeck (2025) for one row, in whitened coordinates u ~ N(0, I)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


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
        mean, root = _weighted_gaussian(weights, samples)
        shift, factor = cloud.shift.addmv(cloud.factor, mean), cloud.factor @ root

        remaining -= step_size
        step_sizes.append(step_size)
        effective_share = min(effective_share, 1 / (len(weights) * weights.dot(weights).item()))
        if remaining <= 0 or len(step_sizes) == rule.max_steps:
            change = factor @ factor.T
            change.diagonal().sub_(1)
            return shift, change, Progress(tuple(step_sizes), effective_share, capped=remaining > 0)
        cloud = draw(shift, factor)


def kalman_step(root: Tensor, residual: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """What `progress` converges to for residual = root u + N(0, diag(noise)), in closed form."""
    if len(root) == 1:
        gain = root / torch.addcmul(noise, root, root)
    else:
        gain = torch.linalg.solve(torch.addmm(noise.diag(), root, root.T), root).T
    return gain @ residual, -(gain @ root)


def reorient(factor: Tensor, generator: torch.Generator) -> Tensor:
    """Permute and flip the columns, so that the sample set's errors don't pile up in fixed directions."""
    order = torch.randperm(len(factor), generator=generator)
    signs = torch.randint(2, order.shape, generator=generator) * 2 - 1
    return factor.index_select(1, order.to(factor.device)) * signs.to(factor)


def _weighted_gaussian(weights: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of ±samples under `weights`, and a root of their covariance."""
    plus, minus = weights.view(2, -1)
    mean = (samples @ (plus - minus).to(samples.dtype)).double()
    # Equal weights give exactly I. Summing only the departure from them keeps float32's error out of it.
    departure = (plus + minus - 1 / len(plus)).to(samples.dtype)
    covariance = ((samples * departure) @ samples.T).double().addr_(mean, mean, alpha=-1)
    covariance.diagonal().add_(1)
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed:  # Too few samples carry weight. Shrink no further than an adaptive step can.
        covariance.diagonal().add_(1 / len(weights))
        root = torch.linalg.cholesky(covariance)
    return mean, root
