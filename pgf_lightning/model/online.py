"""Rows that the model has not seen before: the gate, the filter, the memory and the counters."""

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter.blocks import absorb
from pgf_lightning.model.adaptation import adapted, begun
from pgf_lightning.model.ard import regrown_belief, regrown_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.memory import NEVER
from pgf_lightning.model.replay import Step
from pgf_lightning.model.review import review
from pgf_lightning.model.state import ModelState

_WINDOW = 4096  # Rows that are scaled and tested at once.


def learn(assembly: Assembly, before: ModelState | None, rows: Rows) -> Step:
    """Up to the next row at which anything but the filter changes. That depends on the rows alone, not on batches."""
    state = before or begun(assembly, rows.part(0, 1))
    if not assembly.revises and state.filter.anchor and state.filter.anchor.precision is not None:
        state = assembly.with_closed_block(state)
        state = state._replace(filter=state.filter.without_replay())
    seen = state.counters.rows
    review_at = _next_review(state)
    regrows = state.filter.replayed > 0 and assembly.learns_prior(assembly.filter(state))
    rows = rows.part(0, min(review_at - seen, 2 ** seen.bit_length() - seen if regrows else _WINDOW, _WINDOW))
    ordinary = [*assembly.is_unusual(state, rows).tolist(), True].index(True)
    closes = 0 < ordinary < rows.size or seen + max(ordinary, 1) == review_at  # What follows would end the block.
    if ordinary:
        rows = rows.part(0, ordinary)
        admitted = Rows(state.network_inputs(rows.x), rows.y)
    else:  # An unusual row goes alone, since it may change the encoding.
        rows = rows.part(0, 1)
        state = adapted(assembly, state, rows)
        admitted = state.admitted(rows)

    after, infos = absorb(assembly.filter(state), state.filter, *admitted, assembly.units(state), closes=closes)
    members, counters = len(assembly.members), state.counters if admitted.size else state.counters.judged([seen], [])
    capped = sum(len({at // members for at, each in enumerate(info.progress) if each.capped}) for info in infos)
    counters = counters._replace(rows=seen + rows.size, capped=counters.capped + capped)
    if not before or state.encoding.targets is not before.encoding.targets:
        infos = []  # The forecast came from a scale that had seen the target.
    elif state.encoding.layout and state.end_of_known_rows:  # A layout has seen all of a fit's targets.
        infos = [info._replace(forecast=()) for info in infos]
    state = state._replace(filter=after, counters=counters, memory=state.memory.offered(rows))
    if counters.rows == review_at:
        state = review(assembly, state)
    if regrows and counters.rows.bit_count() == 1:
        state = _with_regrown_prior(assembly, state)
    return state, infos, rows.size


def _next_review(state: ModelState) -> int:
    review_at = state.memory.schedule.review_at
    return min(review_at, state.end_of_known_rows) if review_at < NEVER and state.end_of_known_rows else review_at


def _with_regrown_prior(assembly: Assembly, state: ModelState) -> ModelState:
    old, base = state.filter.prior, state.fit and state.fit.base
    new, after = regrown_prior(assembly.initial_prior(state), old), assembly.with_closed_block(state).filter
    after = after._replace(belief=regrown_belief(after.belief, old, new), prior=new)
    memory = state.memory._replace(base=state.memory.base and regrown_belief(state.memory.base, old, new))
    return state._replace(filter=after, memory=memory).with_fit(base=base and regrown_belief(base, old, new))
