"""What one member makes of a row's residuals, before its weights move: the noise, and whether to gate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pgf_lightning.filter import guards
from pgf_lightning.filter.noise import LogEvidence, NoiseBelief

_REPLAY_WANDER = 0.15  # The noise then remembers about a quarter of a pass.

Noise = tuple[NoiseBelief, ...]
"""One for each target, where the likelihood has a noise level."""


class Replay(NamedTuple):
    """How to absorb a row that the belief has seen before."""

    rows: int  # In one pass.
    power: float  # Of the likelihood.
    gate: bool  # Whether the row may be gated.


class Verdict(NamedTuple):
    noise: Noise
    residuals: Sequence[float]  # In the network's units.
    power: float = 1.0  # Of the likelihood.
    gated: bool = False
    surprising: bool = False


def judge(
    before: Noise,
    residuals: Sequence[float],
    variances: Sequence[float],
    spread: Sequence[float],
    log_evidence: LogEvidence | None,
    rows: int,
    replay: Replay | None,
) -> Verdict:
    """Without `log_evidence` the noise is known. A learnt one remembers a fixed share of `rows` rows."""
    levels, power, gated, surprising = [], 1.0, False, False
    for noise, residual, variance, unit in zip(before, residuals, variances, spread, strict=True):
        if not math.isfinite(residual + variance):
            raise ValueError("the network's output is NaN or infinite")
        residual, variance = abs(residual) / unit, max(variance, 0.0) / unit**2
        limit = guards.SURPRISING * math.sqrt(variance + noise.typical)
        gross = residual > max(limit, guards.GROSS)
        surprising |= gross or (log_evidence is not None and residual > limit)
        if gross and (replay is None or replay.gate):
            inflated = (residual / guards.SURPRISING) ** 2 - variance  # The noise under which it is just believable.
            gated, power, residual = True, min(power, noise.typical / inflated), limit
        elif log_evidence and not replay and residual > limit:
            noise = guards.revive_noise(noise, residual)
        if log_evidence and replay:
            # The belief has seen this row before. Undo that, or the noise collapses.
            leverage = 1 + variance / noise.typical
            noise = noise.wander(replay.rows, _REPLAY_WANDER * replay.power**2)
            noise = noise.observe(residual * leverage, variance * leverage, log_evidence)
        elif log_evidence:
            noise = noise.wander(rows).observe(residual, variance, log_evidence)
        levels.append(noise)
    return Verdict(
        tuple(levels), residuals, power * replay.power if replay else power, gated, surprising and not replay
    )
