"""One row's update: project, learn the noise, progress, lift."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter import guards
from pgf_lightning.filter.belief import Belief, Prior, Projection, lift
from pgf_lightning.filter.forgetting import forget
from pgf_lightning.filter.kalman import kalman_update
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.outputs import GaussianOutputs, SampledOutputs
from pgf_lightning.filter.progression import Cloud, Progress, StepRule, progress
from pgf_lightning.filter.samples import reorient, spread
from pgf_lightning.filter.subspaces import OutputSpace, Subspace
from pgf_lightning.likelihoods import Likelihood, LocationLikelihood, Summary, Units
from pgf_lightning.predictions import Prediction

_REPLAY_WANDER = 0.15  # The noise then remembers about a quarter of a pass.


class FilterState(NamedTuple):
    belief: Belief
    prior: Prior
    noise: tuple[NoiseBelief, ...]  # One for each target, where the likelihood has a noise level.
    count: int = 0  # Updates so far, replay included.
    surprises: int = 0  # How many of the latest rows were surprising, without a break.


class UpdateInfo(NamedTuple):
    """Diagnostics of one update, with the forecast that was made before the target was seen."""

    forecast: Summary
    y: Tensor
    units: Units
    noise: tuple[NoiseBelief, ...]
    progress: Progress
    gated: bool
    replayed: bool


def forecasts(likelihood: Likelihood, infos: Sequence[UpdateInfo]) -> Prediction:
    """What was predicted for each of these rows, each under the units and the noise of its time."""
    summary = tuple(torch.cat(parts) for parts in zip(*(info.forecast for info in infos), strict=True))
    offsets, scales, spreads, _ = zip(*(info.units for info in infos), strict=True)
    scale = torch.stack(scales)
    noise = scale.new_tensor([[level.expected for level in info.noise] or [1.0] for info in infos])
    units = Units(torch.stack(offsets), scale, spreads[-1], noise * scale.new_tensor(spreads).square())
    return likelihood.predictive(summary, units)


class Replay(NamedTuple):
    """How to absorb a row that the belief has seen before."""

    rows: int  # In one pass.
    power: float  # Of the likelihood.
    gate: bool  # Whether the row may be gated.


class _Verdict(NamedTuple):
    """What the residuals say about a row."""

    noise: tuple[NoiseBelief, ...]
    residuals: list[float]  # In the network's units.
    power: float = 1.0  # Of the likelihood.
    gated: bool = False
    surprising: bool = False


@dataclass(frozen=True)
class Filter:
    """Everything about the filter that stays fixed from row to row."""

    subspace: Subspace
    likelihood: Likelihood
    samples: Tensor | None  # None where the update has a closed form.
    rule: StepRule = StepRule()  # noqa: RUF009 (immutable)
    learns_noise: bool = True
    process_noise: float = 0.0
    forgetting: float = 0.0
    seed: int = 0

    @property
    def is_quick(self) -> bool:
        """Whether a row takes milliseconds at most."""
        work = self.subspace.network.num_weights**2 + (
            0 if self.samples is None else self.samples.shape[1] * self.subspace.dimension
        )
        return work * self.subspace.dimension < 2e8

    def update(
        self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None = None
    ) -> tuple[FilterState, UpdateInfo]:
        """Absorb one row: scaled inputs x (1, ...) and raw targets y (1, T)."""
        step = self._progress if self.samples is not None else self._solve
        belief, forecast, verdict, steps = step(state, x, y, units, replay)
        info = UpdateInfo(forecast, y, units, state.noise, steps, verdict.gated, replay is not None)
        surprises = state.surprises + 1 if verdict.surprising and not replay else 0
        # A belief that has learnt "no noise at all" is refuted by a single row.
        shifted = (
            surprises and not verdict.gated and self.learns_noise and any(level.collapsed for level in state.noise)
        )
        state = FilterState(belief, state.prior, verdict.noise, state.count + 1, surprises)
        if shifted or surprises >= guards.SHIFT_RUN:
            state = self._follow_shift(state, verdict.residuals, units)
        return state if replay else self._drift(state), info

    def _progress(
        self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None
    ) -> tuple[Belief, Summary, _Verdict, Progress]:
        assert self.samples is not None
        linearised = isinstance(self.subspace, OutputSpace)
        belief = state.belief if linearised else state.belief.settle()
        projection = self.subspace.project(belief, x)
        draw = _Sampler(self.subspace, projection, x, self.samples, self.seed * 211 + state.count)
        cloud = draw.first()
        forecast = self.likelihood.summarize(
            GaussianOutputs(projection.center, projection.covariance.unsqueeze(0))
            if linearised
            else SampledOutputs(cloud.outputs.unsqueeze(1))
        )
        verdict = self._judge(state, forecast, y, units, replay)
        trained = units.with_noise([level.typical for level in verdict.noise])
        log_likelihood = partial(self.likelihood.log_prob, y=y[0], units=trained)
        shift, change, steps = progress(cloud, draw, log_likelihood, self.samples, self.rule, verdict.power)
        return lift(belief, projection, shift, change), forecast, verdict, steps

    def _solve(
        self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None
    ) -> tuple[Belief, Summary, _Verdict, Progress]:
        assert isinstance(self.subspace, OutputSpace)
        outputs, covariance, cross_covariance = self.subspace.moments(state.belief, x)
        forecast = outputs, covariance if len(units.spread) == 1 else covariance.diag().unsqueeze(0)
        verdict = self._judge(state, forecast, y, units, replay)
        noise = [
            level.typical * unit**2 / verdict.power for level, unit in zip(verdict.noise, units.spread, strict=True)
        ]
        belief = kalman_update(state.belief, covariance, cross_covariance, verdict.residuals, noise)
        return belief, forecast, verdict, Progress((verdict.power,), 1.0, False)

    def _judge(self, state: FilterState, forecast: Summary, y: Tensor, units: Units, replay: Replay | None) -> _Verdict:
        """Gate gross outliers, and update the noise before the weights move."""
        likelihood, damping = self.likelihood, replay.power if replay else 1.0
        if not isinstance(likelihood, LocationLikelihood):
            return _Verdict(state.noise, [], damping)
        columns = zip(y.tolist()[0], units.offset.tolist(), units.scale.tolist(), forecast[0].tolist()[0], strict=True)
        residuals = [(target - offset) / scale - mean for target, offset, scale, mean in columns]
        levels, power, gated, surprising = [], 1.0, False, False
        for noise, residual, variance, unit in zip(
            state.noise, residuals, forecast[1].tolist()[0], units.spread, strict=True
        ):
            if not math.isfinite(residual + variance):
                raise ValueError("the network's output is NaN or infinite")
            residual, variance = abs(residual) / unit, max(variance, 0.0) / unit**2
            limit = guards.SURPRISING * math.sqrt(variance + noise.typical)
            gross = residual > max(limit, guards.GROSS)
            surprising |= gross or (self.learns_noise and residual > limit)
            if gross and (replay is None or replay.gate):
                gated, power, residual = True, min(power, (limit / residual) ** 2), limit
            elif self.learns_noise and not replay and residual > limit:
                noise = guards.revive_noise(noise, residual)
            if self.learns_noise and replay:
                # The belief has seen this row before. Undo that, or the noise collapses.
                leverage = 1 + variance / noise.typical
                noise = noise.wander(replay.rows, _REPLAY_WANDER * replay.power**2)
                noise = noise.observe(residual * leverage, variance * leverage, likelihood.log_evidence)
            elif self.learns_noise:
                noise = noise.wander(1 if self.process_noise or self.forgetting else state.count + 1)
                noise = noise.observe(residual, variance, likelihood.log_evidence)
            levels.append(noise)
        return _Verdict(tuple(levels), residuals, power * damping, gated, surprising)

    def _follow_shift(self, state: FilterState, jumps: list[float], units: Units) -> FilterState:
        belief = guards.loosen_weights(state.belief, state.prior, self.subspace.network.output_biases, jumps)
        noise = state.noise
        if self.learns_noise:
            columns = zip(noise, jumps, units.spread, strict=True)
            noise = tuple(guards.loosen_noise(level, jump / unit) for level, jump, unit in columns)
        return state._replace(belief=belief, noise=noise, surprises=0)

    def _drift(self, state: FilterState) -> FilterState:
        """Let time pass until the next row."""
        if self.process_noise:
            state = state._replace(belief=state.belief._replace(added=state.belief.added + self.process_noise))
        if self.forgetting:
            interval = min(max(round(0.1 / self.forgetting), 1), 50)  # It costs O(D³), so save it up.
            if state.count % interval == 0:
                share = 1 - (1 - self.forgetting) ** interval
                return state._replace(belief=forget(state.belief, state.prior, share))
        return state


class _Sampler:
    """Draws one row's clouds. Their orientations depend on `turn` alone, so a resumed run is identical."""

    def __init__(self, subspace: Subspace, projection: Projection, x: Tensor, samples: Tensor, turn: int) -> None:
        self.subspace, self.x, self.samples, self.turn = subspace, x, samples, turn
        self.center, self.root = projection.center[0], projection.root

    def first(self) -> Cloud:
        factor = reorient(torch.ones_like(self.center).diag(), self.turn)
        return Cloud(torch.zeros_like(self.center), factor, self._outputs(self.center, reorient(self.root, self.turn)))

    def __call__(self, shift: Tensor, factor: Tensor) -> Cloud:
        self.turn += 389
        factor = reorient(factor, self.turn)
        return Cloud(shift, factor, self._outputs(self.center.addmv(self.root, shift), self.root @ factor))

    def _outputs(self, center: Tensor, root: Tensor) -> Tensor:
        return self.subspace.evaluate(spread(center, root, self.samples), self.x).double()
