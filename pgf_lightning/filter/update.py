"""One row's update: project, learn the noise, progress, lift."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pgf_lightning.filter import guards
from pgf_lightning.filter.belief import Belief, Projection, diagonal
from pgf_lightning.filter.covariances import Structure
from pgf_lightning.filter.judging import Replay, Verdict, judge
from pgf_lightning.filter.kalman import kalman_update
from pgf_lightning.filter.outputs import GaussianOutputs, SampledOutputs
from pgf_lightning.filter.progression import Cloud, Progress, StepRule, progress
from pgf_lightning.filter.records import FilterState, UpdateInfo
from pgf_lightning.filter.samples import SampleSet, reorient
from pgf_lightning.filter.subspaces import OutputSpace, Subspace
from pgf_lightning.likelihoods import Likelihood, LocationLikelihood, Summary, Units

_Step = tuple[Belief, Summary, list[Verdict], tuple[Progress, ...]]


@dataclass(frozen=True)
class Filter:
    """Everything about the filter that stays fixed from row to row."""

    subspace: Subspace
    structure: Structure
    likelihood: Likelihood
    samples: SampleSet | None  # None where the update has a closed form.
    rule: StepRule = StepRule()  # noqa: RUF009 (immutable)
    learns_noise: bool = True
    process_noise: float = 0.0
    forgetting: float = 0.0
    seed: int = 0

    @property
    def is_quick(self) -> bool:
        """Whether a member's row takes milliseconds at most."""
        dimension, samples = self.subspace.dimension, self.samples.size // 2 if self.samples else 0
        return (self.structure.num_values + samples * dimension) * dimension < 2e8

    def update(
        self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None = None
    ) -> tuple[FilterState, UpdateInfo]:
        """Absorb one row: scaled inputs x (1, ...) and raw targets y (1, T)."""
        step = self._progress if self.samples else self._solve
        belief, forecast, verdicts, steps = step(state, x, y, units, replay)
        noise, _, _, gated, surprising = zip(*verdicts, strict=True)
        info = UpdateInfo(forecast, y, units, state.noise, steps, any(gated), replay is not None)
        after = FilterState(belief, state.prior, noise, (0,) * len(noise), state.updates + 1)
        if any(surprising):
            after = guards.follow_shifts(state, after, verdicts, self.subspace.network, units.spread, self.learns_noise)
        return after if replay else self._drift(after), info

    def _progress(self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None) -> _Step:
        assert self.samples
        linearised = isinstance(self.subspace, OutputSpace)
        belief = state.belief if linearised else state.belief.settle()
        projection = self.subspace.project(belief, x)
        draw = _Sampler(self.subspace, projection, x, self.samples, self.seed * 211 + state.updates)
        cloud = draw.first()
        forecast = self.likelihood.summarize(
            GaussianOutputs(projection.center, projection.covariance)
            if linearised
            else SampledOutputs(cloud.outputs.transpose(0, 1))
        )
        verdicts = self._judge(state, forecast, y, units, replay)
        trained = units.with_noise([[level.typical for level in verdict.noise] for verdict in verdicts])
        log_likelihood = partial(self.likelihood.log_prob, y=y[0], units=trained)
        powers = [verdict.power for verdict in verdicts]
        shift, change, steps = progress(cloud, draw, log_likelihood, self.samples, self.rule, powers)
        return belief.lift(projection.gain, shift, change), forecast, verdicts, steps

    def _solve(self, state: FilterState, x: Tensor, y: Tensor, units: Units, replay: Replay | None) -> _Step:
        assert isinstance(self.subspace, OutputSpace)
        outputs, covariance, cross_covariance = self.subspace.moments(state.belief, x)
        forecast = outputs, diagonal(covariance)
        verdicts = self._judge(state, forecast, y, units, replay)
        numbers = [
            (residuals, [level.typical * unit**2 / power for level, unit in zip(levels, units.spread, strict=True)])
            for levels, residuals, power, _, _ in verdicts
        ]
        belief = kalman_update(state.belief, covariance, cross_covariance, *outputs.new_tensor(numbers).chunk(2, 1))
        return belief, forecast, verdicts, tuple([Progress((verdict.power,), 1.0, False) for verdict in verdicts])

    def _judge(
        self, state: FilterState, forecast: Summary, y: Tensor, units: Units, replay: Replay | None
    ) -> list[Verdict]:
        if not isinstance(self.likelihood, LocationLikelihood):
            return [Verdict(noise, (), replay.power if replay else 1.0) for noise in state.noise]
        log_evidence = self.likelihood.log_evidence if self.learns_noise else None
        rows = 1 if self.process_noise or self.forgetting else state.updates + 1
        members = zip(state.noise, (units.standardize(y) - forecast[0]).tolist(), forecast[1].tolist(), strict=True)
        return [judge(*member, units.spread, log_evidence, rows, replay) for member in members]

    def forget(self, state: FilterState, base: Belief | None, share: float) -> FilterState:
        """Forget a share of what has been learnt since `base`, or since the prior. Replay and drift both do."""
        if share >= 1:
            return state._replace(belief=base.settle() if base else self.structure.start(state.prior))
        return state._replace(belief=state.belief.forget(base or state.prior, share))

    def _drift(self, state: FilterState) -> FilterState:
        """Let time pass until the next row."""
        if self.process_noise:
            state = state._replace(belief=state.belief.widen(self.process_noise))
        if self.forgetting:
            interval = min(max(round(0.1 / self.forgetting), 1), 50)  # It costs O(D³), so save it up.
            if state.updates % interval == 0:
                return self.forget(state, None, 1 - (1 - self.forgetting) ** interval)
        return state


class _Sampler:
    """Draws one row's clouds. Their orientations depend on `turn` alone, so a resumed run is identical."""

    def __init__(self, subspace: Subspace, projection: Projection, x: Tensor, samples: SampleSet, turn: int) -> None:
        self.evaluate, self.samples, self.turn = partial(subspace.evaluate, x=x), samples, turn
        self.center, self.root = projection.center[..., None], projection.root

    def first(self) -> Cloud:
        factor = reorient(torch.ones_like(self.center[..., 0]).diag_embed(), self.turn)
        outputs = self.samples.outputs(self.evaluate, self.center, reorient(self.root, self.turn))
        return Cloud(torch.zeros_like(self.center), factor, outputs)

    def __call__(self, shift: Tensor, factor: Tensor) -> Cloud:
        self.turn += 389
        factor = reorient(factor, self.turn)
        center = self.center.baddbmm(self.root, shift)
        return Cloud(shift, factor, self.samples.outputs(self.evaluate, center, self.root.bmm(factor)))
