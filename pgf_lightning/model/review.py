"""What happens every so many rows: the model looks at its memory, and revises what that shows to be wrong."""

import numpy as np

from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.state import Anchor
from pgf_lightning.model import revision, shift
from pgf_lightning.model.adaptation import adapted
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.calibration import calibrated, with_fitted_noise, with_noise_correlation
from pgf_lightning.model.errors import from_stuck_source, measured
from pgf_lightning.model.memory import LATEST_ROWS, NEVER, capacity
from pgf_lightning.model.relearning import can_revise
from pgf_lightning.model.state import ModelState

_CALM, _TROUBLED = 8, 32  # The rows so far, over those until the next review.
_LATELY = 0.3  # Of the rows so far.
_SCALE_ROWS = 128  # Even a model without a memory holds its first rows, for their scales.
_LONGEST_RESCALE = 2048
_SHORTEST_STRETCH, _LONGEST_STRETCH = 512, 4096


def review(assembly: Assembly, state: ModelState) -> ModelState:
    state = assembly.with_closed_block(state).gathered()
    seen, size = state.counters.rows, capacity(assembly.settings.memory, state.memory.rows)
    room = min(size // 4, LATEST_ROWS)  # For the rows until the next review.
    if room and state.is_in_laid_out_pass:
        return _of_laid_out_pass(assembly, state, size, room)
    if seen >= state.memory.schedule.rescale_at:
        state = adapted(assembly, state)
        state = state.with_schedule(rescale_at=seen + _rows_until_rescale(state))
    if assembly.finds_stuck_targets:
        state = state._replace(encoding=state.encoding.with_stuck_targets(state.memory.rows, LATEST_ROWS))
    is_troubled = False
    if size and state.memory.rows.size >= shift.LEAST_ROWS:
        state = _examined(assembly, revision.by_routine(assembly, state, state.memory.rows.size > size - room))
        is_troubled = _is_troubled(assembly, state)

    is_early = seen < _SCALE_ROWS and state.memory.base is None
    if not is_early:
        state = state._replace(memory=state.memory.trimmed(size - room, _lots(assembly, state)))
    longest = room // 4 if state.memory.schedule.disputes or is_troubled else room
    interval = min((seen - state.memory.first) // (_TROUBLED if is_troubled else _CALM), longest if size else seen)
    return state.with_schedule(reviewed_at=seen, review_at=seen + max(interval, 1) if size or is_early else NEVER)


def _of_laid_out_pass(assembly: Assembly, state: ModelState, size: int, room: int) -> ModelState:
    """Its rows hold no news, so they go in long stretches of whole blocks. The pass ends with an anchor."""
    seen, is_over = state.counters.rows, state.counters.rows == state.end_of_known_rows
    if is_over and state.memory.rows.size <= size:
        state = revision.by_routine(assembly, state, is_last=True)
    state = state._replace(memory=state.memory.trimmed(size - room * is_over, _lots(assembly, state)))
    if is_over and not state.filter.anchor:
        anchor = Anchor(state.filter.belief.mean, Information.of(state.filter.belief.flush().held).precision)
        state = calibrated(
            assembly, with_fitted_noise(assembly, state._replace(filter=state.filter._replace(anchor=anchor)))
        )
    elif not is_over and seen >= _SHORTEST_STRETCH and seen.bit_count() == 1 and state.end_of_known_rows > size:
        state = with_fitted_noise(assembly, state)
    stretch = min(max(1 << seen.bit_length() - 1, _SHORTEST_STRETCH), _LONGEST_STRETCH)
    return state.with_schedule(reviewed_at=seen, review_at=seen + (room if is_over else stretch - seen % stretch))


def _examined(assembly: Assembly, state: ModelState) -> ModelState:
    state, probe, errors = measured(assembly, state)
    if can_revise(assembly, state) and revision.is_needed(state, probe, errors, _is_troubled(assembly, state)):
        state, probe, errors = measured(assembly, revision.on_need(assembly, state))
    state = shift.followed(assembly, revision.with_true_noise(assembly, state, probe, errors), probe, errors)
    return with_noise_correlation(assembly, state)


def _is_troubled(assembly: Assembly, state: ModelState) -> bool:
    """Whether the next rows are likely to do harm, as sorted ones do without an anchor."""
    seen, memory = state.counters.rows, state.memory
    was_revised = seen - memory.schedule.revised_at < _LATELY * (seen - memory.first)
    return was_revised and not state.filter.anchor and can_revise(assembly, state)


def _rows_until_rescale(state: ModelState) -> int:
    """Half as many as the column with the fewest values has."""
    counts = (~state.memory.rows.x.isnan()).sum(0).flatten()
    return min(max(int(counts.masked_fill(counts == 0, counts.max()).min()) // 2, 1), _LONGEST_RESCALE)


def _lots(assembly: Assembly, state: ModelState) -> np.ndarray:
    """Under drift the oldest rows leave first, and otherwise a stuck source's."""
    if assembly.drifts:
        return -state.memory.numbers
    return state.memory.lots(assembly.settings.seed) + from_stuck_source(assembly, state)
