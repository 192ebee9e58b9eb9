"""The holder of a model's state, and the one loop that takes it from row to row."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pgf_lightning._utils.precision import full_precision
from pgf_lightning._utils.rows import Rows, as_rows
from pgf_lightning.filter import Filter, StepInfo
from pgf_lightning.filter.blocks import process_noise, redo_block
from pgf_lightning.likelihoods import Likelihood
from pgf_lightning.model import online, replay
from pgf_lightning.model.adaptation import adapted, begun
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.features import Kind
from pgf_lightning.model.information_replay import anchored
from pgf_lightning.model.memory import NEVER
from pgf_lightning.model.relearning import can_revise, revised
from pgf_lightning.model.settings import Settings, checked, member_count
from pgf_lightning.model.state import Counters, Fit, ModelState


class Learner:
    """`state` is replaced only once a call has succeeded. A shallow copy shares every tensor, and goes its own way."""

    def __init__(self, settings: Settings) -> None:
        self.assembly = Assembly(checked(settings))
        self.settings = self.assembly.settings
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
    def likelihood(self) -> Likelihood:
        """That of the settings, until a further class comes."""
        return self.assembly.likelihood_of(self.state)

    @property
    def members(self) -> int:
        return member_count(self.settings)

    @property
    def counters(self) -> Counters:
        return self.state.counters if self.state else Counters()

    @property
    def fit(self) -> Fit | None:
        return self.state.fit if self.state else None

    @property
    def noise_variance(self) -> Tensor | None:
        """For each target, in the data's units. Where it varies, that of a typical row."""
        if not self.likelihood.has_noise_level:
            return None
        units = self.assembly.units(self.current).with_noise(self.current.filter.noise.expected)
        slope = units.response.warp.slope(self.current.encoding.targets.center) if units.response else 1.0
        return units.noise.mean((0, 1)) * (units.scale / slope).square()

    @property
    def process_noise(self) -> float:
        """Of members that tune it, the geometric mean."""
        value = process_noise(self.filter, self.current.filter)
        return value.log().mean().exp().item() if isinstance(value, Tensor) else value

    def to(self, device: torch.device) -> Learner:
        device = torch.device("cpu") if device.type == "mps" else device  # Apple's GPUs have no float64.
        if device != self.device:
            self.device, self.assembly = device, copy.copy(self.assembly)  # The copy has dropped what it had built.
            if (network := self.settings.network) is not None and device.type == "cpu":
                network.cpu()
        if self.state and self.state.encoding.targets.center.device != self.device:
            self.state = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), self.state)
        return self

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        before = self.state, self.assembly
        try:
            yield
        except BaseException:
            self.state, self.assembly = before
            raise

    def with_settings(self, settings: Settings) -> Learner:
        """A learner that goes on from this one's state."""
        twin = Learner(settings)
        twin.assembly, twin.device = Assembly(twin.settings, self.assembly.kinds), self.device
        twin.state = self.state and self.assembly.with_closed_block(self.state)
        return twin

    def declare(self, kinds: tuple[Kind, ...]) -> None:
        """Take rows as a table's cells from now on. Later calls may add columns, or give empty ones a kind."""
        if kinds != self.assembly.kinds:
            self.assembly = Assembly(self.settings, kinds)
            if self.state:
                state = self.state.gathered()
                self.state = state._replace(
                    encoding=state.encoding.with_kinds(kinds), memory=state.memory.widened(len(kinds))
                )

    def checked(self, x: Any, y: Any) -> Rows:
        """Rows that fit this model, on its device."""
        x_shape, y_shape = self.state.encoding.shapes if self.state else (None, None)
        rows = as_rows(x, y, x_shape, y_shape, gaps=self.assembly.kinds is not None)
        self.assembly.check_targets(self.state, rows.y)
        return rows if rows.x.device == rows.y.device == self.device else Rows(*(part.to(self.device) for part in rows))

    def prepare(self, rows: Rows, classes: int = 0) -> None:
        """Get ready for rows that are yet to be absorbed, and for at least so many `classes`."""
        if not rows.size:
            raise ValueError("there are no training rows")
        with self._computing():
            state = (
                adapted(self.assembly, self.state, rows, classes) if self.state else begun(self.assembly, rows, classes)
            )
        if not self.settings.memory:  # It has no more need of its first rows.
            state = state._replace(memory=state.memory.take(np.arange(0))).with_schedule(review_at=NEVER)
        self.state = state

    def absorb(self, rows: Rows, ends_fit: bool = False, reports: bool = True) -> list[StepInfo]:
        """Absorb the fit's next rows, or others with `ends_fit`: replay would forget those.

        Returns what they did, if it `reports`. With many classes that takes much memory.
        """
        state, infos, done = self.state, list[StepInfo](), 0
        if ends_fit and state and state.fit and rows.size:
            state = state.without_fit()
        with self._computing():
            while done < rows.size:
                fit = state.fit if state else None
                # A step ends with its pass.
                rest = rows.part(done, done + fit.size - fit.absorbed % fit.size if fit and fit.size else None)
                if state and fit and fit.replaying:
                    state, new, count = (self._pass_over if fit.skips_replay else replay.learn)(
                        self.assembly, state, rest
                    )
                else:
                    state, new, count = online.learn(self.assembly, state, rest)
                if not (done or fit or self.assembly.grows):
                    self.assembly.check_targets(state, rows.y)  # Only now is the network's width known.
                if state.fit:
                    state = state.without_fit() if ends_fit else state.with_fit(absorbed=state.fit.absorbed + count)
                infos += new if reports else ()
                done += count
        self.state = state
        return infos

    def anchor(self, batches: Iterable[Rows]) -> None:
        """If a replay in information form has just ended, solve its linear model for all of the fit's rows."""
        fit = self.fit
        if not fit or fit.skips_replay or self.current.filter.anchor or self.assembly.drifts:
            return
        if (reached := fit.epoch_and_position)[0] > 1 and not reached[1] and replay.uses_information_form(self.filter):
            with self._computing():
                state = anchored(self.assembly, self.current, batches)
            anchor = state.filter.anchor and state.filter.anchor._replace(noise=self.current.filter.noise)
            self.state = state._replace(filter=state.filter._replace(anchor=anchor))

    def redo_block(self) -> None:
        """Take out the round-off by which the state depends on how the open block's rows were batched."""
        if (state := self.state) and state.filter.block:
            with self._computing():
                self.state = state._replace(filter=redo_block(self.filter, state.filter, self.assembly.units(state)))

    def without_rows(self) -> Learner:
        """A copy that has ended its open block and emptied its memory."""
        twin = copy.copy(self)
        if state := self.state:
            with self._computing():
                state = self.assembly.with_closed_block(state).with_fit(waiting=None)
            if state.filter.anchor:
                state = state._replace(filter=state.filter.without_replay()).with_fit(skips_replay=True)
            gate = state.encoding.gate._replace(stuck=None)
            state = state._replace(encoding=state.encoding._replace(gate=gate))
            twin.state = (
                state.with_empty_memory() if state.counters.rows and state.memory.schedule.review_at < NEVER else state
            )
        return twin

    @staticmethod
    def _pass_over(assembly: Assembly, state: ModelState, rows: Rows) -> replay.Step:
        """Rows that the belief holds already, in a fit that skips replay. A whole memory is replayed instead."""
        fit, state = state.fit, assembly.with_closed_block(state).gathered()
        assert fit is not None
        if (
            (fit.absorbed + rows.size) % fit.size == 0
            and can_revise(assembly, state)
            and state.memory.is_whole(state.counters.rows)
        ):
            state = revised(assembly, state)
        return state, [], rows.size

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.inference_mode(), full_precision(self.device):
            yield
