"""The holder of a model's state, and the one loop that takes it from row to row."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pgf_lightning._utils.precision import full_precision
from pgf_lightning._utils.rows import Rows, as_rows
from pgf_lightning.filter import Filter, StepInfo
from pgf_lightning.filter.blocks import process_noise, redo_block
from pgf_lightning.model import online, replay, warmup
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.information_replay import with_fresh_precision
from pgf_lightning.model.settings import Settings, checked
from pgf_lightning.model.state import Counters, Fit, ModelState


class Learner:
    """`state` is replaced only once a call has succeeded. A shallow copy shares every tensor, and goes its own way."""

    def __init__(self, settings: Settings) -> None:
        self.assembly = Assembly(checked(settings))
        self.settings, self.likelihood = self.assembly.settings, self.assembly.likelihood
        self.state: ModelState | None = None
        self.device = torch.device("cpu")

    @property
    def current(self) -> ModelState:
        if self.state is None:
            raise ValueError("the model has seen no rows yet. Fit or update it, or load a checkpoint")
        return self.state

    @property
    def filter(self) -> Filter:
        return self.assembly.filter(self.current)

    @property
    def counters(self) -> Counters:
        return self.state.counters if self.state else Counters()

    @property
    def fit(self) -> Fit | None:
        return self.state.fit if self.state else None

    @property
    def noise_variance(self) -> Tensor | None:
        """For each target, in the data's units."""
        if not self.likelihood.has_noise_level:
            return None
        units = self.assembly.units(self.current).with_noise(self.current.filter.noise.expected)
        return units.noise.mean((0, 1)) * units.scale.square()

    @property
    def process_noise(self) -> float:
        """Of members that tune it, the geometric mean."""
        value = process_noise(self.filter, self.current.filter)
        return value.log().mean().exp().item() if isinstance(value, Tensor) else value

    def to(self, device: torch.device) -> "Learner":
        if device != self.device:
            self.device = torch.device("cpu") if device.type == "mps" else device  # Apple's GPUs have no float64.
        if self.state and self.state.inputs.center.device != self.device:
            self.state = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), self.state)
        return self

    def checked(self, x: Any, y: Any) -> Rows:
        """Rows that fit this model, on its device."""
        state = self.state
        rows = as_rows(x, y, *((state.inputs.center.shape, state.targets.center.shape) if state else ()))
        self.likelihood.check(rows.y, self._final_outputs(state))
        return rows if rows.x.device == rows.y.device == self.device else Rows(*(part.to(self.device) for part in rows))

    @torch.inference_mode()
    def prepare(self, rows: Rows) -> None:
        """End the warm-up, with the widths and scales of rows that are yet to be absorbed."""
        if not rows.size:
            raise ValueError("there are no training rows")
        if self.state is None or self.state.warmup:
            known = warmup.joined(self.state, rows)
            self.state = warmup.start_over(self.assembly, self.state, known, absorb=known.size - rows.size)

    def absorb(self, rows: Rows, ends_fit: bool = False) -> list[StepInfo]:
        """Absorb the fit's next rows, or others with `ends_fit`: replay would forget those. Returns what they did."""
        state, assembly, infos, done = self.state, self.assembly, list[StepInfo](), 0
        if ends_fit and state and state.fit and rows.size:
            state = state._replace(fit=None)
        with torch.inference_mode(), full_precision(self.device):
            while done < rows.size:
                fit = state.fit if state else None
                # The first pass ends where replay begins.
                rest = rows.part(done, done + fit.size - fit.absorbed if fit and fit.size > fit.absorbed else None)
                if state and fit and fit.replaying:
                    state, new, count = replay.learn(assembly, state, rest)
                elif state and not state.warmup:
                    state, new, count = online.learn(assembly, state, rest)
                else:
                    outputs = self._final_outputs(state)
                    state, new, count = warmup.learn(assembly, state, rest, reports=not ends_fit)
                    if outputs != self._final_outputs(state):
                        self.likelihood.check(rows.y, state.num_outputs)
                if state.fit:
                    state = (
                        state._replace(fit=None) if ends_fit else state.with_fit(absorbed=state.fit.absorbed + count)
                    )
                infos += () if ends_fit else new
                done += count
        self.state = state
        return infos

    @torch.inference_mode()
    def refresh_precision(self, batches: Iterable[Rows]) -> None:
        """If a replay in information form has just ended, take the precision from all of the fit's rows."""
        fit = self.fit
        if not (fit and fit.running_precision is None and replay.uses_information_form(self.filter)):
            return
        if (reached := fit.epoch_and_position)[0] > 1 and not reached[1]:
            with full_precision(self.device):
                self.state = with_fresh_precision(self.assembly, self.current, batches)

    @torch.inference_mode()
    def redo_block(self) -> None:
        """Take out the round-off by which the state depends on how the open block's rows were batched."""
        if (state := self.state) and state.filter.block:
            with full_precision(self.device):
                self.state = state._replace(filter=redo_block(self.filter, state.filter, self.assembly.units(state)))

    @torch.inference_mode()
    def without_rows(self) -> "Learner":
        """A copy that has ended its open block, and holds no rows but a warm-up's."""
        twin = copy.copy(self)
        if state := self.state:
            with full_precision(self.device):
                twin.state = online.with_closed_block(self.assembly, state).with_fit(waiting=None)
        return twin

    def _final_outputs(self, state: ModelState | None) -> int | None:
        """None while new classes can add outputs, as they do to the built-in MLP until the warm-up ends."""
        return state.num_outputs if state and (not state.warmup or self.settings.network is not None) else None
