"""One call of `Trainer.fit`."""

from collections.abc import Sequence
from typing import Any

from lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset

from pgf_lightning._lightning import count_steps, set_max_epochs
from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import Filter, StepInfo
from pgf_lightning.model.driver import FitDriver
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.replay import rows_to_block_end
from pgf_lightning.training.process_group import ProcessGroup
from pgf_lightning.training.striding import rows_until_due

_REPORT_ROWS = 10_000  # An endless stream has no epoch's end at which to report its outliers.
_QUICK_OPERATIONS = 2e8  # For a member's row: milliseconds. Slower rows gain nothing from sharing a step.


class Run:
    def __init__(
        self, trainer: Trainer, learner: Learner, may_stride: bool, altered: bool, is_open_ended: bool
    ) -> None:
        """With `is_open_ended` the user has set no `max_epochs`, so `min_steps` may call for further passes."""
        self.trainer, self.learner, self._is_open_ended = trainer, learner, is_open_ended
        loader = trainer.train_dataloader
        has_passes = trainer.max_epochs != 1 or bool(trainer.min_steps)
        may_move_on = has_passes and getattr(loader, "repeats", True) and not _has_fixed_rows(loader)
        self.driver = FitDriver(learner, loader, trainer.ckpt_path is not None, altered, may_move_on)
        self._strides = may_stride and self.driver.stream is not None and _is_quick(learner.filter)
        self._absorb = (ProcessGroup(learner) if trainer.world_size > 1 else learner).absorb

    def step(self, batch: Any, batch_idx: int) -> list[StepInfo]:
        driver, stream = self.driver, self.driver.stream
        if self._strides and stream is not None:
            batch = stream.upcoming(rows_until_due(self.trainer, batch_idx, self._rows_that_wait()))
        rows = checked_batch(self.learner, batch, batch_idx)
        infos = driver.absorb(rows, self._absorb, concludes=self._is_seen())
        ends_pass = stream is not None and driver.epoch_and_position()[1] == 0
        count_steps(self.trainer, rows.size, rows.size if self._strides else 1, ends_pass)
        if self.learner.counters.rows >= driver.reported.rows + _REPORT_ROWS and self.trainer.is_global_zero:
            driver.report()
        return infos

    def end_pass(self) -> None:
        if getattr(self.trainer.train_dataloader, "repeats", True):
            self.driver.end_pass()
        self.learner.redo_block()
        if self._is_open_ended and self.trainer.global_step < (self.trainer.min_steps or 0):
            set_max_epochs(self.trainer, max(self.trainer.max_epochs or 0, self.trainer.current_epoch + 2))
        if self._is_seen() or self.trainer.should_stop or self.trainer.global_step >= self.trainer.max_steps >= 0:
            self.driver.conclude()
        if self.trainer.is_global_zero:
            self.driver.report()

    def _is_seen(self) -> bool:
        """Whether the belief at the end of this epoch is validated, or is the last."""
        return self.trainer.current_epoch + 1 == self.trainer.max_epochs or sum(self.trainer.num_val_batches) > 0

    def _rows_that_wait(self) -> int:
        """In replay, nothing happens until a block is complete. An additive model's first pass is far faster so."""
        fit, state = self.learner.fit, self.learner.state
        if state and state.is_in_laid_out_pass and self.learner.settings.memory:
            return min(state.memory.schedule.review_at, state.end_of_known_rows) - state.counters.rows
        return rows_to_block_end(self.learner.filter, fit) if fit and fit.replaying else 0


def checked_batch(learner: Learner, batch: Any, batch_idx: int) -> Rows:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError(f"each batch must be a pair (x, y), not {type(batch).__name__}")
    try:
        return learner.checked(*batch)
    except ValueError as error:
        raise ValueError(f"in batch {batch_idx}, {error}") from error


def _has_fixed_rows(loader: Any) -> bool:
    return (
        not isinstance(loader.dataset, IterableDataset)
        if isinstance(loader, DataLoader)
        else isinstance(loader, Sequence)
    )


def _is_quick(config: Filter) -> bool:
    dimension, pairs = config.subspace.dimension, 0 if config.has_closed_form else config.samples.size // 2
    return (config.structure.num_values + pairs * dimension) * dimension < _QUICK_OPERATIONS
