"""Rows that the model has not seen before: the outlier test on their inputs, the filter, and the counters."""

from itertools import compress

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows, is_within
from pgf_lightning.filter import StepInfo
from pgf_lightning.filter.blocks import absorb, close_block
from pgf_lightning.filter.drift import SHIFT_RUN
from pgf_lightning.model.ard import regrown_belief, regrown_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.state import KEPT_OUTLIERS, Counters, ModelState

_OUTLYING_SDS = 50.0  # An input this far out is taken for a mistake, unless its neighbours agree.
_WINDOW = 4096  # Rows that are scaled and tested at once.

Step = tuple[ModelState, list[StepInfo], int]
"""The next state, what the filter did, and how many of the rows were taken."""


def learn(assembly: Assembly, state: ModelState, rows: Rows) -> Step:
    """New rows after the warm-up, up to the next at which anything but the filter changes."""
    count, seen = _WINDOW, state.counters.rows
    if state.filter.replayed and assembly.learns_prior(assembly.filter(state)):
        state = _with_regrown_prior(assembly, state) if seen.bit_count() == 1 else state
        count = min(count, 2 ** seen.bit_length() - seen)
    if not state.targets.final:
        moving = state.targets.moving(rows.y[:count]).any(1).tolist()
        state = _with_wider_targets(assembly, state, rows.y[:1]) if moving[0] else state
        count = [*moving, True].index(True, 1)
    rows = rows.part(0, count)
    if state.inputs.final:
        return *filter_rows(assembly, state, rows, state.network_inputs(rows.x)), rows.size
    scale, as_of_each_row = state.inputs.widened(rows.x)
    inputs = state._replace(inputs=as_of_each_row).network_inputs(rows.x)
    return *filter_rows(assembly, state._replace(inputs=scale), rows, inputs), rows.size


def filter_rows(assembly: Assembly, state: ModelState, rows: Rows, inputs: Tensor) -> tuple[ModelState, list[StepInfo]]:
    """`inputs` are the rows' x, as the network takes them."""
    (seen, capped, gated, outliers, run), y, size = state.counters, rows.y, rows.size
    positions, flagged = list(range(size)), []
    if outlying := _outlying(state, inputs):
        for position, is_outlying in enumerate(outlying):
            run = run + 1 if is_outlying else 0
            flagged += [position] * (0 < run <= SHIFT_RUN)
        positions = sorted(set(positions) - set(flagged))
        inputs, y = inputs[positions], y[positions]
    after, infos = absorb(assembly.filter(state), state.filter, inputs, y, assembly.units(state))
    done, members = 0, len(assembly.members)
    for info in infos:
        capped += len({index // members for index, progress in enumerate(info.progress) if progress.capped})
        flagged += [positions[done]] * info.gated
        done += info.size
    if flagged:
        gated, outliers = gated + len(flagged), (*outliers, *sorted(seen + row for row in flagged))[-KEPT_OUTLIERS:]
        digests = Rows(rows.x[flagged], rows.y[flagged]).digests()
        state = state.with_fit(gated=state.fit and state.fit.gated.union(digests))
    counters = Counters(seen + size, capped, gated, outliers, run if outlying else 0)
    return state._replace(filter=after, counters=counters), infos


def replayed_rows(state: ModelState, rows: Rows) -> tuple[Rows, list[bool]]:
    """The network's inputs and the targets of the rows that are not set aside, and whether each may be gated."""
    inputs, gated = state.network_inputs(rows.x), state.fit and state.fit.gated
    gate = [digest in gated for digest in rows.digests()] if gated else [False] * rows.size
    if any(gate) and (outlying := _outlying(state, inputs)):
        kept = [not (first and second) for first, second in zip(gate, outlying, strict=True)]
        return Rows(inputs[kept], rows.y[kept]), list(compress(gate, kept))
    return Rows(inputs, rows.y), gate


def with_closed_block(assembly: Assembly, state: ModelState) -> ModelState:
    if not state.filter.block:
        return state
    return state._replace(filter=close_block(assembly.filter(state), state.filter, assembly.units(state)))


def _outlying(state: ModelState, inputs: Tensor) -> list[bool]:
    """For each row, or empty if none is."""
    if not state.architecture.standardize or is_within(inputs, _OUTLYING_SDS):
        return []
    return (inputs.flatten(1).abs().amax(1) > _OUTLYING_SDS).tolist()


def _with_wider_targets(assembly: Assembly, state: ModelState, y: Tensor) -> ModelState:
    """Targets that were constant throughout the warm-up take their scale when they vary."""
    targets, config = state.targets.widened(y)[0], assembly.filter(state)
    after = with_closed_block(assembly, state).filter
    if not config.learns_noise:
        after = after._replace(noise=config.initial_noise(len(assembly.members), targets.unit))
    if targets.std.count_nonzero() > state.targets.std.count_nonzero():
        # The first change in a target is a shift by itself, and need not wait for a run.
        after = after._replace(surprise_runs=torch.full_like(after.surprise_runs, SHIFT_RUN))
    return state._replace(targets=targets, filter=after)


def _with_regrown_prior(assembly: Assembly, state: ModelState) -> ModelState:
    old, base = state.filter.prior, state.fit and state.fit.base
    new = regrown_prior(assembly.initial_prior(assembly.filter(state), state.architecture, state.inputs), old)
    after = with_closed_block(assembly, state).filter
    after = after._replace(belief=regrown_belief(after.belief, old, new), prior=new)
    return state._replace(filter=after).with_fit(base=base and regrown_belief(base, old, new))
