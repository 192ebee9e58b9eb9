"""Keeping the encoding true to the rows: new columns, categories, cycles, classes and scales.

While the memory holds every row, the model can start over. Later it grows, and keeps what it has learnt.
"""

import numpy as np
import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.likelihoods.response import Response
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.features import Features
from pgf_lightning.model.growth import grown
from pgf_lightning.model.relearning import absorbed, at_prior, completed, recounted, started_over, with_layout
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.state import ModelState

_CLOSE = 1.5  # A scale may be off by this factor while it costs only time to correct it,
_OUTGROWN = 4.0  # and by this one once it costs knowledge.
_GROWS_IN_PLACE = 32  # Rows, below which starting over costs no more than growing.


def begun(assembly: Assembly, rows: Rows, classes: int = 0) -> ModelState:
    """A model that is ready for these rows, and has absorbed none."""
    wanted = assembly.outputs_for(rows.y, 0, classes)
    encoding = _with_stuck(assembly, Encoding.of(rows, assembly.rules(None, wanted)), rows)
    state = at_prior(assembly, None, with_layout(assembly, encoding, wanted, rows), wanted)
    if not assembly.likelihood_of(state).accepts(state.num_outputs, rows.y) and not assembly.grows:
        raise ValueError(
            f"the network has {state.num_outputs} outputs, but these targets and this likelihood need {wanted}"
        )
    assembly.likelihood.check_methods(rows.y[:1], state.num_outputs, assembly.units(state))
    return state


def adapted(assembly: Assembly, state: ModelState, upcoming: Rows | None = None, classes: int = 0) -> ModelState:
    """Made for the remembered rows, and for `upcoming` ones, which it does not absorb."""
    state = assembly.with_closed_block(state).gathered()
    memory, old = state.memory, state.encoding
    known = Rows.join([memory.rows, upcoming]) if upcoming else memory.rows
    outputs = assembly.outputs_for(known.y, state.num_outputs, classes)
    if memory.is_whole(state.counters.rows) and memory.base is None and known.size >= old.rows:
        fresh = encoding_of(assembly, state, known)
        # A single row with a new feature gets by with growing, until the next review.
        starts_anew = upcoming is None or upcoming.size > 1 or known.size <= _GROWS_IN_PLACE
        if _is_outdated(assembly, state, fresh, outputs, starts_anew):
            return started_over(assembly, state, fresh, outputs, known)
        state = state._replace(encoding=old._replace(gate=fresh.gate))
    return _extended(assembly, state, known, outputs)


def encoding_of(assembly: Assembly, state: ModelState, rows: Rows) -> Encoding:
    """From these rows alone. A user's network keeps the features that it was made for."""
    features = None if assembly.grows else state.encoding.features
    rules = assembly.rules(state, assembly.outputs_for(rows.y, state.num_outputs, 0))
    return _with_stuck(assembly, Encoding.of(rows, rules, features), rows)


def has_outgrown(assembly: Assembly, old: Encoding, fresh: Encoding) -> bool:
    """Whether the two have other inputs, or scales that are far apart."""
    if _names(old.features) != _names(fresh.features):
        return True
    inputs = Scale(*(part[_order(fresh.features, old.features)] for part in fresh.inputs))
    return bool(old.inputs.differs_from(inputs, _CLOSE).any()) or _targets_differ(assembly, old, fresh)


def _is_outdated(assembly: Assembly, state: ModelState, fresh: Encoding, outputs: int, starts_anew: bool) -> bool:
    old, rows = state.encoding, state.memory.rows
    if not torch.equal(old.gate.excludes(rows), fresh.gate.excludes(rows)):
        return True
    if outputs != state.num_outputs or state.grown_prior or _names(old.features) != _names(fresh.features):
        return starts_anew
    return has_outgrown(assembly, old, fresh)


def _extended(assembly: Assembly, state: ModelState, known: Rows, outputs: int) -> ModelState:
    old, memory, rules = state.encoding, state.memory, assembly.rules(state, outputs)
    gate, features = rules.gate(old.gate, known, old.rows), old.features
    admitted = known.without(gate.excludes(known))
    if features and assembly.grows and admitted.size:
        features = features.extended(Features.of(features.kinds, *admitted, features.all_levels), admitted.x)
    fresh, width = Encoding.of(known, rules, features, gate), len(old.inputs.std)
    response, is_unbent = _without_false_floor(old.response, admitted.y)
    is_wider = _has_wider_targets(old, fresh, memory.base is None) or (is_unbent and memory.base is None)
    if assembly.scales_targets and assembly.settings.memory and is_wider:
        if assembly.drifts or memory.is_whole(state.counters.rows):
            return started_over(assembly, state, fresh, outputs, known)
        sample = state._replace(memory=memory.take(np.arange(memory.sampled)))
        return recounted(state, completed(assembly, started_over(assembly, sample, fresh, outputs, known), memory))

    after = state._replace(encoding=old._replace(gate=gate, features=features, response=response))
    if assembly.grows:
        kept = (fresh.inputs.std[:width] <= _OUTGROWN * old.inputs.std) | (not rules.standardize)
        if outputs != state.num_outputs or len(fresh.inputs.std) > width or not kept.all():
            inputs = Scale(*map(_merged, old.inputs, fresh.inputs, [kept] * 2, strict=True))
            layout = old.layout and old.layout.extended(width, len(inputs.std))
            after = grown(assembly, state, after.encoding._replace(inputs=inputs, layout=layout), kept, outputs)
    readmitted = old.gate.excludes(memory.rows) & ~gate.excludes(memory.rows)
    return recounted(state, absorbed(assembly, after, memory.rows.without(~readmitted)))


def _without_false_floor(response: Response | None, y: Tensor) -> tuple[Response | None, bool]:
    """Also returns whether that leaves a root or a logarithm with negative targets, which they don't suit."""
    if not response or not (is_below := (y < response.warp.floor).any(0)).any():
        return response, False
    warp = response.warp._replace(floor=response.warp.floor.masked_fill(is_below, -torch.inf))
    return response._replace(warp=warp), bool((is_below & (warp.power < 1)).any())


def _has_wider_targets(old: Encoding, fresh: Encoding, has_all_knowledge: bool) -> bool:
    """Beside such targets, the earlier ones tell little. What the memory can't restore is kept if they varied."""
    wider = fresh.targets.std > _OUTGROWN * old.targets.std
    return bool((wider if has_all_knowledge else wider & (old.targets.std == 0)).any())


def _targets_differ(assembly: Assembly, old: Encoding, fresh: Encoding) -> bool:
    return assembly.scales_targets and bool(old.targets.differs_from(fresh.targets, _CLOSE).any())


def _with_stuck(assembly: Assembly, encoding: Encoding, rows: Rows) -> Encoding:
    return encoding.with_stuck_targets(rows, rows.size) if assembly.finds_stuck_targets else encoding


def _merged(old: Tensor, fresh: Tensor, kept: Tensor) -> Tensor:
    return torch.cat([old.where(kept, fresh[: len(old)]), fresh[len(old) :]])


def _names(features: Features | None) -> set[tuple[int, str, float]]:
    return {feature.name for feature in features.items} if features else set()


def _order(features: Features | None, like: Features | None) -> list[int] | slice:
    """Where `features` has each of the inputs of `like`."""
    if not (features and like):
        return slice(None)
    places = {feature.name: place for place, feature in enumerate(features.inputs)}
    return [places[feature.name] for feature in like.inputs]
