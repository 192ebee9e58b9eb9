"""Automatic relevance determination for groups of weights, by MacKay's fixed point

    variance of a group  ←  |its weights|² / the number of them that the data determines.

Each group also gets two imaginary weights that are like those of the other groups of its kind.
"""

from enum import IntEnum

import torch
from torch import Tensor

from pgf_lightning.filter.covariances import Prior
from pgf_lightning.model.layout import Layout
from pgf_lightning.networks import AdditiveMLP

_PSEUDO_COUNT = 2.0
_MAX_STEP = 4.0  # The weights need time to follow.
_NARROWEST = 1e-10
SHRINK = 0.5
GROW=1
FALL=0


class Kind(IntEnum):
    FIXED = 0  # Keeps its variance.
    LINE = 1
    RAMPS = 2
    LEVELS = 3
    HIDDEN_INPUT = 4
    HIDDEN_BIAS = 5
    LAYER = 6


def stepped(groups: Tensor, kinds: Tensor, variance: Tensor, squares: Tensor, uncertainty: Tensor) -> Tensor:
    """The next prior variances (M, D), from the weights' squared moves and their posterior variances."""
    evidence = torch.stack([squares, (1 - uncertainty / variance).clamp(0, 1)])
    by_group = evidence.new_zeros(2, len(variance), len(kinds)).index_add_(2, groups, evidence)
    by_kind = evidence.new_zeros(2, len(variance), len(Kind)).index_add_(2, kinds, by_group)
    pooled = ((by_kind[0] + 1e-4) / (by_kind[1] + 1e-2))[:, kinds]
    learnt = ((by_group[0] + _PSEUDO_COUNT * pooled) / (by_group[1] + _PSEUDO_COUNT))[:, groups]
    learnt = learnt.clamp(variance / _MAX_STEP, variance * _MAX_STEP).clamp(min=_NARROWEST)
    return variance.where(kinds[groups] == Kind.FIXED, learnt)


def relevant_prior(network: AdditiveMLP, layout: Layout, prior: Prior, mean: Tensor, uncertainty: Tensor) -> Prior:
    """One step, for a belief with this mean and these variances."""
    groups, kinds = _weight_groups(network, layout)
    variance = stepped(groups, kinds, prior.variance, (mean - prior.mean).square(), uncertainty)
    variance = variance.minimum(prior.variance * GROW).where(kinds[groups] == Kind.LAYER, variance)
    variance = variance.maximum(prior.variance * FALL).where(kinds[groups] == Kind.LAYER, variance)
    return Prior(prior.mean * (variance / prior.variance).clamp(max=1) ** SHRINK, variance)


def _weight_groups(network: AdditiveMLP, layout: Layout) -> tuple[Tensor, Tensor]:
    """After the additive model's groups come a fixed one, one for each hidden input, and one for each later layer."""
    fixed, inputs = len(layout.kinds), len(layout.seen)
    groups = layout.groups.new_full((network.num_weights,), fixed)
    first, *later = network.layers(groups)
    first[:] = torch.arange(inputs + 1, device=groups.device) + fixed + 1
    for depth, (layer, (units, _)) in enumerate(zip(later, network.shapes, strict=False)):
        layer[:, :units] = fixed + inputs + 2 + depth
    later[-1][:, units : units + len(layout.groups)] = layout.groups
    own = [Kind.FIXED, *[Kind.HIDDEN_INPUT] * inputs, Kind.HIDDEN_BIAS, *[Kind.LAYER] * len(later)]
    return groups, torch.cat([layout.kinds, layout.kinds.new_tensor(own)])
