"""When remembered rows are learnt again: each time that they have grown by much, and when they are fitted worse."""

import math

import numpy as np
import torch

from pgf_lightning.filter.update import follows_noise
from pgf_lightning.model.adaptation import encoding_of, has_outgrown
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.errors import from_stuck_source, squared_errors
from pgf_lightning.model.information_replay import fitted_share, reweighted
from pgf_lightning.model.relearning import (
    can_revise,
    completed,
    has_scarce_rows,
    lacks_layout,
    partly_replayed,
    revised,
    started_over,
)
from pgf_lightning.model.replay import uses_information_form
from pgf_lightning.model.state import ModelState

_GROWTH = 1.5  # Of the rows between routine revisions.
_LAYOUT_GROWTH = 2  # Of the rows, after which a layout is made anew.
_PAUSE = 1 / 8  # Of the memory's rows, between any two.
_WORSE, _STANDARD_ERRORS, _NEGLIGIBLE = 0.2, 2.0, 1e-6  # When remembered rows count as fitted worse than they were.
_HELD_OUT, _LEAD = 8, 1.1  # One row in so many is held out, and on those a revision must win by this factor.
_NOISE_TOLERANCE = 0.15  # In its log.
_MOST_LEVERAGE = 0.5  # Beyond it, the residuals say too little.
_MOST_NOISE_FALL = 0.25  # At one review, so that the residuals can follow.
_LEAST_NOISE = 2e-8  # Below it, a repeated row makes the belief singular.
_OUTNUMBERED = 8  # A base from so many times fewer rows is not worth its old linearisation.


def by_routine(assembly: Assembly, state: ModelState, is_last: bool) -> ModelState:
    """In information form that is cheap, and worth several passes. `is_last` before rows begin to leave."""
    memory, seen, config = state.memory, state.counters.rows, assembly.filter(state)
    if not (assembly.revises and memory.is_whole(seen) and uses_information_form(config)):
        return state
    is_stale = state.filter.anchor is not None and state.filter.anchor.precision is None
    if is_stale and memory.rows.size >= _OUTNUMBERED * memory.first > 0:
        return started_over(assembly, state, encoding_of(assembly, state, memory.rows), state.num_outputs)
    if known_end := state.end_of_known_rows:  # Nobody waits for the rows before it.
        is_due = seen == known_end
    else:
        is_due = seen >= memory.schedule.routine_at and seen - memory.schedule.revised_at >= _PAUSE * memory.rows.size
    if not ((is_due or is_last) and can_revise(assembly, state)):
        return state
    state = state.with_schedule(routine_at=memory.first + math.ceil(_GROWTH * memory.rows.size))
    if _has_outgrown_layout(assembly, state):
        return started_over(assembly, state, encoding_of(assembly, state, memory.rows), state.num_outputs)
    if state.encoding.layout:
        return revised(assembly, state)
    # Pruned units hardly come back, so a prior is always learnt afresh, and never outlasts its rows.
    is_pruned = (state.filter.prior.mean != assembly.initial_prior(state).mean).any(1)
    was_pruned = memory.base is None and assembly.of_all_members(is_pruned.cpu()).any()
    if was_pruned or (state.filter.anchor and has_scarce_rows(assembly, state)):
        return started_over(assembly, state, state.encoding, state.num_outputs)
    return revised(assembly, state)


def _has_outgrown_layout(assembly: Assembly, state: ModelState) -> bool:
    encoding, rows = state.encoding, state.memory.rows.size
    is_stale = rows >= _LAYOUT_GROWTH * encoding.rows if encoding.layout else False
    return state.memory.base is None and (is_stale or lacks_layout(assembly, encoding, state.num_outputs, rows))


def is_needed(state: ModelState, probe: np.ndarray, errors: np.ndarray, is_troubled: bool) -> bool:
    """The arrays come from `measured`. Where rows have done harm lately, half the evidence will do."""
    memory = state.memory
    if not len(probe):
        return False
    rise, usual = errors[probe] - memory.errors[probe], memory.errors[probe].mean()
    bound = max(_WORSE * usual, _STANDARD_ERRORS * rise.std() / len(probe) ** 0.5, _NEGLIGIBLE)
    return bool(rise.mean() > (bound / 2 if is_troubled else bound))


def on_need(assembly: Assembly, state: ModelState) -> ModelState:
    """For when remembered rows are fitted worse than they were."""
    memory, seen = state.memory, state.counters.rows
    if not uses_information_form(assembly.filter(state)):  # Rows are dear here, and the next ones do harm again.
        if state.fit and state.fit.is_shuffled and state.end_of_known_rows:  # Then the rise is chance.
            return state
        return partly_replayed(assembly, state, seen - memory.schedule.reviewed_at)
    if seen - memory.schedule.revised_at < _PAUSE * memory.rows.size:
        return state
    return revised(assembly, state) if memory.is_whole(seen) else _better_one(assembly, state)


def _better_one(assembly: Assembly, state: ModelState) -> ModelState:
    """Rows that have left the memory are lost in a revision. So it must then prove better, on rows that it lacks."""
    memory, seen = state.memory, state.counters.rows
    is_held_out = np.arange(memory.sampled) % _HELD_OUT == 0
    rival = state._replace(memory=memory.take(np.flatnonzero(~is_held_out)))
    fresh = encoding_of(assembly, state, memory.rows)
    if memory.base is None and has_outgrown(assembly, state.encoding, fresh):
        rival = started_over(assembly, rival, fresh, state.num_outputs)
    else:
        rival = revised(assembly, rival)
    held_out = memory.rows.take(np.flatnonzero(is_held_out))
    rows = held_out.without(state.encoding.gate.excludes(held_out))
    new, old = (squared_errors(assembly, each, rows, state).sum() if rows.size else 0 for each in (rival, state))
    if _LEAD * new < old:
        return completed(assembly, rival, memory)
    return state._replace(memory=memory.revised(seen))


def with_true_noise(assembly: Assembly, state: ModelState, probe: np.ndarray, errors: np.ndarray) -> ModelState:
    """Where an anchor holds the noise, let the remembered rows correct it. The arguments come from `measured`."""
    config, after, memory = assembly.filter(state), state.filter, state.memory
    if not config.learns_noise or follows_noise(config, after):
        return state
    recorded = np.where(from_stuck_source(assembly, state), np.nan, memory.errors)
    if not np.nansum(recorded[probe]) > 0:
        return state
    # All rows give the level, and the probe says how that has moved since they were recorded.
    level = np.nanmean(recorded) * errors[probe][~np.isnan(recorded[probe])].sum() / np.nansum(recorded[probe])
    targets = (state.counters.rows - (0 if memory.base else memory.first)) * after.noise.mean.shape[1]
    own = torch.stack(
        [after.noise.median.sum(1), (1 - after.belief.variance / after.prior.variance).sum(1) / targets], 1
    )
    noise, leverage = assembly.of_all_members(own.cpu()).mean(0)
    if leverage > _MOST_LEVERAGE:
        return state
    factor = max(float(level / fitted_share(leverage) / noise), _MOST_NOISE_FALL, _LEAST_NOISE / float(noise))
    if abs(math.log(factor)) < _NOISE_TOLERANCE:
        return state
    noisier = after.noise._replace(mean=after.noise.mean + math.log(factor))
    after = after._replace(belief=reweighted(after, state.memory.base, 1 / factor), noise=noisier)
    return state._replace(filter=after, memory=state.memory.revised(state.memory.schedule.revised_at))
