"""What one member does with a row's innovation before its weights move: the outlier test, and the noise update.

One gross outlier would ruin a Gaussian belief, so it is gated: absorbed with almost no weight.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.noise import Noise
from pgf_lightning.likelihoods import LocationLikelihood

# An outlier lies beyond both. With the first test alone, fits to noise-free data are twelve times worse.
_PREDICTIVE_SDS, _TARGET_SDS = 5.0, 6.0
_REPLAY_PROCESS_NOISE = 0.15  # Of the usual amount. The noise then remembers about a quarter of a pass.


class Replay(NamedTuple):
    """How to absorb a row that the belief has seen before."""

    rows: int  # In one pass.
    power: float  # Of the likelihood.
    gate: bool  # Whether the row may be gated.


class Innovation(NamedTuple):
    residuals: Sequence[float]  # Targets minus forecasts, in the network's units.
    variances: Sequence[float]  # Of the forecasts, without noise.
    noise: Noise  # After this row.
    power: float  # Of the likelihood: below 1 for an outlier, and in damped replay.
    gated: bool = False
    surprising: bool = False  # Whether it counts towards a shift.


def assess(
    config: Filter,
    before: Noise,
    residuals: Sequence[float],
    variances: Sequence[float],
    target_std: Sequence[float],
    rows: int,
    replay: Replay | None,
) -> Innovation:
    """A learnt noise remembers a fixed share of `rows` rows."""
    assert isinstance(config.likelihood, LocationLikelihood)
    learns, log_evidence = config.learns_noise, config.likelihood.log_evidence
    levels, power, gated, surprising = [], 1.0, False, False
    for noise, residual, variance, std in zip(before, residuals, variances, target_std, strict=True):
        if not math.isfinite(residual + variance):
            raise ValueError("the network's output is NaN or infinite")
        residual, variance = abs(residual) / std, max(variance, 0.0) / std**2
        limit = _PREDICTIVE_SDS * math.sqrt(variance + noise.median) if config.gate else math.inf
        outlier = residual > max(limit, _TARGET_SDS)
        surprising |= outlier or (learns and residual > limit)
        if outlier and (replay is None or replay.gate):
            inflated = (residual / _PREDICTIVE_SDS) ** 2 - variance  # The noise under which it is just believable.
            gated, power, residual = True, min(power, noise.median / inflated), limit
        elif learns and not replay and residual > limit:
            noise = noise.revive(residual)
        if learns and replay:
            # The belief has seen this row before. Undo that, or the noise collapses.
            leverage = 1 + variance / noise.median
            noise = noise.predict(replay.rows, _REPLAY_PROCESS_NOISE * replay.power**2)
            noise = noise.update(residual * leverage, variance * leverage, log_evidence)
        elif learns:
            noise = noise.predict(rows).update(residual, variance, log_evidence)
        levels.append(noise)
    power *= replay.power if replay else 1.0
    return Innovation(residuals, variances, tuple(levels), power, gated, surprising and not replay)
