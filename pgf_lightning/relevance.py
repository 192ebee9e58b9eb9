"""Learning the prior during replay: how much each input, hidden unit and layer matters.

A fixed prior that suits precise, plentiful data is far too wide for scarce or noisy data. There the
prior's means go to zero and its variances follow the evidence, by MacKay's fixed point

    variance of a group  ←  |its weights|² / the number of them that the data determines.

On precise data the same rule prunes too early, so it fades out as the data become plentiful.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief, Prior
from pgf_lightning.networks import MLP

# Bounds on  noise share × weights / rows,  the error that fitting every weight would add.
_PLENTIFUL, _SCARCE = 0.06, 0.085
_MAX_STEP = 4.0
_LAYER_CAUTION = 2.0
_NARROWEST, _WIDEST = 1e-6, 30.0  # Relative to the starting prior.
_REGROWTH = 32.0


def learn_prior(network: MLP, start: Prior, current: Prior, belief: Belief, noise: float, rows: int) -> Prior:
    """One step from the `current` prior. `noise` is its share of the targets' variance."""
    scarcity = math.log(noise * network.num_weights / rows / _PLENTIFUL) / math.log(_SCARCE / _PLENTIFUL)
    if scarcity <= 0:
        return start
    strength = min(scarcity, 1.0)
    used = (belief.mean - current.mean).square() / current.variance
    determined = (1 - belief.covariance.diagonal() / current.variance).clamp(min=0)
    relative = current.variance / start.variance
    step = _step(network, torch.stack([used, determined]), relative, caution=60 * min(noise, 1.0) ** 3 + 0.02)
    relative = (relative * step).clamp(_NARROWEST, _WIDEST) ** strength
    # A trace of the drawn means stays, so that pruned units remain distinct and can come back.
    return Prior(start.mean * relative.sqrt().clamp(max=1) * (1 - 0.95 * strength), start.variance * relative)


def regrow_prior(start: Prior, current: Prior) -> Prior:
    """For each doubling of the rows after the fit: what was pruned for want of data may matter now."""
    return Prior(current.mean, (_REGROWTH * current.variance).minimum(start.variance).maximum(current.variance))


def _step(network: MLP, evidence: Tensor, relative: Tensor, caution: float) -> Tensor:
    """The factor for each weight's variance. `evidence` is (2, D): squared size, and how determined it is.

    Single inputs and units also get `caution` imaginary weights that ask to be treated like the others.
    """

    def factor(sums: Tensor, pull: Tensor | float = 1.0, weight: float = _LAYER_CAUTION) -> Tensor:
        return ((sums[0] + weight * pull) / (sums[1] + weight)).clamp(1 / _MAX_STEP, _MAX_STEP)

    step = torch.ones_like(relative)
    steps, layers = network.layers(step), network.layers(evidence)

    inputs, scales = layers[0][..., :-1].sum(1), network.layers(relative.log())[0][:, :-1].mean(0).exp()
    shared = ((inputs[0] * scales).sum() + _LAYER_CAUTION * scales.mean()) / (inputs[1].sum() + _LAYER_CAUTION)
    steps[0][:, :-1] *= factor(inputs, (shared / scales) ** min(1.0, caution), caution / 20)
    steps[0][:, -1] *= factor(layers[0][..., -1].sum(1))

    for index, (incoming, outgoing) in enumerate(pairwise(layers)):
        units = incoming.shape[1]
        each = incoming.sum(2) + outgoing[..., :units].sum(1)
        overall = factor(each.sum(1))
        unit_step = factor(each, overall, caution) / overall
        steps[index] *= unit_step.unsqueeze(1)
        steps[index + 1][:, :units] *= unit_step * factor(outgoing[..., :units].sum((1, 2)))

    skipped = slice(layers[-2].shape[1], -1)
    steps[-1][:, skipped] *= factor(layers[-1][..., skipped].sum((1, 2)))
    return step
