"""One row's update: project, assess the innovation, progress, lift."""

from functools import partial

import torch
from torch import Tensor

from pgf_lightning.distributions.outputs import GaussianOutputs, SampledOutputs
from pgf_lightning.filter.belief import Belief, Projection, kalman_update
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.drift import follow_shifts, predict_step
from pgf_lightning.filter.innovation import Innovation, Replay, assess
from pgf_lightning.filter.progression import Progress, Samples, progress
from pgf_lightning.filter.sampling.sample_set import reorient
from pgf_lightning.filter.state import FilterState, StepInfo
from pgf_lightning.filter.subspaces import OutputSpace
from pgf_lightning.likelihoods import LocationLikelihood, Summary, Units
from pgf_lightning.linalg import diagonal

_Result = tuple[Belief, Summary, list[Innovation], tuple[Progress, ...]]


def update(
    config: Filter, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None = None
) -> tuple[FilterState, StepInfo]:
    """Absorb one checked row: the network's inputs x (1, ...), and targets y (1, T) in the data's units."""
    method = _in_closed_form if config.has_closed_form else _by_progression
    belief, forecast, innovations, steps = method(config, state, x, y, units, replay)
    _, _, noise, _, gated, surprising = zip(*innovations, strict=True)
    info = StepInfo(forecast, y, units, state.noise, steps, any(gated), replay is not None)
    after = FilterState(belief, state.prior, noise, (0,) * len(noise), state.updates + 1)
    if any(surprising):
        after = follow_shifts(config, state, after, innovations, units.target_std)
    return after if replay else predict_step(config, after), info


def _by_progression(
    config: Filter, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None
) -> _Result:
    linearised = isinstance(config.subspace, OutputSpace)
    belief = state.belief if linearised else state.belief.flush()
    projection = config.subspace.project(belief, x)
    draw = _Draws(config, projection, x, state.updates)
    samples = draw.first()
    forecast = config.likelihood.summarize(
        GaussianOutputs(projection.center, projection.covariance)
        if linearised
        else SampledOutputs(samples.outputs.transpose(0, 1))
    )
    innovations = _innovations(config, state, forecast, y, units, replay)
    units = units.with_noise([[level.median for level in innovation.noise] for innovation in innovations])
    log_likelihood = partial(config.likelihood.log_prob, y=y[0], units=units)
    powers = [innovation.power for innovation in innovations]
    shift, change, steps = progress(
        samples, draw, log_likelihood, config.samples, config.step_rule, config.max_steps_per_row, powers
    )
    return belief.lift(projection.gain, shift, change), forecast, innovations, steps


def _in_closed_form(
    config: Filter, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None
) -> _Result:
    assert isinstance(config.subspace, OutputSpace)
    outputs, covariance, cross_covariance = config.subspace.moments(state.belief, x)
    forecast = outputs, diagonal(covariance)
    innovations = _innovations(config, state, forecast, y, units, replay)
    errors = [each.residuals for each in innovations]
    noise = [
        [n.median * std**2 / each.power for n, std in zip(each.noise, units.target_std, strict=True)]
        for each in innovations
    ]
    if outputs.shape[1] == 1:  # A member's few scalars are faster in Python, and need no whitening.
        precisions = [1 / (max(each.variances[0], 0.0) + r) for each, (r,) in zip(innovations, noise, strict=True)]
        shifts = [error * precision for (error,), precision in zip(errors, precisions, strict=True)]
        numbers = outputs.new_tensor(shifts + [-precision for precision in precisions]).view(2, -1, 1, 1)
        belief = state.belief.lift(cross_covariance, *numbers.unbind())
    else:
        numbers = outputs.new_tensor([errors, noise]).unsqueeze(2)
        belief = kalman_update(state.belief, covariance, cross_covariance, *numbers.unbind())
    return belief, forecast, innovations, tuple([Progress((each.power,), 1.0, False) for each in innovations])


def _innovations(
    config: Filter, state: FilterState, forecast: Summary, y: Tensor, units: Units, replay: Replay | None
) -> list[Innovation]:
    if not isinstance(config.likelihood, LocationLikelihood):
        return [Innovation((), (), noise, replay.power if replay else 1.0) for noise in state.noise]
    rows = 1 if config.drifts else state.updates + 1
    members = zip(state.noise, (units.standardize(y) - forecast[0]).tolist(), forecast[1].tolist(), strict=True)
    return [assess(config, *member, units.target_std, rows, replay) for member in members]


class _Draws:
    """One row's samples. Their orientations depend on the seed and the count alone, so a resumed run is identical."""

    def __init__(self, config: Filter, projection: Projection, x: Tensor, updates: int) -> None:
        self.outputs = partial(config.samples.outputs, partial(config.subspace.evaluate, x=x))
        self.center, self.root = projection.center[..., None], projection.root
        self.turn = config.seed * 211 + updates  # Primes here and below keep seeds, rows and steps apart.

    def first(self) -> Samples:
        factor = reorient(torch.ones_like(self.center[..., 0]).diag_embed(), self.turn)
        return Samples(torch.zeros_like(self.center), factor, self.outputs(self.center, reorient(self.root, self.turn)))

    def __call__(self, shift: Tensor, factor: Tensor) -> Samples:
        self.turn += 389
        factor = reorient(factor, self.turn)
        return Samples(shift, factor, self.outputs(self.center.baddbmm(self.root, shift), self.root.bmm(factor)))
