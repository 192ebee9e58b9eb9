"""A row that the model has not seen before: the outlier test on its inputs, the filter, and the counters."""

import math

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import StepInfo
from pgf_lightning.filter.drift import SHIFT_RUN
from pgf_lightning.filter.update import update
from pgf_lightning.model.ard import regrown_belief, regrown_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.state import KEPT_OUTLIERS, Counters, ModelState

_OUTLYING_SDS = 50.0  # An input this far out is taken for a mistake, unless its neighbours agree.

Step = tuple[ModelState, StepInfo | None]
"""The next state, and what the filter did, unless the row never reached it."""


def learn(assembly: Assembly, state: ModelState, x: Tensor, y: Tensor) -> Step:
    """A new row x (1, ...) and y (1, T), after the warm-up."""
    if not (state.inputs.final and state.targets.final):
        state = _rescaled(assembly, state, x, y)
    rows = state.counters.rows
    if rows.bit_count() == 1 and state.filter.updates > rows and assembly.learns_prior(assembly.filter(state)):
        state = _with_regrown_prior(assembly, state)
    return filter_row(assembly, state, x, y)


def filter_row(assembly: Assembly, state: ModelState, x: Tensor, y: Tensor) -> Step:
    after, info, (rows, capped, gated, outliers, run) = state.filter, None, state.counters
    inputs = state.network_inputs(x)
    run = run + 1 if is_outlying(state, inputs) else 0
    if not 0 < run <= SHIFT_RUN:
        after, info = update(assembly.filter(state), after, inputs, y, assembly.units(state))
        capped += any(progress.capped for progress in info.progress)
    if info is None or info.gated:
        gated, outliers = gated + 1, (*outliers, rows)[-KEPT_OUTLIERS:]
        state = state.with_fit(gated=state.fit and state.fit.gated | {Rows(x, y).digest()})
    return state._replace(filter=after, counters=Counters(rows + 1, capped, gated, outliers, run)), info


def is_outlying(state: ModelState, inputs: Tensor) -> bool:
    return bool(state.architecture.standardize) and torch.linalg.vector_norm(inputs, math.inf).item() > _OUTLYING_SDS


def _rescaled(assembly: Assembly, state: ModelState, x: Tensor, y: Tensor) -> ModelState:
    """Columns that were constant throughout the warm-up take their scale when they vary."""
    inputs, targets, after = state.inputs.widened(x), state.targets.widened(y), state.filter
    if targets is not state.targets:
        config, members = assembly.filter(state), len(assembly.members)
        if not config.learns_noise:
            after = after._replace(noise=(config.initial_noise(targets.unit.tolist()),) * members)
        if targets.std.count_nonzero() > state.targets.std.count_nonzero():
            # The first change in a target is a shift by itself, and need not wait for a run.
            after = after._replace(surprise_runs=(SHIFT_RUN,) * members)
    return state._replace(inputs=inputs, targets=targets, filter=after)


def _with_regrown_prior(assembly: Assembly, state: ModelState) -> ModelState:
    old, base = state.filter.prior, state.fit and state.fit.base
    new = regrown_prior(assembly.initial_prior(assembly.filter(state), state.architecture, state.inputs), old)
    after = state.filter._replace(belief=regrown_belief(state.filter.belief, old, new), prior=new)
    return state._replace(filter=after).with_fit(base=base and regrown_belief(base, old, new))
