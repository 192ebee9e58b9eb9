"""Learning remembered rows again: from the prior under another encoding, or from where the belief stands."""

import math

import numpy as np
import torch

from pgf_lightning._utils.order import shuffled
from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.blocks import absorb, forget
from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.update import Replay
from pgf_lightning.model import replay
from pgf_lightning.model.additive import laid_out
from pgf_lightning.model.architecture import Architecture, resolve
from pgf_lightning.model.ard import is_scarce
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.information_replay import anchored, reweighted
from pgf_lightning.model.memory import Memory
from pgf_lightning.model.state import Fit, ModelState

_FIRST_PASSES, _PASSES = 3, 2  # Of a revision after a plain pass, and of one after another revision.
_REPLAYED_PER_ROW = 4  # Without an anchor.
_MOST_SHARE = 0.25  # Of the belief, at once.
_FIRST_NOISE = 0.2  # Of a warped model. It is held until replay, and a small one would make the first steps too long.
_LAYOUT_ROWS = 200  # On fewer, ramps and effects fit the noise, and a plain network does better.
_MOST_TERMS = 3_000
_LEAST_REPLAYED = 64  # Fewer rows are as well served by one pass.
_SQUARED_WEIGHTS_PER_ROW = 8_000  # A replay in information form costs O(D³), which only so many rows make worthwhile.


def _architecture(assembly: Assembly, state: ModelState | None, encoding: Encoding, outputs: int) -> Architecture:
    """The automatic choices follow the widths, and stand while those do."""
    if state and not (encoding.layout or state.encoding.layout):
        widths = (state.encoding.inputs.center.shape, state.num_outputs) == (encoding.inputs.center.shape, outputs)
        if not assembly.grows or (widths and not state.grown_prior):
            return state.architecture
    return resolve(
        assembly.settings, encoding.inputs, outputs, assembly.likelihood.classifies, encoding.layout, encoding.rows
    )


def lacks_layout(assembly: Assembly, encoding: Encoding, outputs: int, rows: int) -> bool:
    """Whether so many rows would give it one."""
    is_affordable = outputs * encoding.inputs.center.numel() <= _MOST_TERMS and encoding.inputs.center.ndim == 1
    return not encoding.layout and assembly.is_additive(outputs) and rows >= _LAYOUT_ROWS and is_affordable


def with_layout(assembly: Assembly, encoding: Encoding, outputs: int, rows: Rows) -> Encoding:
    if not lacks_layout(assembly, encoding, outputs, rows.size):
        return encoding
    return laid_out(encoding, rows, outputs, assembly.likelihood.classifies, assembly.warps)


def at_prior(assembly: Assembly, before: ModelState | None, encoding: Encoding, outputs: int) -> ModelState:
    architecture = _architecture(assembly, before, encoding, outputs)
    config = assembly.filter_for(architecture, encoding, outputs)
    prior = assembly.drawn_prior(config, architecture, encoding)
    start = FilterState(
        config.structure.start(prior), prior, config.initial_noise(len(prior.mean), encoding.targets.unit)
    )
    if encoding.layout and assembly.revises and (encoding.response or config.takes_newton_steps):
        belief = Belief(prior.mean, Information(prior.variance.reciprocal().diag_embed()))
        start = FilterState(
            belief, prior, start.noise._replace(mean=torch.full_like(start.noise.mean, math.log(_FIRST_NOISE)))
        )
    parts = start, architecture, encoding, config.subspace.network.num_outputs
    if before is None:
        return ModelState(*parts, Memory.empty(encoding.shapes, encoding.targets.center, 0, None), Fit())
    memory = before.memory.revised(before.counters.rows)._replace(base=None)
    return ModelState(*parts, memory, before.fit, before.past_fits, before.counters).with_fit(base=None)


def started_over(
    assembly: Assembly, before: ModelState, encoding: Encoding, outputs: int, known: Rows | None = None
) -> ModelState:
    """The model that the remembered rows alone give. It sees them in a random order, unless they drift.

    Any layout is taken from them too, or from the `known` rows.
    """
    if assembly.revises:  # Or the first few rows would fix it for good.
        encoding = with_layout(assembly, encoding, outputs, known or before.memory.rows)
    state, memory = at_prior(assembly, before, encoding, outputs), before.memory
    order = np.arange(memory.rows.size) if assembly.drifts else np.argsort(memory.lots(assembly.settings.seed))
    before_fit = memory.numbers[order] < (state.fit.first_row if state.fit else 0)
    if before_fit.any() and state.fit and not state.fit.skips_replay:
        state = absorbed(assembly, state, memory.rows.take(order[before_fit]))
        state = state.with_fit(base=state.filter.belief)
        order = order[~before_fit]
    state = absorbed(assembly, state, memory.rows.take(order))
    if can_revise(assembly, state) and replay.uses_information_form(assembly.filter(state)) and not assembly.is_linear:
        state = _replayed(assembly, state, may_prune=True)
    # The count of updates is the charts' axis, and must not fall.
    updates = max(before.filter.updates, state.filter.updates)
    after = state.filter._replace(updates=updates, replayed=updates - state.filter.updates)
    return recounted(before, state._replace(filter=after))


def recounted(before: ModelState, after: ModelState) -> ModelState:
    """Count the remembered rows that the gate now judges otherwise."""
    rows, numbers = before.memory.rows, before.memory.numbers
    was, is_now = (state.encoding.gate.excludes(rows).cpu().numpy() for state in (before, after))
    counters = before.counters.judged(numbers[is_now & ~was].tolist(), numbers[was & ~is_now].tolist())
    return after._replace(counters=counters)


def has_scarce_rows(assembly: Assembly, state: ModelState) -> bool:
    """Whether they are so few and noisy that a revision should learn the prior too."""
    config, memory = assembly.filter(state), state.memory
    if memory.base or not assembly.learns_prior(config):
        return False
    return bool(assembly.of_all_members(is_scarce(config, state.filter, memory.rows.size).cpu()).any())


def can_revise(assembly: Assembly, state: ModelState) -> bool:
    config, anchor, least = assembly.filter(state), state.filter.anchor, _LEAST_REPLAYED
    if replay.uses_information_form(config):
        least = max(least, config.subspace.network.num_weights**2 // _SQUARED_WEIGHTS_PER_ROW)
    return assembly.revises and state.memory.rows.size >= least and not (anchor and anchor.precision is None)


def revised(assembly: Assembly, state: ModelState) -> ModelState:
    """With the remembered rows linearised anew, and weighed by the noise that they now show."""
    if assembly.is_linear and state.memory.base is None:  # One pass is then exact, where replay only comes close.
        return started_over(assembly, state, state.encoding, state.num_outputs)
    return _replayed(assembly, state, may_prune=state.filter.anchor is None)


def partly_replayed(assembly: Assembly, state: ModelState, new_rows: int) -> ModelState:
    """Let a few remembered rows for each of the new ones replace their share of the belief."""
    config, memory, seen = assembly.filter(state), state.memory, state.counters.rows
    total = seen - memory.first
    share = min(_REPLAYED_PER_ROW * new_rows / total, _MOST_SHARE)
    # Rows take turns. Each of the latest stands for itself, and each of the sample for many.
    turns = (memory.lots(assembly.settings.seed + 1) - _REPLAYED_PER_ROW * math.log(total)) % 1
    turns[: memory.sampled] *= memory.sampled / (total - memory.rows.size + memory.sampled)
    index = np.argsort(turns)[: math.ceil(share * total)]
    own = state._replace(filter=forget(config, state.filter, memory.base, len(index) / total))
    after = replay.filter_again(assembly, own, memory.rows.take(index), Replay(total, 1.0))[0].filter
    errors = memory.errors.copy()
    errors[index] = np.nan
    after = after._replace(updates=state.filter.updates, replayed=state.filter.replayed)
    return state._replace(filter=after, memory=memory._replace(errors=errors)).with_schedule(revised_at=seen)


def completed(assembly: Assembly, state: ModelState, memory: Memory) -> ModelState:
    """From a model of rows out of the `memory`'s sample to one of the whole stream.

    Unless the sample stands for the rows that have left, later ones outweigh it, and sorted ones bias the mean.
    """
    after, rows = state.filter, int(memory.numbers[memory.sampled]) - memory.first
    if after.anchor:  # The mean stays, since the sample has no more to say about it.
        held = reweighted(after, state.memory.base, rows / state.memory.rows.size).held
        after = after._replace(belief=Belief(after.belief.mean, held))
    memory = memory.revised(state.counters.rows)._replace(base=state.memory.base)
    return absorbed(assembly, state._replace(filter=after, memory=memory), memory.rows.part(memory.sampled))


def absorbed(assembly: Assembly, state: ModelState, rows: Rows) -> ModelState:
    """Filter rows that are already counted, but that the belief does not hold."""
    after, _ = absorb(assembly.filter(state), state.filter, *state.admitted(rows), assembly.units(state), closes=True)
    return assembly.with_closed_block(state._replace(filter=after))


def _replayed(assembly: Assembly, state: ModelState, may_prune: bool) -> ModelState:
    """Replay the memory as a fit of its own, which leaves the model's fit and its counts alone."""
    memory, seen, size = state.memory, state.counters.rows, state.memory.rows.size
    learns_prior = bool(state.encoding.layout) or (may_prune and has_scarce_rows(assembly, state))
    own = state._replace(fit=Fit(base=memory.base, size=size, absorbed=size))
    for epoch in range(_PASSES if state.filter.anchor else _FIRST_PASSES):
        rows, done = memory.rows.take(shuffled(np.arange(size), size, assembly.settings.seed, seen + epoch)), 0
        while done < size:
            own, _, count = replay.learn(assembly, own, rows.part(done), learns_prior)
            done += count
            own = own.with_fit(absorbed=(epoch + 1) * size + done)
    if replay.uses_information_form(assembly.filter(own)):
        own = anchored(assembly, own, [memory.rows])
    after = own.filter._replace(updates=state.filter.updates, replayed=state.filter.replayed)
    return state._replace(filter=after, memory=own.memory, encoding=own.encoding)
