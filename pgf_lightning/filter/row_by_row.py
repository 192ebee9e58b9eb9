"""Conditioning on rows by a progression for each."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.distributions.outputs import GaussianOutputs, SampledOutputs
from pgf_lightning.filter.conditioning import Conditioning, Terms
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift_tuning import Sensitivity
from pgf_lightning.filter.innovation import SURPRISING_SDS, Innovation
from pgf_lightning.filter.progression import Draws, Progress, Samples, progress
from pgf_lightning.filter.projection import Projection, whiten
from pgf_lightning.filter.state import FilterState, join_forecasts
from pgf_lightning.filter.subspaces import OutputSpace
from pgf_lightning.likelihoods import LocationLikelihood, Summary, Units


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
        sizes = Innovation.of(forecast, y, units).surprise(state.noise.median.unsqueeze(1))
        alarm.add_(sizes if y.shape[1] == 1 else sizes.amax(2, keepdim=True), alpha=1 / SURPRISING_SDS)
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
