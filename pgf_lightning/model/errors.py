"""How well a model fits rows, by one measure for every likelihood and subspace."""

import numpy as np
import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import OutputSpace
from pgf_lightning.filter.predictor import Predictor
from pgf_lightning.likelihoods import LocationLikelihood
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.memory import LATEST_ROWS
from pgf_lightning.model.state import ModelState

_CHUNK_VALUES = 2**22
_PROBE_ROWS = 256


def measured(assembly: Assembly, state: ModelState) -> tuple[ModelState, np.ndarray, np.ndarray]:
    """Record the errors that are not yet known. Also returns a sample's places, and its and the latest rows' errors."""
    memory = state.memory
    admitted = ~state.encoding.gate.excludes(memory.rows).cpu().numpy()
    lots = np.where(admitted, memory.lots(assembly.settings.seed), np.inf)
    probe = np.argpartition(lots, _PROBE_ROWS)[:_PROBE_ROWS] if len(lots) > _PROBE_ROWS else np.arange(len(lots))
    unknown, errors = np.isnan(memory.errors), np.full(len(lots), np.nan)
    wanted = unknown.copy()
    wanted[probe] = wanted[-LATEST_ROWS:] = True
    if len(index := np.flatnonzero(wanted & admitted)):
        errors[index] = squared_errors(assembly, state, memory.rows.take(index))
    memory = memory._replace(errors=np.where(unknown, errors, memory.errors))
    return state._replace(memory=memory), np.sort(probe[admitted[probe]]), errors


def squared_errors(assembly: Assembly, state: ModelState, rows: Rows, judge: ModelState | None = None) -> np.ndarray:
    """For classes, the Brier score. Unlike a density, it does not reward a model for finding rows with less noise."""
    return assembly.of_all_members(residuals(assembly, state, rows, judge).square_().sum(2).cpu()).mean(0).numpy()


def residuals(assembly: Assembly, state: ModelState, rows: Rows, judge: ModelState | None = None) -> Tensor:
    """Of each member's predictions (M, n, ·), on the scale of the `judge`: by default the model's."""
    config, units, inputs = assembly.filter(state), assembly.units(state), state.network_inputs(rows.x)
    network, weights = config.subspace.network, state.filter.belief.mean
    if isinstance(config.subspace, OutputSpace):
        parts = inputs.split(max(_CHUNK_VALUES // (len(weights) * network.width), 1))
        outputs = [network.extrapolate(state.filter.point, weights, part) for part in parts]
        means = config.likelihood.mean(torch.cat(outputs, 1), units)
    else:  # A sampled network at its mean weights is far from its mean prediction.
        means = Predictor(config, state.filter, units).predict_members(inputs).mean.view(len(weights), rows.size, -1)
    means, judge = units.response.warp.inverse(means) if units.response else means, judge or state
    errors = _scaled(assembly, judge, means) - _scaled(assembly, judge, _as_means(assembly, state, rows.y))
    return errors / _relative_noise(judge, rows.x) ** 0.5


def from_stuck_source(assembly: Assembly, state: ModelState) -> np.ndarray:
    """Which remembered rows only repeat a stuck target."""
    units, rows = assembly.units(state), state.memory.rows
    return np.zeros(rows.size, bool) if units.stuck is None else ~units.is_fresh(rows.y).flatten().cpu().numpy()


def constant_error(assembly: Assembly, state: ModelState, rows: Rows) -> float:
    """The mean squared error of a constant."""
    targets = _scaled(assembly, state, _as_means(assembly, state, rows.y))
    squares = (targets - targets.mean(0)).square() / _relative_noise(state, rows.x)
    return squares.sum().item() / max(rows.size - 1, 1)


def _as_means(assembly: Assembly, state: ModelState, y: Tensor) -> Tensor:
    """What a perfect prediction's mean would be: for one label among several, its indicators."""
    likelihood = assembly.likelihood_of(state)
    if isinstance(likelihood, LocationLikelihood) or y.shape[1] > 1:
        return y
    width = likelihood.mean(y.new_full((1, state.num_outputs), 0.5), assembly.units(state)).shape[1]
    return (y == torch.arange(width, device=y.device)).double() if width > 1 else y


def _scaled(assembly: Assembly, state: ModelState, means: Tensor) -> Tensor:
    if response := state.encoding.response:
        return response.warp(means) / response.std
    return means / state.encoding.targets.unit if assembly.scales_targets else means


def _relative_noise(state: ModelState, x: Tensor) -> Tensor | float:
    return state.encoding.response.profile(state.network_inputs(x)) if state.encoding.response else 1.0
