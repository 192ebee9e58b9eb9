"""What rows say about the weights near the current mean, as one weighted least-squares problem.

Replay works with these: in information form, rows simply add up, and a large block costs one Cholesky factor.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.distributions.outputs import GaussianOutputs
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.innovation import Innovation
from pgf_lightning.filter.progression import Draws, Progress, progress
from pgf_lightning.filter.projection import whiten
from pgf_lightning.filter.state import FilterState
from pgf_lightning.likelihoods import Units
from pgf_lightning.likelihoods.discrete import ClassLikelihood
from pgf_lightning.linalg import plus_symmetric

_CHUNK_VALUES = 2**22


class Sites(NamedTuple):
    """The rows' log likelihood at m + δ is about  gradient · δ − ½ |root δ|²."""

    root: Tensor  # (M, n K, D)
    gradient: Tensor  # (M, D)
    innovation: Innovation | None
    progress: tuple[Progress, ...] = ()
    misfit: Tensor | float = 0.0  # (M, 1): for Gaussian noise, the squared errors over its variance.


def chunk_rows(config: Filter, members: int) -> int:
    """How many rows to pass to `sites` at once."""
    is_sampled = not (config.has_closed_form or config.takes_newton_steps)
    width = max(config.subspace.network.num_weights, config.samples.size if is_sampled else 0)
    return max(_CHUNK_VALUES // (members * config.subspace.dimension * width), 1)


def sites(config: Filter, state: FilterState, rows: Rows, units: Units, for_noise: bool) -> Sites:
    """For a belief in information form."""
    (mean, held, *_), likelihood, members = state.belief, config.likelihood, len(state.noise.mean)
    assert isinstance(held, Information)
    outputs, jacobian = config.subspace.network.linearize(mean, rows.x)
    outputs, units = outputs.view(members * rows.size, -1), units.at(rows.x).with_noise(state.noise.median)
    if config.takes_newton_steps:
        assert isinstance(likelihood, ClassLikelihood)
        slopes, roots = likelihood.newton_terms(outputs.view(members, rows.size, -1), rows.y)
        gradient, by_row = slopes.view(members, 1, -1).bmm(jacobian)[:, 0], jacobian.unflatten(1, (rows.size, -1))
        return Sites((by_row.mul_(roots) if roots.shape[2] == 1 else roots @ by_row).flatten(1, 2), gradient, None)
    innovation = None
    if for_noise or not config.has_closed_form:
        whitened = held.whiten(jacobian).reshape(*outputs.shape, -1)
        forecast = GaussianOutputs(outputs, whitened @ whitened.mT)
    if for_noise:
        summary = likelihood.summarize(forecast)
        innovation = Innovation.of(tuple(part.view(members, rows.size, -1) for part in summary), rows.y, units)
    if not config.has_closed_form:
        return _by_progression(config, state, forecast, jacobian, rows, units)._replace(innovation=innovation)
    weights = units.noise.rsqrt().expand(members, rows.size, -1).contiguous()
    errors = (units.standardize(rows.y) - outputs.view_as(weights)).mul_(weights)
    root = jacobian.mul_(weights.view(members, -1, 1))
    errors = errors.view(members, 1, -1)
    return Sites(root, errors.bmm(root)[:, 0], innovation, misfit=errors.square().sum(2))


def added(config: Filter, state: FilterState, rows: Rows, units: Units) -> FilterState:
    """After one Newton step on new rows. It gives no forecasts, and leaves the noise alone."""
    mean, precision = state.belief.mean, Information.of(state.belief.held).precision
    gradient, size = torch.zeros_like(mean), chunk_rows(config, len(mean))
    for start in range(0, rows.size, size):
        each = sites(config, state, rows.part(start, start + size), units, for_noise=False)
        precision, gradient = plus_symmetric(precision, each.root, each.root), gradient + each.gradient
    held = Information(precision)
    return state._replace(belief=Belief(mean + held.solve(gradient), held), updates=state.updates + rows.size)


def _by_progression(
    config: Filter, state: FilterState, forecast: GaussianOutputs, jacobian: Tensor, rows: Rows, units: Units
) -> Sites:
    """All rows progress at once, as members do. A site is the Gaussian factor that would have had the same effect."""
    members, size, count = len(jacobian), config.subspace.dimension, rows.size
    root, whitened = whiten(forecast.covariance, jacobian.view(members * count, size, -1), singular=True)
    evaluate = partial(config.subspace.evaluate, x=rows.x)
    draws = Draws(config.samples, evaluate, forecast.mean.unsqueeze(2), root, config.seed, state.updates)
    units = units._replace(noise=units.noise.expand(members, count, -1).flatten(0, 1)[:, None])
    log_likelihood = partial(config.likelihood.log_prob, y=rows.y.repeat(members, 1), units=units)
    rule, limit = config.step_rule, config.max_steps_per_row
    result = progress(draws.first(), draws, log_likelihood, config.samples, rule, limit, [1.0] * (members * count))
    assert result is not None
    shift, change, steps = result
    values, vectors = torch.linalg.eigh(change)
    # Many rows that each widen the belief a little could leave no Gaussian at all.
    precisions = values.clamp_(max=0).add_(1).clamp_(min=1e-12).reciprocal_()
    steps = tuple(each for row in range(count) for each in steps[row::count])
    whitened = (vectors.mT @ whitened).view_as(jacobian)
    gradient = (shift.mT.bmm(vectors)[:, 0] * precisions).view(members, 1, -1).bmm(whitened)[:, 0]
    return Sites(whitened.mul_(precisions.sub_(1).sqrt_().view(members, -1, 1)), gradient, None, steps)
