"""From the belief about rows' numbers z to what their targets say about the weights. Each row sees those before it.

Both methods stop before the first row that is surprising, or whose numbers are not sound, so that it can be
looked at by itself. Once that has been `checked`, they take it as it is.
"""

import math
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
from pgf_lightning.linalg import block_diagonal, diagonal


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
    center, total, cross_covariance, apply = projection
    (rows, outputs), (members, size, _) = y.shape, center.shape
    noise = (state.noise.median * units.target_variance).unsqueeze(1)
    if min(terms.powers) < 1:
        noise = noise / noise.new_tensor(terms.powers).view(-1, 1, 1)
    diagonal(total).view(members, rows, outputs).add_(noise)
    targets = units.standardize(y)
    root, whitened = whiten(total, torch.cat([cross_covariance, targets.view(-1, 1) - center], 2), terms.checked)
    gain, innovations = whitened.split_with_sizes([cross_covariance.shape[2], 1], 2)

    if rows == 1:
        forecast = center.mT, diagonal(total).unsqueeze(1).sub_(noise)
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
        return Conditioning(gain, innovations.mT, None, count, forecast)

    # The trace moves as a mean would whose targets were the parts of the innovations that are left afterwards.
    deviations = diagonal(root)[..., None]
    left = noise.repeat(1, count, 1).view(members, size, 1) / deviations.square()
    errors = deviations * left * innovations - apply(state.tuning.trace[..., None])[:, :size]
    lag = left * innovations - torch.linalg.solve_triangular(root, errors, upper=False)
    return Conditioning(gain, innovations.mT, None, count, forecast, (), Sensitivity(lag, 1 - left))


def by_progression(
    config: Filter, state: FilterState, projection: Projection, x: Tensor, y: Tensor, units: Units, terms: Terms
) -> Conditioning | None:
    """Progress row by row. After each, the later rows' numbers follow, as they would from the lifted belief."""
    center, covariance, table, apply = projection
    rows, size, weights = len(y), config.subspace.dimension, table.shape[2]
    noisy, results = units.with_noise(state.noise.median), []
    lags = [apply(state.tuning.trace[..., None])] if terms.tunes and state.tuning else []
    if rows > 1 or lags:  # For each row, its covariance with the weights and with the other rows, and its lag.
        table = torch.cat([table, covariance, *lags], 2)
    for row in range(rows):
        if rows > 1:
            covariance = table[:, :size, weights + row * size :][..., :size]
        own, target = center[:, :size], y[row : row + 1]
        root, gain = whiten(covariance, table[:, :size], terms.checked)
        draws = _draws(config, own, root.nan_to_num_(0.0, 0.0, 0.0), x[row : row + 1], state.updates + row)
        forecast = _forecast(config, own, covariance, samples := draws.first())
        alarm = None if terms.checked else own.add(gain[..., :1]).sum(1).mul_(0)  # NaN, unless both are sound.
        if alarm is not None and terms.watches:
            alarm += _surprise(config, state, forecast, target, units) / PREDICTIVE_SDS
        log_likelihood = partial(config.likelihood.log_prob, y=target, units=noisy)
        rule, limit = config.step_rule, config.max_steps_per_row
        if not (result := progress(samples, draws, log_likelihood, config.samples, rule, limit, terms.powers, alarm)):
            break
        shift, change, steps = result
        results.append((gain, shift, change, forecast, steps))
        if row + 1 < rows:
            later, moves = gain[..., weights + (row + 1) * size : weights + rows * size].mT, change.bmm(gain)
            if lags:
                moves[..., -1:] += shift.mT + change @ shift.mT
            center, table = center[:, size:].baddbmm(later, shift.mT), table[:, size:].baddbmm_(later, moves)
    if not results:
        return None
    gains, shifts, changes, each, progresses = zip(*results, strict=True)
    gain, shift = (torch.cat(gains, 1), torch.cat(shifts, 2)) if rows > 1 else (gains[0], shifts[0])
    lifted = gain[..., :weights], shift, block_diagonal(list(changes))
    sensitivity = Sensitivity(gain[..., -1:], 1.0) if lags else None
    return Conditioning(*lifted, len(results), join_forecasts(each), sum(progresses, ()), sensitivity)


def first_forecast(config: Filter, state: FilterState, projection: Projection, x: Tensor) -> Summary:
    """Of a projection of one row."""
    center, covariance, _, _ = projection
    if isinstance(config.subspace, OutputSpace):
        return _forecast(config, center, covariance, None)
    root, _ = whiten(covariance, center, singular=True)
    return _forecast(config, center, covariance, _draws(config, center, root, x, state.updates).first())


def _forecast(config: Filter, center: Tensor, covariance: Tensor, samples: Samples | None) -> Summary:
    if not isinstance(config.subspace, OutputSpace):
        assert samples is not None
        summary = config.likelihood.summarize(SampledOutputs(samples.outputs.transpose(0, 1)))
    elif isinstance(config.likelihood, LocationLikelihood):
        summary = config.likelihood.summarize(GaussianOutputs(center[..., 0], covariance))
    else:
        return GaussianOutputs(center.mT, covariance[:, None])
    return tuple(part[:, None] for part in summary)


def _draws(config: Filter, center: Tensor, root: Tensor, x: Tensor, updates: int) -> Draws:
    return Draws(config.samples, partial(config.subspace.evaluate, x=x), center, root, config.seed, updates)


def _surprise(config: Filter, state: FilterState, forecast: Summary, y: Tensor, units: Units) -> Tensor:
    """For each member and row, (M, n)."""
    return Innovation.of(forecast, y, units).surprise(state.noise.median[:, None], config.learns_noise).amax(2)


def _calm_rows(
    config: Filter, state: FilterState, innovations: Tensor, forecast: Summary, y: Tensor, units: Units, terms: Terms
) -> int:
    """How many come before the first that needs a closer look. This is a block's one wait for a GPU."""
    if terms.watches and not config.learns_noise:
        innovations = (
            _surprise(config, state, forecast, y, units).repeat_interleave(y.shape[1], 1) + 0 * innovations[..., 0]
        )
    sizes = torch.linalg.vector_norm(innovations, math.inf, 0).flatten().tolist()
    limit = PREDICTIVE_SDS if terms.watches else sys.float_info.max
    return next((index for index, size in enumerate(sizes) if not size <= limit), len(sizes)) // y.shape[1]
