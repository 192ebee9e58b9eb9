"""Automatic relevance determination (ARD): learning in replay how much each input, unit and layer matters.

A fixed prior that suits precise, plentiful data is far too wide for scarce or noisy data. There the
prior's means go to zero and its variances follow the evidence, by MacKay's fixed point

    variance of a group  ←  |its weights|² / the number of them that the data determines.

On precise data the same rule prunes too early, so it fades out as the data become plentiful.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from pgf_lightning.filter import Filter
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Information, Prior
from pgf_lightning.filter.members import join_members, take_members
from pgf_lightning.filter.state import FilterState
from pgf_lightning.networks import MLP

# Bounds on  noise share × weights / rows,  the error that fitting every weight would add.
_PLENTIFUL, _SCARCE = 0.06, 0.085
_VERY_SCARCE = 0.15  # For a revision. Under the lower bounds, concrete fitted 10 % worse.
_MAX_STEP = 4.0  # For a variance, in one block of replay. The weights need time to follow.
_LAYER_PSEUDO_COUNT = 2.0  # Imaginary weights that fit the current variance, so that tiny groups move little.
_NARROWEST, _WIDEST = 1e-6, 30.0  # Relative to the initial prior. Above 0, so that a pruned group can come back.
_REGROWTH = 32.0  # For each doubling of the rows: four doublings undo the deepest pruning.
_KEPT_MEAN = 0.05  # Of the drawn means, so that pruned units remain distinct.


def learnt_prior(config: Filter, state: FilterState, start: Prior, rows: int) -> Prior:
    """Each member's prior, moved one step, in a fit of `rows` rows."""
    network, priors = config.subspace.network, []
    assert isinstance(network, MLP)
    for member, noise in enumerate(state.noise.median.mean(1).tolist()):
        own = range(member, member + 1)
        prior = take_members(start, own)
        fitting_error = noise * network.num_weights / (rows * state.noise.mean.shape[1])
        if (scarcity := math.log(fitting_error / _PLENTIFUL) / math.log(_SCARCE / _PLENTIFUL)) > 0:
            current, marginals = take_members((state.prior, Prior(state.belief.mean, state.belief.variance)), own)
            prior = _learnt(network, prior, current, marginals, noise, min(scarcity, 1.0))
        priors.append(prior)
    return join_members(priors)


def on_another_prior(held: Information, old: Prior, new: Prior) -> tuple[Information, Prior]:
    """A member keeps the old one where the result is no Gaussian, as when rows have widened the belief beyond it."""
    if torch.equal(old.variance, new.variance):
        return held, new
    moved = Information(held.precision + (1 / new.variance - 1 / old.variance).diag_embed())
    moved.root, failed = torch.linalg.cholesky_ex(moved.precision)
    if not failed.any():
        return moved, new
    kept = Prior(*(before.where(failed[:, None] > 0, after) for before, after in zip(old, new, strict=True)))
    return Information(held.precision + (1 / kept.variance - 1 / old.variance).diag_embed()), kept


def is_scarce(config: Filter, state: FilterState, rows: int) -> Tensor:
    """For each member: whether the rows are so few and noisy that even an early look at them may prune."""
    return state.noise.median.mean(1) * config.subspace.network.num_weights / rows > _VERY_SCARCE


def regrown_prior(start: Prior, current: Prior) -> Prior:
    """For each doubling of the rows after the fit: what was pruned for want of data may matter now."""
    return Prior(current.mean, (_REGROWTH * current.variance).minimum(start.variance).maximum(current.variance))


def regrown_belief(belief: Belief, old: Prior, new: Prior) -> Belief:
    """The mean stays: no rows are at hand to check a move."""
    if torch.equal(old.variance, new.variance):
        return belief
    return Belief(belief.mean, on_another_prior(Information.of(belief.flush().held), old, new)[0])


def _learnt(network: MLP, start: Prior, current: Prior, belief: Prior, noise: float, strength: float) -> Prior:
    """One member's step from the `current` prior. `noise` is its share of the targets' variance."""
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
