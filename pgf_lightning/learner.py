"""The model without Lightning: raw rows in, predictions in raw units out.

Scales come from the training rows where those are known in advance. A stream gets a warm-up instead:
its first rows are kept, and at a few fixed counts the scales are taken again and the filter starts over.
So the belief is always a posterior of all rows so far, whatever the batch sizes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pgf_lightning.assembly import build_filter, build_prior, first_noise, learns_prior
from pgf_lightning.filter import guards
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.judging import Noise, Replay
from pgf_lightning.filter.records import FilterState, UpdateInfo
from pgf_lightning.filter.samples import SampleSet
from pgf_lightning.filter.update import Filter
from pgf_lightning.likelihoods import Likelihood, Units
from pgf_lightning.precision import full_precision
from pgf_lightning.relevance import forget_and_learn_prior, regrown_belief, regrown_prior
from pgf_lightning.replay import Fit, affordable_passes
from pgf_lightning.rows import Rows, as_rows
from pgf_lightning.scaling import Scale
from pgf_lightning.settings import Settings
from pgf_lightning.tally import KEPT_OUTLIERS, Tally

WARMUP_ROWS = 128
_RESTARTS = frozenset({1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, WARMUP_ROWS})
_REMOTE = 50.0  # An input this many spreads out is taken for a mistake, unless its neighbours agree.


class State(NamedTuple):
    filter: FilterState
    inputs: Scale
    targets: Scale
    num_outputs: int
    warmup: tuple[Tensor, Tensor] | None  # Every row so far, until the scales are final.
    tally: Tally = Tally()


class Learner:
    """All that changes is in `state` and `fit`. A call that raises leaves both as they were."""

    def __init__(self, settings: Settings, module: nn.Module | None = None) -> None:
        self.settings, self.module = settings, module
        self.likelihood: Likelihood = settings.likelihood
        self.members = range(settings.members)  # Those that the state holds.
        self.sample_set = SampleSet
        self.state: State | None = None
        self.fit: Fit | None = None
        self._filter: tuple[object, Filter] | None = None
        self._units: tuple[Scale, Units] | None = None

    @property
    def current(self) -> State:
        if self.state is None:
            raise ValueError("the model has seen no rows yet. Fit or update it, or load a checkpoint")
        return self.state

    @property
    def rows_seen(self) -> int:
        return self.tally.rows

    @property
    def tally(self) -> Tally:
        return self.state.tally if self.state else Tally()

    @property
    def noise_variance(self) -> Tensor | None:
        """In raw units, as predictions use it."""
        if not getattr(self.likelihood, "has_noise_level", False):
            return None
        units = self.predictive_units
        return units.noise.mean((0, 1)) * units.scale.square()

    @property
    def standardizes(self) -> bool:
        """A user's own network expects the units that it was made for."""
        return self.module is None if self.settings.standardize is None else bool(self.settings.standardize)

    @property
    def filter(self) -> Filter:
        state = self.current
        return self._filter_for(state.inputs, state.num_outputs)

    @property
    def units(self) -> Units:
        """Without the noise, which changes from row to row."""
        targets = self.current.targets
        if self._units is None or self._units[0] is not targets:
            offset, scale = torch.zeros_like(targets.center), torch.ones_like(targets.center)
            if self.standardizes and self.settings.standardize != "range":
                offset, scale = self.likelihood.offset_and_scale(targets.center, targets.unit)
            self._units = (
                targets,
                Units(offset, scale, tuple((targets.unit / scale).tolist()), torch.ones_like(scale)),
            )
        return self._units[1]

    @property
    def predictive_units(self) -> Units:
        return self.units.with_noise([[level.expected for level in noise] for noise in self.current.filter.noise])

    def fork(self) -> "Learner":
        """A learner that shares every tensor with this one, and goes its own way from here."""
        twin = Learner(self.settings, self.module)
        vars(twin).update(vars(self))
        return twin

    def checked(self, x: Any, y: Any, device: torch.device) -> Rows:
        """Rows that fit this model, on `device`."""
        state = self.state
        x, y = as_rows(x, y, *((state.inputs.center.shape, state.targets.center.shape) if state else ()))
        self.likelihood.check(y, state.num_outputs if state and not self._can_grow else None)
        return Rows(x.to(device), y.to(device))

    @torch.inference_mode()
    def prepare(self, x: Tensor, y: Tensor) -> None:
        """Take widths and scales from rows that are yet to be absorbed, unless the scales are final."""
        if not len(x):
            raise ValueError("there are no training rows")
        if self.state is None or self.state.warmup:
            with self._all_or_nothing():
                kept_x, kept_y = self.state.warmup if self.state and self.state.warmup else (x[:0], y[:0])
                self._start_over(torch.cat([kept_x, x]), torch.cat([kept_y, y]), absorb=len(kept_x))
                self.state = self.current._replace(warmup=None)

    @torch.inference_mode()
    def begin_fit(self, size: int = 0, rows_id: int = 0, order_id: int = 0) -> None:
        base = self.current.filter.belief if self.rows_seen else None
        self.fit = Fit(self.rows_seen, base, size, 0, rows_id, order_id)

    def end_pass(self) -> None:
        """A loader of unknown size has run out, so any further rows in this fit are replay."""
        if self.fit and not self.fit.size:
            self.fit = self.fit._replace(size=self.fit.absorbed)

    def affordable_passes(self, rows: int, seconds: float = 60.0) -> int:
        """Under drift just one: replay would mix up old rows and new."""
        if self.settings.process_noise or self.settings.forgetting:
            return 1
        return affordable_passes(rows, self.filter.structure, seconds / self.settings.members)

    def epoch_and_position(self) -> tuple[int, int]:
        return self.fit.epoch_and_position if self.fit else (0, 0)

    def update(self, x: Tensor, y: Tensor) -> None:
        """Absorb new rows. That ends the last fit, whose replay would forget them."""
        if len(x):
            with self._all_or_nothing():
                self.fit = None
                self.absorb(x, y)

    def absorb(self, x: Tensor, y: Tensor, updates: list[UpdateInfo] | None = None) -> None:
        """Absorb the fit's next rows. `updates` gains the record of each row that was forecast."""
        before, could_grow = (self.state, self.fit), self._can_grow
        try:
            with torch.inference_mode(), full_precision(x.device):
                for row in range(x.shape[0]):
                    fit = self.fit
                    step = self._replay if fit and fit.replaying else self._first_sight
                    info = step(x, y) if x.shape[0] == 1 else step(x[row : row + 1], y[row : row + 1])
                    if self.fit:
                        self.fit = self.fit.advanced()
                    if info and updates is not None:
                        updates.append(info)
                    if could_grow and not self._can_grow:
                        could_grow = False
                        self.likelihood.check(y, self.current.num_outputs)
        except BaseException:
            self.state, self.fit = before
            raise

    def _first_sight(self, x: Tensor, y: Tensor) -> UpdateInfo | None:
        state = self.state
        if state and not state.warmup:
            inputs, targets = state.inputs.settle(x), state.targets.settle(y)
            if inputs is not state.inputs or targets is not state.targets:
                self._rescale(inputs, targets)
            if state.tally.rows.bit_count() == 1 and state.filter.updates > state.tally.rows and self._learns_prior:
                self._regrow_prior()
            return self._filter_row(x, y)
        all_x, all_y = (
            (torch.cat([state.warmup[0], x]), torch.cat([state.warmup[1], y]))
            if state and state.warmup
            else (x.clone(), y.clone())
        )
        info = None
        if len(all_x) in _RESTARTS or self._outgrown(x, all_y):
            self._start_over(all_x, all_y, absorb=len(all_x))
        else:
            info = self._filter_row(x, y)
        self.state = self.current._replace(warmup=(all_x, all_y) if len(all_x) < WARMUP_ROWS else None)
        return info

    def _rescale(self, inputs: Scale, targets: Scale) -> None:
        state = self.current
        filter_state = (
            state.filter if self.filter.learns_noise else state.filter._replace(noise=self._first_noise(targets))
        )
        if targets.spread.count_nonzero() > state.targets.spread.count_nonzero():
            # The first change in a target is a shift by itself, and need not wait for a run.
            filter_state = filter_state._replace(surprises=(guards.SHIFT_RUN,) * len(self.members))
        self.state = state._replace(inputs=inputs, targets=targets, filter=filter_state)

    def _outgrown(self, x: Tensor, all_y: Tensor) -> bool:
        """Whether the latest warm-up row brings a new class, or the first change in a column."""
        state = self.current
        if self._can_grow and self.likelihood.num_outputs(all_y) != state.num_outputs:
            return True
        return state.inputs.settle(x) is not state.inputs or state.targets.settle(all_y[-1:]) is not state.targets

    def _filter_row(self, x: Tensor, y: Tensor) -> UpdateInfo | None:
        state = self.current
        filter_state, info, (rows, capped, gated, outliers, remote_run) = state.filter, None, state.tally
        inputs, remote = self._inputs_and_remoteness(x)
        remote_run = remote_run + 1 if remote else 0
        if not 0 < remote_run <= guards.SHIFT_RUN:
            filter_state, info = self.filter.update(filter_state, inputs, y, self.units)
            capped += any(progress.capped for progress in info.progress)
        if info is None or info.gated:
            gated, outliers = gated + 1, (*outliers, rows)[-KEPT_OUTLIERS:]
            if self.fit:
                self.fit = self.fit._replace(gated=self.fit.gated | {Rows(x, y).digest()})
        self.state = State(filter_state, *state[1:-1], Tally(rows + 1, capped, gated, outliers, remote_run))
        return info

    def _replay(self, x: Tensor, y: Tensor) -> UpdateInfo | None:
        if warmup := self.current.warmup:
            self._start_over(*warmup, absorb=len(warmup[0]))
        state, fit, info = self.current, self.fit, None
        assert fit is not None
        share = fit.share_to_forget()
        filter_state = self._forget_share(fit, share) if share else state.filter
        inputs, remote = self._inputs_and_remoteness(x)
        gate = bool(fit.gated) and Rows(x, y).digest() in fit.gated
        if not (gate and remote):
            filter_state, info = self.filter.update(
                filter_state, inputs, y, self.units, Replay(fit.size, fit.power, gate)
            )
        self.state = State(filter_state, *state[1:])
        return info

    def _forget_share(self, fit: Fit, share: float) -> FilterState:
        if fit.base is None and self._learns_prior:
            return forget_and_learn_prior(self.filter, self.current.filter, self._starting_prior(), share, fit.size)
        return self.filter.forget(self.current.filter, fit.base, share)

    def _regrow_prior(self) -> None:
        state = self.current.filter
        prior = regrown_prior(self._starting_prior(), state.prior)
        belief = regrown_belief(state.belief, state.prior, prior)
        self.state = self.current._replace(filter=state._replace(belief=belief, prior=prior))
        if self.fit and self.fit.base:
            self.fit = self.fit._replace(base=regrown_belief(self.fit.base, state.prior, prior))

    def _starting_prior(self) -> Prior:
        return build_prior(self.settings, self.filter.subspace, self.current.inputs.spread == 0, self.members)

    @property
    def _learns_prior(self) -> bool:
        return learns_prior(self.settings, self.filter)

    def _start_over(self, x: Tensor, y: Tensor, absorb: int) -> None:
        """Go back to the prior, with scales from rows x and y, and absorb the first `absorb` of them."""
        inputs = Scale.of_range(x) if self.settings.standardize == "range" else Scale.of_inputs(x)
        targets, wanted = Scale.of(y), self.likelihood.num_outputs(y)
        rule = self._filter_for(inputs, wanted)
        num_outputs = rule.subspace.network.num_outputs
        if not self.likelihood.accepts(num_outputs, y):
            raise ValueError(
                f"the network has {num_outputs} outputs, but these targets and this likelihood need {wanted}"
            )
        prior = build_prior(self.settings, rule.subspace, inputs.spread == 0, self.members)
        start = FilterState(rule.structure.start(prior), prior, self._first_noise(targets), (0,) * len(self.members))
        self.state = State(start, inputs, targets, num_outputs, None)
        if self.fit:
            self.fit = self.fit._replace(gated=frozenset())
        for row in range(absorb):
            self._filter_row(x[row : row + 1], y[row : row + 1])
            if self.fit and self.fit.first_row == row + 1:
                self.fit = self.fit._replace(base=self.current.filter.belief)

    def _first_noise(self, targets: Scale) -> tuple[Noise, ...]:
        return (first_noise(self.settings, targets.unit.tolist()),) * len(self.members)

    def _inputs_and_remoteness(self, x: Tensor) -> tuple[Tensor, bool]:
        if not self.standardizes:
            return x, False
        inputs = self.current.inputs.standardize(x)
        return inputs, torch.linalg.vector_norm(inputs, math.inf).item() > _REMOTE

    @property
    def _can_grow(self) -> bool:
        """The built-in MLP gains outputs for new classes until the warm-up ends."""
        return self.module is None and (self.state is None or self.state.warmup is not None)

    def _filter_for(self, inputs: Scale, num_outputs: int) -> Filter:
        key = inputs.center.shape, inputs.center.device, self.module is None and num_outputs
        if self._filter is None or self._filter[0] != key:
            with torch.inference_mode(False):  # A user's module must stay fit for autograd.
                example = inputs.center + 0.1 * inputs.spread
                example = (inputs.standardize(example) if self.standardizes else example).unsqueeze(0)
                self._filter = key, build_filter(self.settings, self.module, example, num_outputs, self.sample_set)
        return self._filter[1]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = self.state, self.fit
        try:
            yield
        except BaseException:
            self.state, self.fit = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_filter": None, "_units": None}
