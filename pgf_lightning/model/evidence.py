"""When further passes have stopped paying."""

import math

import torch

from pgf_lightning.filter.covariances import Information
from pgf_lightning.linalg import diagonal
from pgf_lightning.model.information_replay import in_information_form
from pgf_lightning.model.learner import Learner

_LEAST_RISE = 0.001  # Nats for each row, in one pass.
_LEAST_PASSES = 3  # Before that, the prior has hardly begun to move.


def log_evidence(learner: Learner) -> float:
    """Laplace's approximation for each row, up to a constant. The remembered rows stand for all.

    It is NaN unless an additive model is some passes into its first fit.
    """
    state, config, fit = learner.current, learner.filter, learner.fit
    is_replaying = fit and not (fit.base or fit.skips_replay) and fit.absorbed >= _LEAST_PASSES * fit.size > 0
    if not (fit and is_replaying and state.encoding.layout and state.memory.rows.size):
        return math.nan
    with torch.inference_mode():
        (mean, held, *_), prior, noise, *_ = in_information_form(state).filter
        x, y = state.admitted(state.memory.rows)
        units, members = learner.assembly.units(state).at(x).with_noise(noise.median), len(mean)
        units = units._replace(noise=units.noise.expand(members, len(y), -1).flatten(0, 1)[:, None])
        outputs = config.subspace.network.extrapolate(mean, mean, x).flatten(0, 1)[:, None]
        value = config.likelihood.log_prob(outputs, y.repeat(members, 1), units).mean()
        value -= units.noise.log().sum(2).mean() / 2 * config.likelihood.has_noise_level
        cost = (mean - prior.mean).square() / prior.variance + prior.variance.log()
        cost += 2 * diagonal(Information.of(held).root).log()
        return (value - cost.sum(1).mean() / (2 * fit.size)).item()


def has_stalled(before: float, after: float) -> bool:
    """Of the `log_evidence` after two passes in a row."""
    return abs(after - before) < _LEAST_RISE
