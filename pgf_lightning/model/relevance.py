"""Automatic relevance determination for groups of weights, by MacKay's fixed point

    variance of a group  ←  |its weights|² / the number of them that the data determines.

Each group also gets an imaginary weight that is like those of the other groups of its kind.
"""

from enum import IntEnum

import torch
from torch import Tensor

from pgf_lightning.filter import FilterState
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.model.layout import Layout
from pgf_lightning.networks import AdditiveMLP

_PSEUDO_COUNT = 1.0
_MAX_STEP = 4.0  # The weights need time to follow.
_NARROWEST = 1e-10
_SCARCE = 0.25  # Of  noise share × weights / rows.
_LAYER_GROWTH = 1.3  # Or a layer would make up for pruned inputs, and overfit.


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


def relevant_prior(network: AdditiveMLP, layout: Layout, state: FilterState, rows: int) -> Prior:
    """One step, in a fit of `rows` rows.

    On precise data the rule prunes hidden weights before they have found their use. So for those it slows down
    with the error that fitting every weight would add.
    """
    (groups, kinds), (start, variance), belief = _weight_groups(network, layout), state.prior, state.belief
    step = stepped(groups, kinds, variance, (belief.mean - start).square(), belief.variance) / variance
    noise = state.noise.median.mean(1, keepdim=True) if state.noise.mean.numel() else torch.ones_like(start[:, :1])
    pace = (noise * network.num_weights / rows / _SCARCE).clamp(max=1)
    step = step.where(kinds[groups] < Kind.HIDDEN_INPUT, step**pace)
    step = step.where(kinds[groups] != Kind.LAYER, step.clamp(max=_LAYER_GROWTH))
    return Prior(start * step.clamp(max=1).sqrt(), variance * step)  # The drawn means shrink too.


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
