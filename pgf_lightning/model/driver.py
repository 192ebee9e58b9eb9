"""Feeding a learner, for the Lightning module, the estimators and the commands alike.

Each row counts exactly once. The model's own count says where a fit stands, and the source of rows follows it.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import StepInfo
from pgf_lightning.model.evidence import has_stalled, log_evidence
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.moving_source import MovingSource
from pgf_lightning.model.state import Counters, Fit, PastFit
from pgf_lightning.model.stream import RowStream

_LISTED = 10
_KEPT_VALUES = 2**25  # Of a loader's rows, at most: 256 MB.


class OutlierWarning(UserWarning):
    """A row was so far from the others that it was given almost no weight."""


class StepLimitWarning(UserWarning):
    """A row's progression ran out of steps."""


def update(learner: Learner, batches: Iterable[tuple[Any, Any]], name_row: Callable[[int], str]) -> None:
    """Absorb batches (x, y) of new rows: all of them, or none. `name_row` names them in warnings, from 0."""
    before = learner.counters
    with learner.all_or_nothing():
        for x, y in batches:
            learner.absorb(learner.checked(x, y), ends_fit=True, reports=False)
    _warn(before, learner.counters, name_row, before.rows)


class FitDriver:
    """Carries on with the learner's last fit if `source` has its rows, and otherwise begins a new one.

    `source` is a `RowStream`, or any loader. With `resuming`, a new fit is an error. With `altered`, the rows are
    changed on their way from the source. A source that `may_move_on` need not repeat its rows in each pass.
    """

    def __init__(
        self, learner: Learner, source: object, resuming: bool = False, altered: bool = False, may_move_on: bool = False
    ) -> None:
        self.learner, self.reported = learner, learner.counters
        self.stream = source if isinstance(source, RowStream) else None
        self._kept: _KeptPass | None = _KeptPass() if altered or self.stream is None else None
        self._moving = MovingSource() if may_move_on and self.stream is None else None
        self._before_pass = learner.state
        if self.stream is not None:
            self._attach(self.stream, resuming and learner.counters.rows > 0)
        elif resuming and learner.counters.rows:
            raise ValueError(
                "this loader cannot resume, so rows would be skipped or counted twice. Use ArrayDataModule "
                "for runs that may be interrupted. To add new rows, load the checkpoint and fit without ckpt_path"
            )
        elif learner.state:  # A new model's first row begins a fit by itself.
            self._begin(Fit())

    def run(self, passes: int, may_stop: bool = False) -> int:
        """Go through the stream, where no Trainer does. Returns how often: with `may_stop`, while that pays."""
        assert self.stream is not None
        evidence = math.nan
        for epoch in range(passes):
            for x, y in self.stream.blocks(epoch):
                self.absorb(self.learner.checked(x, y), partial(self.learner.absorb, reports=False))
            self.report()
            if may_stop and has_stalled(evidence, evidence := log_evidence(self.learner)):
                break
        self.conclude()
        return epoch + 1

    def absorb(
        self, rows: Rows, by: Callable[[Rows], list[StepInfo]] | None = None, concludes: bool = False
    ) -> list[StepInfo]:
        """Absorb the fit's next rows, and with `concludes` go on to `conclude`: both, or neither.

        `by` stands in for `Learner.absorb`.
        """
        with self.learner.all_or_nothing():
            rows, fit = self._sifted(rows), self.learner.fit
            if self._kept and fit and fit.replaying:
                self._kept.add(rows, fit)
            infos = (by or self.learner.absorb)(rows)
            if concludes:
                self.conclude()
        return infos

    def conclude(self) -> None:
        """If a replay has just ended, make its belief fit for use. That changes nothing about any further pass."""
        if self._kept is None and self.stream is not None:
            self.learner.anchor(self.learner.checked(x, y) for x, y in self.stream.blocks(0))
        elif self._kept and self._kept.rows:
            self.learner.anchor([self._kept.rows])

    def end_pass(self) -> None:
        """A loader of unknown size has run out, so any further rows in this fit are replay."""
        if (fit := self.learner.fit) and not fit.size and not (self._moving and self._moving.has_moved_on):
            self.learner.state = self.learner.current.with_fit(size=fit.absorbed)
        if self._moving:
            self._moving.end_pass()
            self._before_pass = self.learner.state

    def report(self) -> None:
        """Warn about the rows since the last report that were not absorbed in full."""
        before, self.reported, fit = self.reported, self.learner.counters, self.learner.fit
        name_row = "row {}".format if self.stream is None else self.stream.name_position
        _warn(before, self.reported, name_row, fit.first_row if fit else 0)

    def epoch_and_position(self) -> tuple[int, int]:
        return self.learner.fit.epoch_and_position if self.learner.fit else (0, 0)

    def _sifted(self, rows: Rows) -> Rows:
        if self._moving is None:
            return rows
        had_moved_on, rows = self._moving.has_moved_on, self._moving.sift(rows)
        if self._moving.has_moved_on and not had_moved_on:  # What this pass has done was no replay after all.
            self.learner.state, self._kept = self._before_pass, None
            self._begin(Fit())
        return rows

    def _attach(self, stream: RowStream, resuming: bool) -> None:
        learner, rows_id = self.learner, stream.rows.digest()
        if past := learner.state and next((fit for fit in learner.state.past_fits if fit.rows_id == rows_id), None):
            self._take_up(past, len(stream))
        if (fit := learner.fit) and fit.rows_id == rows_id:
            # Only the first pass must keep its order once other rows have come, since no later one absorbs anything.
            if (
                fit.order_id != stream.order_id
                and fit.epoch_and_position[1]
                and not (fit.skips_replay and fit.replaying)
            ):
                raise ValueError(
                    "the last fit stopped partway through these rows in another order. Use the same seed and shuffle"
                )
            learner.state = learner.current.with_fit(order_id=stream.order_id)
        elif resuming:
            raise ValueError(
                "ckpt_path resumes a fit, but these are not that fit's rows. To add new rows, use `pgf update`, "
                "or load the checkpoint and fit without ckpt_path"
            )
        else:
            learner.prepare(learner.checked(*stream.known_rows()), stream.classes)
            self._begin(Fit(size=len(stream), rows_id=rows_id, order_id=stream.order_id))
        stream.cursor = self.epoch_and_position

    def _take_up(self, past: PastFit, size: int) -> None:
        state = self.learner.current.without_fit()
        first_row = state.counters.rows - min(past.absorbed, size)
        fit = Fit(first_row, None, size, past.absorbed, past.rows_id, past.order_id, skips_replay=True)
        self.learner.state = state._replace(fit=fit, past_fits=tuple(each for each in state.past_fits if each != past))

    def _begin(self, fit: Fit) -> None:
        state = self.learner.current
        has_left_prior = state.counters.rows or (state.fit and state.fit.base)
        if state.filter.anchor:  # Its belief holds only at that point, which replay would leave.
            fit = fit._replace(skips_replay=True)
        elif has_left_prior:
            fit = fit._replace(base=state.filter.belief)
        self.learner.state = state.without_fit()._replace(fit=fit._replace(first_row=state.counters.rows))


class _KeptPass:
    """The end of a replay needs all rows once more, and a loader can't be asked for them."""

    def __init__(self) -> None:
        self.rows: Rows | None = None
        self._parts: list[Rows] = []
        self._size = 0

    def add(self, rows: Rows, fit: Fit) -> None:
        if self.rows is None and fit.size * (rows.x.shape[1:].numel() + rows.y.shape[1]) <= _KEPT_VALUES:
            self._parts.append(Rows.join([rows]))
            self._size += rows.size
            if self._size >= fit.size:
                self.rows, self._parts = Rows.join(self._parts).part(0, fit.size), []


def _warn(before: Counters, after: Counters, name_row: Callable[[int], str], first_row: int) -> None:
    """`name_row` says what the user calls a row, counted from the model's row `first_row`."""
    if fresh := [row - first_row for row in after.outliers if row not in before.outliers]:
        more = max(after.gated - before.gated, len(fresh)) - _LISTED
        # The memory can show an outlier among the rows of earlier calls.
        listed = [name_row(row) if row >= 0 else f"the row {-row} before these" for row in fresh[:_LISTED]]
        names = ", ".join(listed) + (f" and {more} more" if more > 0 else "")
        message = f"Far from all other rows, and given almost no weight: {names}. Check for mistyped values."
        warnings.warn(message, OutlierWarning, stacklevel=4)
    if after.capped > before.capped:
        message = f"{after.capped - before.capped} rows ran out of progression steps, or of samples with weight, "
        message += "and were absorbed only in part. Raise max_steps_per_row or num_samples, "
        message += "or check that noise_variance is not far too small."
        warnings.warn(message, StepLimitWarning, stacklevel=4)
