"""What rows say about the weights near the current mean, as one weighted least-squares problem.

Replay works with these: in information form, rows simply add up, and a large block costs one Cholesky factor.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.distributions.outputs import GaussianOutputs
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.gate import Innovation
from pgf_lightning.filter.progression import Draws, Progress, progress
from pgf_lightning.filter.projection import whiten
from pgf_lightning.filter.state import FilterState
from pgf_lightning.likelihoods import LocationLikelihood, Units

_CHUNK_VALUES = 2**22


class Sites(NamedTuple):
    """The rows' log likelihood at m + δ is about  gradient · δ − ½ |root δ|²."""

    root: Tensor  # (M, n K, D)
    gradient: Tensor  # (M, D)
    innovation: Innovation | None  # With gated rows clipped.
    progress: tuple[Progress, ...] = ()


def chunk_rows(config: Filter, members: int) -> int:
    """How many rows to pass to `sites` at once."""
    width = max(config.subspace.network.num_weights, 0 if config.has_closed_form else config.samples.size)
    return max(_CHUNK_VALUES // (members * config.subspace.dimension * width), 1)


def sites(config: Filter, state: FilterState, rows: Rows, units: Units, gate: Tensor | None, for_noise: bool) -> Sites:
    """Of rows that the belief has seen before. Only those marked in `gate` (n,) may be gated."""
    (mean, held, *_), likelihood, members = state.belief, config.likelihood, len(state.noise.mean)
    assert isinstance(held, Information)
    outputs, jacobian = config.subspace.network.linearize(mean, rows.x)
    outputs, units = outputs.view(members * rows.size, -1), units.with_noise(state.noise.median)
    innovation, powers = None, outputs.new_ones(members, rows.size)
    if for_noise or gate is not None or not config.has_closed_form:
        whitened = held.whiten(jacobian).reshape(*outputs.shape, -1)
        forecast = GaussianOutputs(outputs, whitened @ whitened.mT)
    if isinstance(likelihood, LocationLikelihood) and (for_noise or gate is not None):
        median, summary = state.noise.median[:, None], likelihood.summarize(forecast)
        innovation = Innovation.of(tuple(part.view(members, rows.size, -1) for part in summary), rows.y, units)
        if gate is not None:
            gated = innovation.is_outlier(median) & gate[:, None]
            innovation, powers = innovation.clipped(median, gated), innovation.power(median, gated)
    if not config.has_closed_form:
        return _by_progression(config, state, forecast, jacobian, rows, units, powers)._replace(innovation=innovation)
    weights = (powers[..., None] / units.noise).sqrt_()
    errors = (units.standardize(rows.y) - outputs.view_as(weights)).mul_(weights)
    root = jacobian.mul_(weights.view(members, -1, 1))
    return Sites(root, errors.view(members, 1, -1).bmm(root)[:, 0], innovation)


def _by_progression(
    config: Filter,
    state: FilterState,
    forecast: GaussianOutputs,
    jacobian: Tensor,
    rows: Rows,
    units: Units,
    powers: Tensor,
) -> Sites:
    """All rows progress at once, as members do. A site is the Gaussian factor that would have had the same effect."""
    members, size, count = len(jacobian), config.subspace.dimension, rows.size
    root, whitened = whiten(forecast.covariance, jacobian.view(members * count, size, -1), singular=True)
    evaluate = partial(config.subspace.evaluate, x=rows.x)
    draws = Draws(config.samples, evaluate, forecast.mean.unsqueeze(2), root, config.seed, state.updates)
    units = units._replace(noise=units.noise.expand(members, count, -1).flatten(0, 1)[:, None])
    log_likelihood = partial(config.likelihood.log_prob, y=rows.y.repeat(members, 1), units=units)
    rule, limit = config.step_rule, config.max_steps_per_row
    result = progress(draws.first(), draws, log_likelihood, config.samples, rule, limit, powers.flatten().tolist())
    assert result is not None
    shift, change, steps = result
    values, vectors = torch.linalg.eigh(change)
    # Many rows that each widen the belief a little could leave no Gaussian at all.
    precisions = values.clamp_(max=0).add_(1).clamp_(min=1e-12).reciprocal_()
    steps = tuple(each for row in range(count) for each in steps[row::count])
    whitened = (vectors.mT @ whitened).view_as(jacobian)
    gradient = (shift.mT.bmm(vectors)[:, 0] * precisions).view(members, 1, -1).bmm(whitened)[:, 0]
    return Sites(whitened.mul_(precisions.sub_(1).sqrt_().view(members, -1, 1)), gradient, None, steps)
