"""Feeding a learner, for the Lightning module, the estimators and the commands alike.

Each row counts exactly once. The model's own count says where a fit stands, and the source of rows follows it.
"""

from collections.abc import Callable, Iterable
from typing import Any

from pgf_lightning.model.learner import Learner
from pgf_lightning.model.notices import warn_about_rows
from pgf_lightning.model.state import Fit
from pgf_lightning.model.stream import RowStream


def update(learner: Learner, batches: Iterable[tuple[Any, Any]], name_row: Callable[[int], str]) -> None:
    """Absorb batches (x, y) of new rows: all of them, or none. `name_row` names them in warnings, from 0."""
    state, before = learner.state, learner.counters
    try:
        for x, y in batches:
            learner.absorb(learner.checked(x, y), ends_fit=True)
    except BaseException:
        learner.state = state
        raise
    warn_about_rows(before, learner.counters, name_row, before.rows)


class FitDriver:
    """Carries on with the learner's last fit if `source` has its rows, and otherwise begins a new one.

    `source` is a `RowStream`, or any loader. With `resuming`, a new fit is an error.
    """

    def __init__(self, learner: Learner, source: object, resuming: bool = False) -> None:
        self.learner, self.reported = learner, learner.counters
        self.stream = source if isinstance(source, RowStream) else None
        if self.stream is not None:
            self._attach(self.stream, resuming and learner.counters.rows > 0)
        elif resuming and learner.counters.rows:
            raise ValueError(
                "this loader cannot resume, so rows would be skipped or counted twice. Use ArrayDataModule "
                "for runs that may be interrupted. To add new rows, load the checkpoint and fit without ckpt_path"
            )
        elif learner.state:  # A new model's first row begins a fit by itself.
            self._begin(Fit())

    def run(self, passes: int) -> None:
        """Go through the stream, where no Trainer does."""
        assert self.stream is not None
        for epoch in range(passes):
            for x, y in self.stream.blocks(epoch):
                self.learner.absorb(self.learner.checked(x, y))
            self.report()

    def end_pass(self) -> None:
        """A loader of unknown size has run out, so any further rows in this fit are replay."""
        if (fit := self.learner.fit) and not fit.size:
            self.learner.state = self.learner.current.with_fit(size=fit.absorbed)

    def report(self) -> None:
        """Warn about the rows since the last report that were not absorbed in full."""
        before, self.reported, fit = self.reported, self.learner.counters, self.learner.fit
        name_row = "row {}".format if self.stream is None else self.stream.name_position
        warn_about_rows(before, self.reported, name_row, fit.first_row if fit else 0)

    def epoch_and_position(self) -> tuple[int, int]:
        return self.learner.fit.epoch_and_position if self.learner.fit else (0, 0)

    def _attach(self, stream: RowStream, resuming: bool) -> None:
        learner, fit, rows_id = self.learner, self.learner.fit, stream.rows.digest()
        if fit and fit.rows_id == rows_id:
            if fit.order_id != stream.order_id and fit.epoch_and_position[1]:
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
            learner.prepare(learner.checked(*stream.known_rows()))
            self.reported = learner.counters
            self._begin(Fit(size=len(stream), rows_id=rows_id, order_id=stream.order_id))
        stream.cursor = self.epoch_and_position

    def _begin(self, fit: Fit) -> None:
        state = self.learner.current
        has_left_prior = state.counters.rows or (state.fit and state.fit.base)
        fit = fit._replace(first_row=state.counters.rows, base=state.filter.belief if has_left_prior else None)
        self.learner.state = state._replace(fit=fit)
