"""Automatic relevance determination (ARD): learning in replay how much each input, unit and layer matters.

A fixed prior that suits precise, plentiful data is far too wide for scarce or noisy data. There the
prior's means go to zero and its variances follow the evidence, by MacKay's fixed point

    variance of a group  ←  |its weights|² / the number of them that the data determines.

On precise data the same rule prunes too early, so it fades out as the data become plentiful.
"""

import math
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from pgf_lightning.filter import Filter
from pgf_lightning.filter.covariances import FullBelief, Prior
from pgf_lightning.filter.drift import forget
from pgf_lightning.filter.members import join_members, take_members
from pgf_lightning.filter.state import FilterState
from pgf_lightning.networks import MLP

# Bounds on  noise share × weights / rows,  the error that fitting every weight would add.
_PLENTIFUL, _SCARCE = 0.06, 0.085
_MAX_STEP = 4.0  # For a variance, in one block of replay. The weights need time to follow.
_LAYER_PSEUDO_COUNT = 2.0  # Imaginary weights that fit the current variance, so that tiny groups move little.
_NARROWEST, _WIDEST = 1e-6, 30.0  # Relative to the initial prior. Above 0, so that a pruned group can come back.
_REGROWTH = 32.0  # For each doubling of the rows: four doublings undo the deepest pruning.
_KEPT_MEAN = 0.05  # Of the drawn means, so that pruned units remain distinct.


def forget_and_learn_prior(config: Filter, state: FilterState, start: Prior, share: float, rows: int) -> FilterState:
    """Forget `share` of a fit of `rows` rows, and move each member's prior one step."""
    network, members = config.subspace.network, []
    for member, old in zip(_each(state, len(state.noise)), _each(start, len(state.noise)), strict=True):
        belief, (levels,) = member.belief, member.noise
        assert isinstance(network, MLP)
        assert isinstance(belief, FullBelief)
        prior = _learnt(network, old, member.prior, belief, fmean(n.median for n in levels), rows * len(levels))
        changed = not torch.equal(prior.variance, member.prior.variance)
        swapped = belief.swap_prior(member.prior, prior, share) if changed else None
        members.append(member._replace(belief=swapped, prior=prior) if swapped else forget(config, member, None, share))
    return join_members(members)


def regrown_prior(start: Prior, current: Prior) -> Prior:
    """For each doubling of the rows after the fit: what was pruned for want of data may matter now."""
    return Prior(current.mean, (_REGROWTH * current.variance).minimum(start.variance).maximum(current.variance))


def regrown_belief(belief: Any, old: Prior, new: Prior) -> FullBelief:
    """The mean stays: no rows are at hand to check a move."""
    members = []
    for member, before, after in zip(*(_each(part, len(old.mean)) for part in (belief.flush(), old, new)), strict=True):
        swapped = None if torch.equal(before.variance, after.variance) else member.swap_prior(before, after)
        members.append((swapped or member)._replace(mean=member.mean))
    return join_members(members)


def _each(record: Any, members: int) -> list[Any]:
    return [take_members(record, range(member, member + 1)) for member in range(members)]


def _learnt(network: MLP, start: Prior, current: Prior, belief: FullBelief, noise: float, rows: int) -> Prior:
    """One member's step from the `current` prior. `noise` is its share of the targets' variance."""
    scarcity = math.log(noise * network.num_weights / rows / _PLENTIFUL) / math.log(_SCARCE / _PLENTIFUL)
    if scarcity <= 0:
        return start
    strength = min(scarcity, 1.0)
    used = (belief.mean - current.mean).square() / current.variance
    determined = (1 - belief.variance / current.variance).clamp(min=0)
    relative = current.variance / start.variance
    # The noisier the rows, the likelier it is that a single input or unit stands out by chance.
    pseudo_count = 60 * min(noise, 1.0) ** 3 + 0.02
    step = _step(network, torch.cat([used, determined]), relative[0], pseudo_count)
    relative = (relative * step).clamp(_NARROWEST, _WIDEST) ** strength
    mean = start.mean * relative.sqrt().clamp(max=1) * (1 - (1 - _KEPT_MEAN) * strength)
    return Prior(mean, start.variance * relative)


def _step(network: MLP, evidence: Tensor, relative: Tensor, pseudo_count: float) -> Tensor:
    """The factor for each weight's variance. `evidence` is (2, D): squared size, and how determined it is.

    Single inputs and units also get `pseudo_count` imaginary weights that ask to be treated like the others.
    """

    def factor(sums: Tensor, pull: Tensor | float = 1.0, weight: float = _LAYER_PSEUDO_COUNT) -> Tensor:
        return ((sums[0] + weight * pull) / (sums[1] + weight)).clamp(1 / _MAX_STEP, _MAX_STEP)

    step = torch.ones_like(relative)
    steps, layers = network.layers(step), network.layers(evidence)

    inputs, scales = layers[0][..., :-1].sum(1), network.layers(relative.log())[0][:, :-1].mean(0).exp()
    shared = ((inputs[0] * scales).sum() + _LAYER_PSEUDO_COUNT * scales.mean()) / (
        inputs[1].sum() + _LAYER_PSEUDO_COUNT
    )
    steps[0][:, :-1] *= factor(inputs, (shared / scales) ** min(1.0, pseudo_count), pseudo_count / 20)
    steps[0][:, -1] *= factor(layers[0][..., -1].sum(1))

    for index, (incoming, outgoing) in enumerate(pairwise(layers)):
        units = incoming.shape[1]
        each = incoming.sum(2) + outgoing[..., :units].sum(1)
        overall = factor(each.sum(1))
        unit_step = factor(each, overall, pseudo_count) / overall
        steps[index] *= unit_step.unsqueeze(1)
        steps[index + 1][:, :units] *= unit_step * factor(outgoing[..., :units].sum((1, 2)))

    skipped = slice(layers[-2].shape[1], -1)
    steps[-1][:, skipped] *= factor(layers[-1][..., skipped].sum((1, 2)))
    return step
