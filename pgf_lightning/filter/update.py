"""Rows under one linearisation point: project, condition, lift, and let time pass."""

from typing import NamedTuple

from torch import Tensor

from pgf_lightning.filter.closed_form import in_closed_form
from pgf_lightning.filter.conditioning import Terms
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift import Drift
from pgf_lightning.filter.innovation import SURPRISING_SDS, Innovation
from pgf_lightning.filter.projection import Projection
from pgf_lightning.filter.row_by_row import by_progression, first_forecast
from pgf_lightning.filter.state import FilterState, StepInfo
from pgf_lightning.likelihoods import LocationLikelihood, Units


class Replay(NamedTuple):
    """How to absorb rows that the belief has seen before."""

    rows: int  # In one pass.
    power: float  # Of the likelihood.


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
    terms, infos = Terms(powers, follows_noise(config, state) and not replay, setup.tunes), []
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


def follows_noise(config: Filter, state: FilterState) -> bool:
    """A noise that followed sorted rows would weigh them unequally. So an anchor holds it, where it can be revised."""
    return config.learns_noise and not (config.has_closed_form and state.anchor and state.anchor.precision is not None)


def _project(setup: Setup, state: FilterState, x: Tensor) -> Projection:
    return setup.config.subspace.project(state.belief, x, setup.point, setup.drift)


def _absorb(
    setup: Setup, state: FilterState, projection: Projection, x: Tensor, y: Tensor, terms: Terms
) -> tuple[FilterState, StepInfo] | None:
    """As many rows as are calm, if any."""
    config, units, drift, tuning = setup.config, setup.units.at(x), setup.drift, state.tuning
    condition = in_closed_form if config.has_closed_form else by_progression
    result = condition(config, state, projection, x, y, units, terms)
    if result is None:
        return None
    gain, shift, change, size, forecast, steps, sensitivity = result
    belief = state.belief.lift(gain, shift, change)
    belief = drift.predict(belief, size) if drift else belief
    tuning = tuning.observe(gain, shift, change, sensitivity, size) if tuning and sensitivity else tuning
    after = FilterState(belief, state.prior, state.noise, state.updates + size, state.replayed, tuning, state.anchor)
    return after, StepInfo(forecast, y if size == y.shape[0] else y[:size], units.part(0, size), state.noise, steps)


def _absorb_surprise(
    setup: Setup, state: FilterState, x: Tensor, y: Tensor, terms: Terms
) -> tuple[FilterState, StepInfo]:
    """One row that needs a closer look. The noise is held for a block, but a row that refutes it can't wait."""
    config, noise, projection = setup.config, state.noise, _project(setup, state, x)
    if not (projection.center.sum() + projection.covariance.sum()).isfinite():
        raise ValueError("the network's output is NaN or infinite")
    if terms.watches and isinstance(config.likelihood, LocationLikelihood):
        innovation = Innovation.of(first_forecast(config, state, projection, x), y, setup.units.at(x))
        surprising = innovation.surprise(noise.median[:, None])[:, 0] > SURPRISING_SDS
        noise = noise.revive(innovation.residuals[:, 0], surprising)
        raised = noise.update(*innovation, config.likelihood.log_evidence).median
        terms = terms._replace(powers=(noise.median / raised).where(surprising, 1).amin(1).clamp(max=1).tolist())
    result = _absorb(setup, state._replace(noise=noise), projection, x, y, terms._replace(checked=True))
    assert result is not None
    return result[0], result[1]._replace(noise=state.noise)
