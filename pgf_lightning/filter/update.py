"""One row's update: project, learn the noise, progress, lift."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter import guards
from pgf_lightning.filter.belief import Belief, Prior, Projection, lift
from pgf_lightning.filter.forgetting import forget
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.outputs import GaussianOutputs, Outputs, SampledOutputs
from pgf_lightning.filter.progression import Cloud, Progress, StepRule, kalman_step, progress, reorient
from pgf_lightning.filter.samples import spread
from pgf_lightning.filter.subspaces import OutputSpace, Subspace
from pgf_lightning.likelihoods import Likelihood, LocationLikelihood, Summary, Units


class FilterState(NamedTuple):
    belief: Belief
    prior: Prior
    noise: tuple[NoiseBelief, ...]  # One for each target, where the likelihood has a noise level.
    count: int = 0  # Updates so far, replay included.
    surprises: int = 0  # How many of the latest rows were surprising, without a break.


class UpdateInfo(NamedTuple):
    """Diagnostics of one update, with the forecast that was made before the target was seen."""

    forecast: Summary
    units: Units
    progress: Progress
    gated: bool
    replayed: bool


class _Verdict(NamedTuple):
    """What the residuals say about a row."""

    noise: tuple[NoiseBelief, ...]
    power: float = 1.0  # Of the likelihood. Below 1 for a gated row.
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

    def update(
        self,
        state: FilterState,
        x: Tensor,
        y: Tensor,
        units: Units,
        *,
        replay: bool = False,
        gate: bool = True,
    ) -> tuple[FilterState, UpdateInfo]:
        """Absorb scaled inputs x and raw targets y."""
        belief = state.belief if isinstance(self.subspace, OutputSpace) else state.belief.settle()
        projection = self.subspace.project(belief, x)
        forecast: Outputs
        if self.samples is not None:
            draw = _Sampler(self.subspace, projection, x, self.samples, self.seed * 1_000_003 + state.count)
            cloud = draw.first()
            forecast = SampledOutputs(cloud.outputs.unsqueeze(1))
        if isinstance(self.subspace, OutputSpace):
            root = projection.root
            forecast = GaussianOutputs(projection.center.unsqueeze(0), (root @ root.T).unsqueeze(0))
        summary = self.likelihood.summarize(forecast)

        verdict = _Verdict(state.noise)
        if isinstance(self.likelihood, LocationLikelihood):
            residual = units.standardize(y) - summary[0][0]
            verdict = self._judge(self.likelihood, state, residual, summary[1][0], units, replay, gate)
        trained = units.with_noise([noise.typical for noise in verdict.noise])

        if self.samples is None:
            noise = trained.noise if verdict.power == 1 else trained.noise / verdict.power
            shift, change = kalman_step(projection.root, residual, noise)
            steps = Progress((verdict.power,), 1.0, capped=False)
        else:
            shift, change, steps = progress(
                cloud,
                draw,
                lambda f: self.likelihood.log_prob(f, y, trained),
                self.samples,
                self.rule,
                verdict.power,
            )
        belief = lift(belief, projection, shift, change)

        info = UpdateInfo(summary, self.predictive_units(state, units), steps, verdict.power < 1, replay)
        surprises = state.surprises + 1 if verdict.surprising and not replay else 0
        state = FilterState(belief, state.prior, verdict.noise, state.count + 1, surprises)
        if surprises == guards.SHIFT_RUN:
            state = self._follow_shift(state, residual, units)
        return state if replay else self._drift(state), info

    def predictive_units(self, state: FilterState, units: Units) -> Units:
        return units.with_noise([noise.expected for noise in state.noise])

    def _judge(
        self,
        likelihood: LocationLikelihood,
        state: FilterState,
        residuals: Tensor,
        variances: Tensor,
        units: Units,
        replay: bool,
        gate: bool,
    ) -> _Verdict:
        """Gate gross outliers, and update the noise before the weights move."""
        drifting = not replay and (self.process_noise > 0 or self.forgetting > 0)
        beliefs, power, surprising = [], 1.0, False
        columns = zip(state.noise, residuals.tolist(), variances.tolist(), units.spread, strict=True)
        for noise, residual, variance, unit in columns:
            residual, variance = abs(residual) / unit, variance / unit**2
            if not math.isfinite(residual + variance):
                raise ValueError("the network's output is NaN or infinite")
            limit = guards.SURPRISING * math.sqrt(variance + noise.typical)
            gross = residual > max(limit, guards.GROSS)
            surprising |= gross or (self.learns_noise and residual > limit)
            if gross and gate:
                power, residual = min(power, (limit / residual) ** 2), limit
            if self.learns_noise:
                # The belief has seen a replayed row before. Undo that, or the noise collapses.
                leverage = 1 + variance / noise.typical if replay else 1.0
                noise = noise.wander(state.count + 1, drifting)
                noise = noise.observe(residual * leverage, variance * leverage, likelihood.log_evidence)
            beliefs.append(noise)
        return _Verdict(tuple(beliefs), power, surprising)

    def _follow_shift(self, state: FilterState, residuals: Tensor, units: Units) -> FilterState:
        jumps, noise = residuals.tolist(), state.noise
        belief = guards.loosen_weights(state.belief, state.prior, self.subspace.network.output_biases, jumps)
        if self.learns_noise:
            columns = zip(noise, jumps, units.spread, strict=True)
            noise = tuple(guards.loosen_noise(level, jump / unit) for level, jump, unit in columns)
        return state._replace(belief=belief, noise=noise, surprises=0)

    def _drift(self, state: FilterState) -> FilterState:
        """Let time pass until the next row."""
        if self.process_noise:
            state = state._replace(
                belief=state.belief._replace(added=state.belief.added + self.process_noise)
            )
        if self.forgetting:
            interval = min(max(round(0.1 / self.forgetting), 1), 50)  # It costs O(D³), so save it up.
            if state.count % interval == 0:
                share = 1 - (1 - self.forgetting) ** interval
                return state._replace(belief=forget(state.belief, state.prior, share))
        return state


class _Sampler:
    """Draws one row's clouds. Its randomness depends on `seed` alone, so a resumed run is identical."""

    def __init__(
        self, subspace: Subspace, projection: Projection, x: Tensor, samples: Tensor, seed: int
    ) -> None:
        self.subspace, self.projection, self.x, self.samples = subspace, projection, x, samples
        self.generator = torch.Generator().manual_seed(seed % 2**32)

    def first(self) -> Cloud:
        center = self.projection.center
        return self(torch.zeros_like(center), torch.ones_like(center).diag())

    def __call__(self, shift: Tensor, factor: Tensor) -> Cloud:
        center, root, _ = self.projection
        factor = reorient(factor, self.generator)
        z = spread(center.addmv(root, shift), root @ factor, self.samples)
        return Cloud(shift, factor, self.subspace.evaluate(z, self.x).double())
