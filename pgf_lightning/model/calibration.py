"""What remembered rows say about the noise. In a linearised model, leaving a row out costs nothing."""

from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from pgf_lightning.distributions import GaussianPrediction
from pgf_lightning.distributions.warped import NORMAL_KNOTS, ResidualShape, WarpedPrediction
from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.sites import chunk_rows
from pgf_lightning.likelihoods import LocationLikelihood
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.errors import from_stuck_source, residuals
from pgf_lightning.model.stacking import stacked, with_weights_for_labels
from pgf_lightning.model.state import ModelState

_LEAST_ROWS = 16
_LEVERED_ROWS, _SHAPED_ROWS = (
    256,
    1024,
)  # A row's leverage costs as much as absorbing it, so the others get the mean of these.
_MOST_LEVERAGE = 0.9
_PIECE_ROWS = 10.0  # With so many rows in it, a piece of the shape is trusted as much as the prior's.
_FREEDOM = 7  # Of the prior's Student-t.
_PRIOR_QUANTILES = special.stdtrit(_FREEDOM, special.ndtr(NORMAL_KNOTS)) * (1 - 2 / _FREEDOM) ** 0.5
_LEAST_SLOPE, _LEAST_SCALE = 0.02, 0.1
_MOST_GAIN = 3.0
_OPTIMISM, _SELECTION = 0.5, 0.9


class _Residuals(NamedTuple):
    """Of n rows that the belief holds, on the standardised warped scale."""

    x: Tensor  # The network's inputs.
    y: Tensor  # In the data's units.
    errors: Tensor  # (M, n, T)
    leverage: Tensor  # (M, n, T)
    noise: Tensor  # (M, n, T)


def calibrated(assembly: Assembly, state: ModelState) -> ModelState:
    """What only predictions use. It follows each anchor."""
    state = with_weights_for_labels(assembly, _with_residual_shape(assembly, state))
    return with_noise_correlation(assembly, state)


def with_fitted_noise(assembly: Assembly, state: ModelState) -> ModelState:
    """With the profile and the level that the residuals show."""
    if not ((response := state.encoding.response) and (found := _residuals(assembly, state, _LEVERED_ROWS))):
        return state
    squares = found.errors.square() / (1 - found.leverage)
    profile, _ = response.profile.fitted(found.x, squares.mean(0))
    level = (squares / profile(found.x)).mean(1)[assembly.members.start : assembly.members.stop]
    noise = state.filter.noise.at_level(level, len(found.y))
    encoding = state.encoding._replace(response=response._replace(profile=profile))
    return state._replace(encoding=encoding, filter=state.filter._replace(noise=noise))


def _with_residual_shape(assembly: Assembly, state: ModelState) -> ModelState:
    """The one under which each row would have been predicted best without it, and the members' weights likewise."""
    if not ((response := state.encoding.response) and (found := _residuals(assembly, state, _SHAPED_ROWS))):
        return state
    # The linearisation point was fitted to the same rows too.
    errors = found.errors / (1 - found.leverage) / (1 - found.leverage.mean(1, keepdim=True)) ** _OPTIMISM
    epistemic, variance = found.noise * found.leverage / (1 - found.leverage), found.noise / (1 - found.leverage)
    weights = stacked(-(variance.log() + errors.square() / variance).sum(2) / 2)
    pooled = torch.tensordot(weights, errors, 1)
    epistemic, noise = (
        torch.tensordot(weights, each, 1) for each in (epistemic + (errors - pooled).square(), found.noise)
    )
    shape = ResidualShape.gaussian(response.center)
    # So were the prior, the effects and the noise's profile, each with about one number for every hidden input.
    widening = 1 + _SELECTION * len(response.profile.inputs) / state.counters.rows
    shape = shape._replace(quantiles=widening * _quantiles(pooled / (epistemic + noise).sqrt()))

    center, variance = response.warp(found.y) - response.std * pooled, response.std.square()
    latent = GaussianPrediction(center, variance * epistemic, variance * noise)
    gain = found.y.mean(0) / WarpedPrediction(latent, response.warp, shape).mean.mean(0)
    gain = gain.nan_to_num(1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN).where(response.warp.floor == 0, 1.0)
    response = response._replace(shape=shape._replace(gain=gain))
    return state._replace(encoding=state.encoding._replace(response=response, member_weights=weights))


def with_noise_correlation(assembly: Assembly, state: ModelState) -> ModelState:
    """Between several targets, from the latest rows. Each target adds one imaginary row without any."""
    rows = state.memory.rows.part(max(state.memory.rows.size - _SHAPED_ROWS, 0))
    if rows.y.shape[1] == 1 or not isinstance(assembly.likelihood, LocationLikelihood):
        return state
    if (rows := rows.without(state.encoding.gate.excludes(rows))).size < _LEAST_ROWS:
        return state
    errors = assembly.of_all_members(residuals(assembly, state, rows).cpu()).mean(0).to(rows.y)
    errors = errors / errors.square().mean(0).sqrt().clamp(min=1e-150)
    correlation = (errors.T @ errors / sum(errors.shape)).fill_diagonal_(1)
    return state._replace(encoding=state.encoding._replace(noise_correlation=correlation))


def _quantiles(errors: Tensor) -> Tensor:
    """(T, Q), of standardised errors (n, T). A piece that few of them fall into keeps about a Student-t's slope."""
    knots = errors.new_tensor(NORMAL_KNOTS)
    levels, middle = torch.special.ndtr(knots), len(knots) // 2
    found, counts = errors.quantile(levels, dim=0).T, len(errors) * levels.diff()
    prior = errors.square().mean(0).sqrt().clamp(min=_LEAST_SCALE)[:, None] * errors.new_tensor(_PRIOR_QUANTILES).diff()
    rises = prior.lerp(found.diff(), counts / (counts + _PIECE_ROWS)).maximum(_LEAST_SLOPE * prior)
    rises[:, [0, -1]] = rises.maximum(prior)[:, [0, -1]]  # These go on beyond all rows.
    heights = torch.nn.functional.pad(rises.cumsum(1), (1, 0))
    return heights + (found - heights)[:, middle, None]


def _residuals(assembly: Assembly, state: ModelState, levered: int) -> _Residuals | None:
    """Of all members. The first `levered` rows get their own leverage."""
    state = state.gathered()
    rows, config, after = state.memory.rows, assembly.filter(state), state.filter
    x, y = state.admitted(rows.without(rows.y.new_tensor(from_stuck_source(assembly, state), dtype=torch.bool)))
    if len(y) < _LEAST_ROWS:
        return None
    network, held, units = config.subspace.network, Information.of(after.belief.held), assembly.units(state)
    noise = units.at(x).with_noise(after.noise.median).noise
    errors = units.standardize(y) - network.extrapolate(after.point, after.belief.mean, x)
    parts = x[:levered].split(chunk_rows(config, len(noise)))
    variances = torch.cat([held.whiten(network.linearize(after.point, part)[1]).square().sum(2) for part in parts], 1)
    own = (variances.view(len(noise), -1, y.shape[1]) / noise[:, :levered]).clamp(max=_MOST_LEVERAGE)
    leverage = torch.cat([own, own.mean(1, keepdim=True).expand(-1, len(y) - own.shape[1], -1)], 1)
    found = assembly.of_all_members(torch.stack([errors, leverage, noise], 1).cpu()).to(y.device)
    return _Residuals(x, y, *found.unbind(1))
