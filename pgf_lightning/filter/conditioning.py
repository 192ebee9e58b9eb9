"""From the belief about rows' numbers z to what their targets say about the weights. Each row sees those before it.

Both methods stop before the first row that is surprising, or whose numbers are not sound, so that it can be
looked at by itself. Once that has been `checked`, they take it as it is.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.distributions.outputs import GaussianOutputs, SampledOutputs
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift_tuning import Sensitivity
from pgf_lightning.filter.gate import PREDICTIVE_SDS, Innovation
from pgf_lightning.filter.progression import Draws, Progress, Samples, progress
from pgf_lightning.filter.projection import Projection, whiten
from pgf_lightning.filter.state import FilterState, join_forecasts
from pgf_lightning.filter.subspaces import OutputSpace
from pgf_lightning.likelihoods import LocationLikelihood, Summary, Units
from pgf_lightning.linalg import diagonal


class Terms(NamedTuple):
    """How to absorb rows."""

    powers: Sequence[float]  # Of the likelihood, for each member: below 1 for an outlier, and in damped replay.
    watches: bool  # Whether to stop at a surprising row.
    tunes: bool = False  # Whether to find the `Sensitivity` to the process noise.
    checked: bool = False


class Conditioning(NamedTuple):
    """The arguments of `Belief.lift` for the first `size` rows, and what happened."""

    gain: Tensor
    shift: Tensor
    change: Tensor | None
    size: int
    forecast: Summary
    progress: tuple[Progress, ...] = ()
    sensitivity: Sensitivity | None = None


def in_closed_form(
    config: Filter, state: FilterState, projection: Projection, x: Tensor, y: Tensor, units: Units, terms: Terms
) -> Conditioning | None:
    """For Gaussian noise on linearised outputs: one Kalman update, which is right even 30 sd from the forecast.

    With S = J C Jᵀ + R = L Lᵀ, the i-th entry of L⁻¹ (y − ŷ) is row i's innovation, given the rows before it.
    """
    center, covariance, cross_covariance, apply = projection
    (rows, outputs), (members, size, _) = y.shape, center.shape
    noise = (state.noise.median * units.target_variance).unsqueeze(1)
    if min(terms.powers) < 1:
        noise = noise / noise.new_tensor(terms.powers).view(-1, 1, 1)
    targets = units.standardize(y)
    if size == 1:  # A row with one target needs no reshaping.
        total, errors = covariance + noise, targets - center
    else:
        total, errors = covariance + noise.repeat(1, rows, 1).flatten(1).diag_embed(), targets.view(-1, 1) - center
    total.add_(covariance, alpha=0)  # An infinite variance must become NaN, or its row would look calm.
    root, gain, innovations = whiten(total, cross_covariance, errors, singular=terms.checked)

    if rows == 1:
        forecast = (center, covariance) if size == 1 else (center.mT, diagonal(covariance).unsqueeze(1))
    else:
        own = root.unflatten(2, y.shape).unflatten(1, y.shape).diagonal(0, 1, 3).movedim(3, 1)  # Each row's part of L.
        residuals = (own * innovations.reshape(members, rows, 1, outputs)).sum(3)
        forecast = targets - residuals, own.square().sum(3).sub_(noise)
    count = rows if terms.checked else _calm_rows(config, state, innovations, forecast, y, units, terms)
    if not count:
        return None
    if count < rows:
        size, forecast = count * outputs, (forecast[0][:, :count], forecast[1][:, :count])
        root, gain, innovations = root[:, :size, :size], gain[:, :size], innovations[:, :size]
    if not (terms.tunes and state.tuning):
        return Conditioning(gain, innovations, None, count, forecast)

    # The trace moves as a mean would whose targets were the parts of the innovations that are left afterwards.
    deviations = diagonal(root)[..., None]
    left = noise.repeat(1, count, 1).view(members, size, 1) / deviations.square()
    errors = deviations * left * innovations - apply(state.tuning.trace[..., None])[:, :size]
    lag = left * innovations - torch.linalg.solve_triangular(root, errors, upper=False)
    return Conditioning(gain, innovations, None, count, forecast, (), Sensitivity(lag, 1 - left))


def by_progression(
    config: Filter, state: FilterState, projection: Projection, x: Tensor, y: Tensor, units: Units, terms: Terms
) -> Conditioning | None:
    """Progress row by row, among the rows' own numbers. The weights come into it only at the end."""
    center, covariance, cross_covariance, apply = projection
    lags = [apply(state.tuning.trace[..., None])] if terms.tunes and state.tuning else []
    if y.shape[0] == 1:
        root, gain, *lags = whiten(covariance, cross_covariance, *lags, singular=terms.checked)
        row = _progress_row(config, state, center, covariance, root, x, y, units, terms)
        sensitivity = Sensitivity(lags[0], 1.0) if lags else None
        return row and Conditioning(gain, row.shift, row.change, 1, row.forecast, row.progress, sensitivity)

    # Block elimination, as in Cholesky's method. `factor` gathers the triangle T with T G = Cov(z, θ).
    size, done, whitened_lags = config.subspace.dimension, list[_Row](), []
    table, factor = torch.cat([covariance, *lags], 2), torch.zeros_like(covariance)
    for index, start in enumerate(range(0, center.shape[1], size)):
        own, later, rows = slice(start, start + size), slice(start + size, center.shape[1]), slice(index, index + 1)
        root, gain = whiten(table[:, own, own], table[:, own, later.start :])
        earlier = state._replace(updates=state.updates + index)
        row = _progress_row(config, earlier, center[:, own], table[:, own, own], root, x[rows], y[rows], units, terms)
        if not row:
            break
        done.append(row)
        links, moves = gain[..., : later.stop - later.start].mT, row.change.bmm(gain)
        if lags:
            whitened_lags.append(gain[..., -1:])
            moves[..., -1:] += row.shift + row.change @ row.shift
        factor[:, own, own], factor[:, later, own] = root, links.bmm(-row.change)
        center[:, later].baddbmm_(links, row.shift)
        table[:, later, later.start :].baddbmm_(links, moves)
    if not done:
        return None
    shifts, changes, forecasts, progresses = zip(*done, strict=True)
    kept = size * len(done)
    gain = torch.linalg.solve_triangular(factor[:, :kept, :kept], cross_covariance[:, :kept], upper=False)
    sensitivity = Sensitivity(torch.cat(whitened_lags, 1), 1.0) if lags else None
    lifted = gain, torch.cat(shifts, 1), torch.cat(changes, 1)
    return Conditioning(*lifted, len(done), join_forecasts(forecasts), sum(progresses, ()), sensitivity)


class _Row(NamedTuple):
    shift: Tensor
    change: Tensor
    forecast: Summary
    progress: tuple[Progress, ...]


def _progress_row(
    config: Filter,
    state: FilterState,
    center: Tensor,
    covariance: Tensor,
    root: Tensor,
    x: Tensor,
    y: Tensor,
    units: Units,
    terms: Terms,
) -> _Row | None:
    pivot = root[:, :1, :1]
    alarm = None if terms.checked else pivot.addcdiv(center, pivot).sum(1, True).mul_(0)  # NaN unless all is sound.
    draws = _draws(config, center, root.nan_to_num(0.0, 0.0, 0.0), x, state.updates)
    forecast = _forecast(config, center, covariance, samples := draws.first())
    if alarm is not None and terms.watches:
        alarm.add_(_surprise(config, state, forecast, y, units), alpha=1 / PREDICTIVE_SDS)
    noisy = units.with_noise(state.noise.median) if state.noise.mean.numel() else units
    log_likelihood, limit = partial(config.likelihood.log_prob, y=y, units=noisy), config.max_steps_per_row
    result = progress(samples, draws, log_likelihood, config.samples, config.step_rule, limit, terms.powers, alarm)
    return result and _Row(result[0], result[1], forecast, result[2])


def first_forecast(config: Filter, state: FilterState, projection: Projection, x: Tensor) -> Summary:
    """Of a projection of one row."""
    center, covariance, _, _ = projection
    if isinstance(config.subspace, OutputSpace):
        return _forecast(config, center, covariance, None)
    (root,) = whiten(covariance, singular=True)
    return _forecast(config, center, covariance, _draws(config, center, root, x, state.updates).first())


def _forecast(config: Filter, center: Tensor, covariance: Tensor, samples: Samples | None) -> Summary:
    if not isinstance(config.subspace, OutputSpace):
        assert samples is not None
        summary = config.likelihood.summarize(SampledOutputs(samples.outputs.transpose(0, 1)))
    elif isinstance(config.likelihood, LocationLikelihood):
        summary = config.likelihood.summarize(GaussianOutputs(center.squeeze(2), covariance))
    else:
        return GaussianOutputs(center.mT, covariance.unsqueeze(1))
    return tuple(part.unsqueeze(1) for part in summary)


def _draws(config: Filter, center: Tensor, root: Tensor, x: Tensor, updates: int) -> Draws:
    return Draws(config.samples, partial(config.subspace.evaluate, x=x), center, root, config.seed, updates)


def _surprise(config: Filter, state: FilterState, forecast: Summary, y: Tensor, units: Units) -> Tensor:
    """For each member and row, (M, n, 1)."""
    surprise = Innovation.of(forecast, y, units).surprise(state.noise.median.unsqueeze(1), config.learns_noise)
    return surprise if y.shape[1] == 1 else surprise.amax(2, keepdim=True)


def _calm_rows(
    config: Filter, state: FilterState, innovations: Tensor, forecast: Summary, y: Tensor, units: Units, terms: Terms
) -> int:
    """How many come before the first that needs a closer look. This is a block's one wait for a GPU."""
    if terms.watches and not config.learns_noise:
        innovations = _surprise(config, state, forecast, y, units).repeat_interleave(y.shape[1], 1) + 0 * innovations
    sizes = (innovations if innovations.shape[0] == 1 else innovations.abs().amax(0)).flatten().tolist()
    limit = PREDICTIVE_SDS if terms.watches else sys.float_info.max
    return next((index for index, size in enumerate(sizes) if not abs(size) <= limit), len(sizes)) // y.shape[1]
