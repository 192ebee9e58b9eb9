"""When further passes have stopped paying."""

import math

import torch

from pgf_lightning.filter.covariances import Information
from pgf_lightning.linalg import diagonal
from pgf_lightning.model.information_replay import in_information_form
from pgf_lightning.model.learner import Learner

_LEAST_RISE = 0.001  # Nats for each row, in one pass.


def log_evidence(learner: Learner) -> float:
    """Laplace's approximation for each row, up to a constant. NaN unless an additive model is replaying its first fit.

    The remembered rows stand for all.
    """
    state, config = learner.current, learner.filter
    if not (state.encoding.layout and state.fit and state.fit.replaying and state.memory.rows.size) or state.fit.base:
        return math.nan
    if state.fit.skips_replay:
        return math.nan
    with torch.inference_mode():
        (mean, held, *_), prior, noise, *_ = in_information_form(state).filter
        x, y = state.admitted(state.memory.rows)
        units, members = learner.assembly.units(state).at(x).with_noise(noise.median), len(mean)
        units = units._replace(noise=units.noise.expand(members, len(y), -1).flatten(0, 1)[:, None])
        outputs = config.subspace.network.extrapolate(mean, mean, x).flatten(0, 1)[:, None]
        fit = config.likelihood.log_prob(outputs, y.repeat(members, 1), units).mean()
        fit -= units.noise.log().sum(2).mean() / 2 * config.likelihood.has_noise_level
        cost = (mean - prior.mean).square() / prior.variance + prior.variance.log()
        cost += 2 * diagonal(Information.of(held).root).log()
        return (fit - cost.sum(1).mean() / (2 * state.fit.size)).item()


def has_stalled(before: float, after: float) -> bool:
    """Of the `log_evidence` after two passes in a row."""
    return abs(after - before) < _LEAST_RISE
