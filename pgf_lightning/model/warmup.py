"""A stream's first rows, from which the model takes its widths and scales.

They are kept, and at a few fixed counts the scales are taken again and the filter starts over. So the
belief is always a posterior of all rows so far, whatever the batch sizes.
"""

import torch

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState, StepInfo
from pgf_lightning.model.architecture import resolve, standardization
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.online import Step, filter_rows
from pgf_lightning.model.scaling import WARMUP_ROWS, Scale
from pgf_lightning.model.state import Fit, ModelState

_RESTARTS = frozenset({1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, WARMUP_ROWS})


def learn(assembly: Assembly, state: ModelState | None, new: Rows, reports: bool) -> Step:
    """New rows during the warm-up: one, or if nobody `reports` on them, all up to the last restart among them."""
    seen = state.warmup.size if state and state.warmup else 0
    count = 1 if reports else max([1, *(total - seen for total in _RESTARTS if total <= seen + new.size)])
    new = new.part(0, count)
    rows, infos = joined(state, new), list[StepInfo]()
    if state is None or rows.size in _RESTARTS or _outgrown(assembly, state, rows):
        state = start_over(assembly, state, rows, absorb=rows.size)
    else:
        state, infos = filter_rows(assembly, state, new, state.network_inputs(new.x))
    return state._replace(warmup=rows if rows.size < WARMUP_ROWS else None), infos, count


def joined(state: ModelState | None, rows: Rows) -> Rows:
    """The warm-up's rows and then these, as a copy."""
    return Rows.join([state.warmup, rows] if state and state.warmup else [rows])


def start_over(assembly: Assembly, before: ModelState | None, rows: Rows, absorb: int) -> ModelState:
    """Go back to the prior, with the widths and final scales of these rows, and absorb the first `absorb` of them."""
    settings, likelihood, wanted = assembly.settings, assembly.likelihood, assembly.likelihood.num_outputs(rows.y)
    standardize = before.architecture.standardize if before else standardization(settings)
    inputs, targets = (Scale.of_range if standardize == "range" else Scale.of_inputs)(rows.x), Scale.of(rows.y)
    if before and (before.num_outputs == wanted or settings.network is not None):
        architecture = before.architecture
    else:
        with torch.inference_mode(False):  # A user's module must stay fit for autograd.
            architecture = resolve(settings, inputs.example(standardize), wanted, likelihood.classifies)
    config = assembly.filter_for(architecture, inputs, wanted)
    if not likelihood.accepts(num_outputs := config.subspace.network.num_outputs, rows.y):
        raise ValueError(f"the network has {num_outputs} outputs, but these targets and this likelihood need {wanted}")

    prior = assembly.initial_prior(config, architecture, inputs)
    start = FilterState.of(config.structure.start(prior), prior, config.initial_noise(len(prior.mean), targets.unit))
    state = ModelState(start, architecture, inputs, targets, num_outputs, before.fit if before else Fit())
    state, earlier = state.with_fit(gated=frozenset()), min(state.fit.first_row if state.fit else 0, absorb)
    for part in (rows.part(0, earlier), rows.part(earlier, absorb)):
        if part.size:
            state, _ = filter_rows(assembly, state, part, state.network_inputs(part.x))
            if state.fit and state.fit.first_row == state.counters.rows:
                state = state.with_fit(base=state.filter.belief)
    return state


def _outgrown(assembly: Assembly, state: ModelState, rows: Rows) -> bool:
    """Whether the latest row brings a new class, or the first change in a column."""
    if assembly.settings.network is None and assembly.likelihood.num_outputs(rows.y) != state.num_outputs:
        return True
    scales = zip((state.inputs, state.targets), rows, strict=True)
    return any(not scale.final and scale.moving(values[-1:]).any() for scale, values in scales)
