"""Giving the built-in MLP further inputs and classes, without losing what it has learnt.

A new input was constant until now, so the rows so far say nothing about its weights. They start at their prior.
"""

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.covariances.base import rescale
from pgf_lightning.filter.state import Anchor
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.state import ModelState
from pgf_lightning.networks import MLP

_PINNED = 1e-6  # Of the prior variance, for the logit that two classes had left at 0.


def grown(assembly: Assembly, state: ModelState, encoding: Encoding, kept: Tensor, outputs: int) -> ModelState:
    """`kept` marks the present inputs whose weights stay. The others start afresh, as those after them do."""
    before, start = assembly.filter(state).subspace.network, assembly.initial_prior(state)
    after = state._replace(encoding=encoding, num_outputs=outputs, grown_prior=None)
    network = assembly.filter(after).subspace.network
    assert isinstance(before, MLP)
    assert isinstance(network, MLP)
    skipped_outputs = int(state.num_outputs == 1 < outputs)
    kept = state.encoding.layout.by_input(kept) if state.encoding.layout else kept
    index, is_old = _places(before, network, kept, skipped_outputs)

    variance = assembly.initial_prior(after).variance.clone()
    network.layers(variance)[-1][:, :skipped_outputs] *= _PINNED
    scale = is_old.to(variance).expand_as(variance)

    def moved(values: Tensor) -> Tensor:
        return values[:, index] * is_old

    def prior(old: Prior) -> Prior:
        return Prior(moved(old.mean), moved(old.variance) + variance * ~is_old)

    def belief(old: Belief) -> Belief:
        held = old.flush().held.take(index, network.layer_sizes)
        return Belief(moved(old.mean), held.rescaled(scale, variance * ~is_old))

    own, _, memory_base, fit_base = state.by_member
    tuning = own.tuning and own.tuning._replace(trace=moved(own.tuning.trace))
    if anchor := own.anchor:
        running = anchor.precision
        precision = None if running is None else rescale(running[:, index][:, :, index], scale, ~is_old / variance)
        anchor = Anchor(moved(anchor.point), precision)
    own = own._replace(belief=belief(own.belief), prior=prior(own.prior), tuning=tuning, anchor=anchor)
    return after.with_members([own, prior(start), *(base and belief(base) for base in (memory_base, fit_base))])


def _places(before: MLP, after: MLP, kept: Tensor, skipped_outputs: int) -> tuple[Tensor, Tensor]:
    """For each weight of `after`, its place among those of `before`, and whether it has one."""
    index = torch.zeros(after.num_weights, dtype=torch.int64, device=kept.device)
    is_old = torch.zeros_like(index, dtype=torch.bool)
    first_kept, skip_kept = (part[0, :-1] for part in before.split(kept[None]))
    sources = before.layers(torch.arange(before.num_weights, device=kept.device))
    for source, places, marks in zip(sources, after.layers(index), after.layers(is_old), strict=True):
        first = skipped_outputs if source is sources[-1] else 0
        units, width = slice(first, first + len(source)), source.shape[1] - 1
        places.fill_(source[0, 0])  # Any place within the layer will do for a new weight.
        places[units, :width], places[units, -1] = source[:, :-1], source[:, -1]
        marks[units, :width] = marks[units, -1] = True
        if source is sources[0]:
            marks[:, :width] &= first_kept
        elif source is sources[-1] and before.skip:
            marks[:, width - len(skip_kept) : width] &= skip_kept
    return index, is_old
