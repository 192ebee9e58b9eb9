"""Conditioning on rows where no samples are needed."""

import sys

import torch
from torch import Tensor

from pgf_lightning.filter.conditioning import Conditioning, Terms
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift_tuning import Sensitivity
from pgf_lightning.filter.innovation import SURPRISING_SDS
from pgf_lightning.filter.projection import Projection, whiten
from pgf_lightning.filter.state import FilterState
from pgf_lightning.likelihoods import Units
from pgf_lightning.linalg import diagonal


def in_closed_form(
    config: Filter, state: FilterState, projection: Projection, x: Tensor, y: Tensor, units: Units, terms: Terms
) -> Conditioning | None:
    """For Gaussian noise on linearised outputs: one Kalman update, which is right even 30 sd from the forecast.

    With S = J C Jᵀ + R = L Lᵀ, the i-th entry of L⁻¹ (y − ŷ) is row i's innovation, given the rows before it.
    """
    center, covariance, cross_covariance, apply = projection
    (rows, outputs), (members, size, _) = y.shape, center.shape
    noise = units.noise_of(state.noise.median)
    if min(terms.powers) < 1:
        noise = noise / noise.new_tensor(terms.powers).view(-1, 1, 1)
    targets = units.standardize(y)
    if size == 1:  # A row with one target needs no reshaping.
        total, errors = covariance + noise, targets - center
    else:
        total, errors = covariance + noise.expand(-1, rows, -1).flatten(1).diag_embed(), targets.view(-1, 1) - center
    total.add_(covariance, alpha=0)  # An infinite variance must become NaN, or its row would look calm.
    root, gain, innovations = whiten(total, cross_covariance, errors, singular=terms.checked)

    if rows == 1:
        forecast = (center, covariance) if size == 1 else (center.mT, diagonal(covariance).unsqueeze(1))
    else:
        own = root.unflatten(2, y.shape).unflatten(1, y.shape).diagonal(0, 1, 3).movedim(3, 1)  # Each row's part of L.
        residuals = (own * innovations.reshape(members, rows, 1, outputs)).sum(3)
        forecast = targets - residuals, own.square().sum(3).sub_(noise)
    count = rows if terms.checked else _calm_rows(innovations, outputs, terms)
    if not count:
        return None
    if count < rows:
        size, forecast = count * outputs, (forecast[0][:, :count], forecast[1][:, :count])
        root, gain, innovations = root[:, :size, :size], gain[:, :size], innovations[:, :size]
    if not (terms.tunes and state.tuning):
        return Conditioning(gain, innovations, None, count, forecast)

    # The trace moves as a mean would whose targets were the parts of the innovations that are left afterwards.
    deviations = diagonal(root)[..., None]
    left = noise.expand(-1, rows, -1)[:, :count].reshape(members, size, 1) / deviations.square()
    errors = deviations * left * innovations - apply(state.tuning.trace[..., None])[:, :size]
    lag = left * innovations - torch.linalg.solve_triangular(root, errors, upper=False)
    return Conditioning(gain, innovations, None, count, forecast, (), Sensitivity(lag, 1 - left))


def _calm_rows(innovations: Tensor, outputs: int, terms: Terms) -> int:
    """How many come before the first that needs a closer look. This is a block's one wait for a GPU."""
    sizes = (innovations if innovations.shape[0] == 1 else innovations.abs().amax(0)).flatten().tolist()
    limit = SURPRISING_SDS if terms.watches else sys.float_info.max
    return next((index for index, size in enumerate(sizes) if not abs(size) <= limit), len(sizes)) // outputs
