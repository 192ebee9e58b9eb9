"""Algorithm 1 of Winheim & Hanebeck (2025) for one row, in whitened coordinates u ~ N(0, I)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.sampling.sample_set import SampleSet, reorient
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


class Draws:
    """One row's samples of z = center + root u.

    Their orientations depend on the seed and the count of updates alone, so a resumed run is identical.
    """

    def __init__(
        self,
        points: SampleSet,
        evaluate: Callable[[Tensor], Tensor],
        center: Tensor,
        root: Tensor,
        seed: int,
        updates: int,
    ) -> None:
        self.outputs, self.center, self.root = partial(points.outputs, evaluate), center, root
        self.points = points
        self.turn = seed * 211 + updates  # Primes here and below keep seeds, rows and steps apart.

    def first(self) -> Samples:
        shift, identity = self.points.origin(self.center.shape[0])
        return Samples(shift, reorient(identity, self.turn), self.outputs(self.center, reorient(self.root, self.turn)))

    def __call__(self, shift: Tensor, factor: Tensor) -> Samples:
        self.turn += 389
        factor = reorient(factor, self.turn)
        return Samples(shift, factor, self.outputs(self.center.baddbmm(self.root, shift), self.root.bmm(factor)))


def progress(
    samples: Samples,
    draw: Callable[[Tensor, Tensor], Samples],
    log_likelihood: Callable[[Tensor], Tensor],
    points: SampleSet,
    rule: StepRule,
    max_steps: int,
    powers: Sequence[float],
    alarm: Tensor | None = None,
) -> tuple[Tensor, Tensor, tuple[Progress, ...]] | None:
    """Apply likelihood ** power step by step, fitting a Gaussian to the weighted samples after each.

    Starts from `samples`, and `draw(shift, factor)` gives the next ones. A member that is done takes steps of
    size 0, which change nothing. Returns the posterior of u as N(shift, I + change), and the diagnostics.

    Each step waits for a GPU once. The first also reads `alarm` (M, 1, 1), and gives None unless that is at most 1.
    """
    remaining, history, few = powers, [], (samples.shift.shape[1] + 1) ** -0.5
    flags = [] if alarm is None else [alarm.squeeze(2)]  # Later steps read whether the last Cholesky factor failed.
    while True:
        values = log_likelihood(samples.outputs)
        step_sizes = _step_sizes(rule, values, remaining)
        weights = (step_sizes * values).nan_to_num_(0.0).softmax(1)
        norm = torch.linalg.vector_norm(weights, 2, 1, keepdim=True)
        numbers = [step_sizes, norm, values.amax(1, keepdim=True), *flags]
        history.append(torch.cat(numbers, 1).tolist())
        if alarm is not None and not all(member[3] <= 1 for member in history[0]):
            return None
        remaining, alarm = [_left(left, *member) for left, member in zip(remaining, history[-1], strict=True)], None

        mean, covariance = points.moments(weights)
        shift = samples.shift.baddbmm(samples.factor, mean)
        if any(member[1] > few for member in history[-1]):
            # Where few samples carry weight, shrink no further than an adaptive step can.
            diagonal(covariance).add_(norm > few, alpha=1 / points.size)
        if not any(remaining) or len(history) == max_steps:
            break
        root, failed = torch.linalg.cholesky_ex(covariance)
        flags = [failed[:, None]]
        samples = draw(shift, samples.factor.bmm(root).where(failed.view(-1, 1, 1) == 0, samples.factor))

    change = samples.factor.bmm(covariance).bmm(samples.factor.mT)
    diagonal(change).sub_(1)
    steps = (
        Progress(
            tuple(step[0] for step in own if step[0]),
            1 / (points.size * max(step[1] for step in own) ** 2),
            left > 0 or any(step[3] for step in own[1:]),
        )
        for own, left in zip(zip(*history, strict=True), remaining, strict=True)
    )
    return shift, change, tuple(steps)


def adaptive_step(log_likelihood: Tensor, remaining: Sequence[float]) -> Tensor:
    """The paper's `StepRule`: the largest step (M,) that keeps the ratio of any two samples' weights within N."""
    lowest_possible = log_likelihood.nan_to_num(neginf=math.inf).amin(1)
    return torch.div(math.log(log_likelihood.shape[1]), log_likelihood.amax(1) - lowest_possible)


def fixed_step(size: float) -> StepRule:
    """Returns a `StepRule` that always applies the power `size` of the likelihood."""
    return lambda log_likelihood, remaining: size


def _step_sizes(rule: StepRule, log_likelihood: Tensor, remaining: Sequence[float]) -> Tensor:
    """(M, 1)"""
    sizes = rule(log_likelihood, remaining)
    if not isinstance(sizes, Tensor) or sizes.shape != log_likelihood.shape[:1]:
        sizes = torch.zeros_like(log_likelihood[:, 0]).add_(sizes)
    if min(remaining) == max(remaining):
        return sizes.double().clamp(max=remaining[0]).unsqueeze(1)
    left = log_likelihood.new_tensor(remaining)
    return left.minimum(sizes).where(left > 0, 0).unsqueeze(1)


def _left(left: float, size: float, norm: float, highest: float, alarm: float = 0.0) -> float:
    """The power that remains after a step."""
    if left and not math.isfinite(highest):
        cause = "zero for every sample" if highest < 0 else "NaN or infinite for some samples"
        raise ValueError(f"the likelihood is {cause}")
    if left and not size > 0:
        raise ValueError(f"the step-size rule must return a positive size, not {size}")
    return left - size if left > size * (1 + 1e-9) else 0.0  # Rounding must not leave a last, tiny step.
