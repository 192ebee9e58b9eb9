"""A stream's first rows, from which the model takes its widths and scales.

They are kept, and at a few fixed counts the scales are taken again and the filter starts over. So the
belief is always a posterior of all rows so far, whatever the batch sizes.
"""

from itertools import islice

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState
from pgf_lightning.model.architecture import resolve, standardization
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.online import Step, filter_row
from pgf_lightning.model.scaling import WARMUP_ROWS, Scale
from pgf_lightning.model.state import Fit, ModelState

_RESTARTS = frozenset({1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, WARMUP_ROWS})


def learn(assembly: Assembly, state: ModelState | None, x: Tensor, y: Tensor) -> Step:
    """A new row x (1, ...) and y (1, T), during the warm-up."""
    rows, info = joined(state, Rows(x, y)), None
    if state is None or rows.size in _RESTARTS or _outgrown(assembly, state, rows):
        state = start_over(assembly, state, rows, absorb=rows.size)
    else:
        state, info = filter_row(assembly, state, x, y)
    return state._replace(warmup=rows if rows.size < WARMUP_ROWS else None), info


def joined(state: ModelState | None, rows: Rows) -> Rows:
    """The warm-up's rows and then these, as a copy."""
    return Rows(*map(torch.cat, zip(*([state.warmup] if state and state.warmup else []), rows, strict=True)))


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

    prior, members = assembly.initial_prior(config, architecture, inputs), len(assembly.members)
    noise = config.initial_noise(targets.unit.tolist())
    start = FilterState(config.structure.start(prior), prior, (noise,) * members, (0,) * members)
    state = ModelState(start, architecture, inputs, targets, num_outputs, before.fit if before else Fit())
    state = state.with_fit(gated=frozenset())
    for x, y in islice(rows.singly(), absorb):
        state, _ = filter_row(assembly, state, x, y)
        if state.fit and state.fit.first_row == state.counters.rows:
            state = state.with_fit(base=state.filter.belief)
    return state


def _outgrown(assembly: Assembly, state: ModelState, rows: Rows) -> bool:
    """Whether the latest row brings a new class, or the first change in a column."""
    if assembly.settings.network is None and assembly.likelihood.num_outputs(rows.y) != state.num_outputs:
        return True
    scales = zip((state.inputs, state.targets), rows, strict=True)
    return any(scale.widened(values[-1:]) is not scale for scale, values in scales)
