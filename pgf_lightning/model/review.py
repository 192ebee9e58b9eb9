"""What happens every so many rows: the model looks at its memory, and revises what that shows to be wrong."""

import numpy as np

from pgf_lightning.model import revision, shift
from pgf_lightning.model.adaptation import adapted
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.errors import measured
from pgf_lightning.model.memory import LATEST_ROWS, NEVER, capacity
from pgf_lightning.model.relearning import can_revise
from pgf_lightning.model.state import ModelState

_LONGEST_INTERVAL = 128  # Two blocks.
_TROUBLED = 32
_SCALE_ROWS = 128  # Even a model without a memory holds its first rows, for their scales.
_LONGEST_RESCALE = 2048


def review(assembly: Assembly, state: ModelState) -> ModelState:
    state = assembly.with_closed_block(state).gathered()
    seen, size = state.counters.rows, capacity(assembly.settings.memory, state.memory.rows)
    interval = min(max(min((seen - state.memory.first) // 8, size // 4), 1), _LONGEST_INTERVAL)
    if seen >= state.memory.schedule.rescale_at:
        state = adapted(assembly, state)
        state = state.with_schedule(rescale_at=seen + _rows_until_rescale(state))
    if assembly.finds_stuck_targets:
        state = state._replace(encoding=state.encoding.with_stuck_targets(state.memory.rows, LATEST_ROWS))
    if size and state.memory.rows.size >= shift.LEAST_ROWS:
        state = revision.by_routine(assembly, state, is_last=state.memory.rows.size > size - interval)
        state, probe, errors = measured(assembly, state)
        if can_revise(assembly, state) and revision.is_needed(state, probe, errors):
            state, probe, errors = measured(
                assembly, revision.on_need(assembly, state, seen - state.memory.schedule.reviewed_at)
            )
            if not state.filter.anchor:  # Look again sooner.
                interval = min(interval, max((seen - state.memory.first) // _TROUBLED, 1))
        state = shift.followed(assembly, revision.with_true_noise(assembly, state, probe, errors), probe, errors)

    if seen < _SCALE_ROWS and state.memory.base is None:
        return state.with_schedule(reviewed_at=seen, review_at=seen + interval)
    state = state._replace(memory=state.memory.trimmed(max(size - interval, 0), _lots(assembly, state)))
    return state.with_schedule(reviewed_at=seen, review_at=seen + interval if size else NEVER)


def _rows_until_rescale(state: ModelState) -> int:
    """Half as many as the column with the fewest values has."""
    counts = (~state.memory.rows.x.isnan()).sum(0).flatten()
    return min(max(int(counts.masked_fill(counts == 0, counts.max()).min()) // 2, 1), _LONGEST_RESCALE)


def _lots(assembly: Assembly, state: ModelState) -> np.ndarray:
    """Under drift the oldest rows leave first, and otherwise a stuck source's."""
    memory, units = state.memory, assembly.units(state)
    if assembly.drifts:
        return -memory.numbers
    lots = memory.lots(assembly.settings.seed)
    return lots if units.stuck is None else lots + ~units.is_fresh(memory.rows.y).flatten().cpu().numpy()
