"""Rows under one linearisation point: project, condition, lift, and let time pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.closed_form import in_closed_form
from pgf_lightning.filter.conditioning import Terms
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift import SHIFT_RUN, Drift, after_shift
from pgf_lightning.filter.gate import PREDICTIVE_SDS, Innovation
from pgf_lightning.filter.projection import Projection
from pgf_lightning.filter.row_by_row import by_progression, first_forecast
from pgf_lightning.filter.state import FilterState, StepInfo
from pgf_lightning.likelihoods import LocationLikelihood, Units


class Replay(NamedTuple):
    """How to absorb rows that the belief has seen before."""

    rows: int  # In one pass.
    power: float  # Of the likelihood.
    gate: bool = False  # Whether they may be gated.


class Setup(NamedTuple):
    """What a block holds fixed."""

    config: Filter
    units: Units
    point: Tensor  # Of the linearisation, (M, D).
    drift: Drift | None
    replay: Replay | None
    tunes: bool  # Only a complete block tunes the process noise.


def update(setup: Setup, state: FilterState, x: Tensor, y: Tensor) -> tuple[FilterState, list[StepInfo]]:
    """Absorb checked rows: the network's inputs x (n, ...), and targets y (n, T) in the data's units."""
    config, replay = setup.config, setup.replay
    powers = [replay.power if replay else 1.0] * state.prior.mean.shape[0]
    terms, infos = Terms(powers, config.gates and (replay is None or replay.gate), setup.tunes), []
    while True:
        if result := _absorb(setup, state, _project(setup, state, x), x, y, terms):
            state, info = result
            infos.append(info)
            if info.size == y.shape[0]:
                return state, infos
            x, y = x[info.size :], y[info.size :]
        state, info = _absorb_surprise(setup, state, x[:1], y[:1], terms)
        infos.append(info)
        x, y = x[1:], y[1:]
        if not len(y):
            return state, infos


def _project(setup: Setup, state: FilterState, x: Tensor) -> Projection:
    return setup.config.subspace.project(state.belief, x, setup.point, setup.drift)


def _absorb(
    setup: Setup, state: FilterState, projection: Projection, x: Tensor, y: Tensor, terms: Terms
) -> tuple[FilterState, StepInfo] | None:
    """As many rows as are calm, if any."""
    config, units, drift, tuning = setup.config, setup.units, setup.drift, state.tuning
    condition = in_closed_form if config.has_closed_form else by_progression
    result = condition(config, state, projection, x, y, units, terms)
    if result is None:
        return None
    gain, shift, change, size, forecast, steps, sensitivity = result
    belief = state.belief.lift(gain, shift, change)
    belief = drift.predict(belief, size) if drift else belief
    runs = (state.surprise_runs - size).clamp_(min=0) if config.gates else state.surprise_runs
    tuning = tuning.observe(gain, shift, change, sensitivity, size) if tuning and sensitivity else tuning
    after = FilterState(belief, state.prior, state.noise, runs, state.updates + size, state.replayed, tuning)
    return after, StepInfo(forecast, y if size == y.shape[0] else y[:size], units, state.noise, steps)


def _absorb_surprise(
    setup: Setup, state: FilterState, x: Tensor, y: Tensor, terms: Terms
) -> tuple[FilterState, StepInfo]:
    """One row that needs a closer look. An outlier is gated, and a run of surprises is a shift."""
    config, units, replay = setup.config, setup.units, setup.replay
    projection, terms = _project(setup, state, x), terms._replace(checked=True)
    if not (projection.center.sum() + projection.covariance.sum()).isfinite():
        raise ValueError("the network's output is NaN or infinite")
    if not (terms.watches and isinstance(config.likelihood, LocationLikelihood)):
        result = _absorb(setup, state, projection, x, y, terms)
        assert result is not None
        return result

    noise, median = state.noise, state.noise.median[:, None]
    innovation = Innovation.of(first_forecast(config, state, projection, x), y, units)
    residuals, outlier = innovation.residuals[:, 0], innovation.is_outlier(median)
    surprising = (innovation.surprise(median, config.learns_noise)[:, 0] > PREDICTIVE_SDS) & (replay is None)
    surprised, gated = surprising.any(1), outlier[:, 0].any(1)
    runs = (state.surprise_runs + 2 * surprised - 1).clamp_(min=0)
    shifted = runs >= SHIFT_RUN
    if config.learns_noise:
        shifted |= surprised & ~gated & noise.collapsed.any(1)  # "No noise at all" is refuted by a single row.
        noise = noise.revive(residuals, surprising & ~outlier[:, 0])
    powers = innovation.power(median, outlier)[:, 0] * terms.powers[0]
    if config.learns_noise:  # The noise is held for the block, but this row can't wait to be weighed by what it says.
        raised = noise.update(*innovation, config.likelihood.log_evidence).median
        powers *= (noise.median / raised).where(surprising & ~outlier[:, 0], 1).amin(1).clamp(max=1)
    powers, any_gated, any_shifted = torch.stack([powers, gated, shifted]).tolist()

    result = _absorb(setup, state._replace(noise=noise), projection, x, y, terms._replace(powers=powers))
    assert result is not None
    after, info = result[0]._replace(surprise_runs=runs * ~shifted), result[1]
    if any(any_shifted):
        jumps, biases = residuals * units.target_std * shifted[:, None], list(config.subspace.network.output_biases)
        noise = noise.restart(residuals, shifted[:, None].expand_as(residuals)) if config.learns_noise else noise
        after = after._replace(belief=after_shift(after.belief, after.prior, jumps, biases), noise=noise)
    return after, info._replace(noise=state.noise, gated=any(any_gated))
