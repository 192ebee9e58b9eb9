"""Algorithm 1 of Winheim & Hanebeck (2025) for one row, in whitened coordinates u ~ N(0, I)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.linalg import diagonal

StepRule = Callable[[Tensor, Sequence[float]], Tensor | float]
"""`rule(log_likelihood, remaining)` returns the power of the likelihood that the next step applies.

It gets the samples' log likelihoods (M, N), and the power that each member has yet to apply. It returns a
positive number, or a tensor (M,) of them. A step never goes beyond what remains.
"""


class Samples(NamedTuple):
    """The points u = shift ± factor e, and the network's outputs at them: all + first, then all −."""

    shift: Tensor  # (M, k, 1)
    factor: Tensor  # (M, k, k)
    outputs: Tensor  # (M, N, K)


class Progress(NamedTuple):
    """What one member's progression did with one row.

    Attributes:
        step_sizes: The power of the likelihood that each step applied.
        effective_share: The lowest effective sample size of any step, over N.
        capped: Whether it ran out of steps, so that only a part of the likelihood was applied.
    """

    step_sizes: tuple[float, ...]
    effective_share: float
    capped: bool


def progress(
    samples: Samples,
    draw: Callable[[Tensor, Tensor], Samples],
    log_likelihood: Callable[[Tensor], Tensor],
    points: SampleSet,
    rule: StepRule,
    max_steps: int,
    powers: Sequence[float],
) -> tuple[Tensor, Tensor, tuple[Progress, ...]]:
    """Apply likelihood ** power step by step, fitting a Gaussian to the weighted samples after each.

    Starts from `samples`, and `draw(shift, factor)` gives the next ones. A member that is done takes steps of
    size 0, which change nothing. Returns the posterior of u as N(shift, I + change), and the diagnostics.
    """
    remaining, history, concentrations = powers, [], []
    while True:
        values = log_likelihood(samples.outputs)
        step_sizes = _step_sizes(rule, values, remaining)
        weights = (values.new_tensor(step_sizes)[:, None] * values).nan_to_num_(0.0).softmax(1)
        mean, covariance = points.moments(weights)
        shift = samples.shift.baddbmm(samples.factor, mean)

        # Where few samples carry weight, shrink no further than an adaptive step can.
        concentrations.append(weights.square().sum(1, keepdim=True))
        diagonal(covariance).add_(concentrations[-1] > 1 / (mean.shape[1] + 1), alpha=1 / points.size)

        history.append(step_sizes)
        remaining = [left - size for left, size in zip(remaining, step_sizes, strict=True)]
        if not any(remaining) or len(history) == max_steps:
            break
        root, failed = torch.linalg.cholesky_ex(covariance)
        samples = draw(shift, samples.factor.bmm(root).where(failed[:, None, None] == 0, samples.factor))

    change = samples.factor.bmm(covariance).bmm(samples.factor.mT)
    diagonal(change).sub_(1)
    members = zip(zip(*history, strict=True), torch.cat(concentrations, 1).tolist(), remaining, strict=True)
    steps = (Progress(tuple(filter(None, sizes)), 1 / (points.size * max(c)), left > 0) for sizes, c, left in members)
    return shift.mT, change, tuple(steps)


def adaptive_step(log_likelihood: Tensor, remaining: Sequence[float]) -> Tensor:
    """The paper's `StepRule`: the largest step (M,) that keeps the ratio of any two samples' weights within N."""
    lowest_possible = log_likelihood.nan_to_num(neginf=math.inf).amin(1)
    return torch.div(math.log(log_likelihood.shape[1]), log_likelihood.amax(1) - lowest_possible)


def fixed_step(size: float) -> StepRule:
    """Returns a `StepRule` that always applies the power `size` of the likelihood."""
    return lambda log_likelihood, remaining: size


def _step_sizes(rule: StepRule, log_likelihood: Tensor, remaining: Sequence[float]) -> list[float]:
    bounds = torch.stack([log_likelihood.amax(1)] * 2)
    bounds[1] = rule(log_likelihood, remaining)
    sizes = []
    for highest, size, left in zip(*bounds.tolist(), remaining, strict=True):  # A step's one wait for a GPU.
        if left and not math.isfinite(highest):
            cause = "zero for every sample" if highest < 0 else "NaN or infinite for some samples"
            raise ValueError(f"the likelihood is {cause}")
        if left and not size > 0:
            raise ValueError(f"the step-size rule must return a positive size, not {size}")
        sizes.append(size if left and left >= size * (1 + 1e-9) else left)  # Rounding must not leave a last, tiny step.
    return sizes
