"""Telling a mistyped target from a real change. Units are the target's spread.

One gross outlier would ruin a Gaussian belief, so it is gated: absorbed with almost no weight.
A run of surprising rows is a real shift, so the belief is loosened until it can follow.
"""

import math
from collections.abc import Sequence
from operator import truediv
from typing import TYPE_CHECKING

from pgf_lightning.filter.noise import NoiseBelief

if TYPE_CHECKING:
    from pgf_lightning.filter.judging import Verdict
    from pgf_lightning.filter.records import FilterState
    from pgf_lightning.networks import Network

SURPRISING = 5.0  # Predictive standard deviations.
GROSS = 6.0  # Gating on surprise alone makes fits to noise-free data twelve times worse.
_ABSURD = 20.0  # Standard deviations of the noise.
SHIFT_RUN = 8  # This many suspect rows in a row are no accident.


def follow_shifts(
    before: "FilterState",
    after: "FilterState",
    verdicts: Sequence["Verdict"],
    network: "Network",
    spread: Sequence[float],
    learns_noise: bool,
) -> "FilterState":
    """Count each member's run of surprises. Where it is a shift, free the output biases, and the rest in proportion."""
    noise, runs, added = list(after.noise), [], after.prior.variance * 0
    for member, (levels, jumps, _, gated, surprising) in enumerate(verdicts):
        runs.append(before.surprises[member] + 1 if surprising else 0)
        # A belief that has learnt "no noise at all" is refuted by a single row.
        refuted = surprising and not gated and learns_noise and any(level.collapsed for level in before.noise[member])
        if refuted or runs[member] >= SHIFT_RUN:
            runs[member] = 0
            added[member] = after.prior.variance[member] * 0.25 * min(1.0, max(jump**2 for jump in jumps))
            for index, jump in zip(network.output_biases, jumps, strict=False):
                added[member, index] += jump**2
            if learns_noise:
                noise[member] = tuple(map(_loosen_noise, levels, map(truediv, jumps, spread)))
    belief = after.belief.widen(added) if added.any() else after.belief
    return after._replace(belief=belief, noise=tuple(noise), surprises=tuple(runs))


def _loosen_noise(noise: NoiseBelief, residual: float) -> NoiseBelief:
    """Start again, from a level at which `residual` is believable."""
    fresh = NoiseBelief()
    level = fresh.mean + 2 * math.log(min(1.0, abs(residual))) if residual else noise.mean
    return fresh._replace(mean=max(noise.mean, level))


def revive_noise(noise: NoiseBelief, residual: float) -> NoiseBelief:
    """Repeated or noise-free rows drive the noise so low that the next real one would tear the belief apart."""
    level = 2 * math.log(residual / _ABSURD)
    return NoiseBelief(mean=level) if level > noise.mean else noise
