"""One call of `Trainer.fit`."""

from typing import Any

import torch
from lightning import Trainer

from pgf_lightning.filter.records import UpdateInfo
from pgf_lightning.learner import Learner
from pgf_lightning.notices import warn_about_rows
from pgf_lightning.replay import ResumableRows
from pgf_lightning.rows import Rows
from pgf_lightning.training.resuming import attach_loader
from pgf_lightning.training.sharing import Team
from pgf_lightning.training.striding import count_steps, rows_until_due

_NOTICE_ROWS = 10_000  # An endless stream has no epoch's end at which to report its outliers.


class Run:
    def __init__(self, trainer: Trainer, learner: Learner, device: torch.device, may_stride: bool) -> None:
        self.trainer, self.learner, self.device = trainer, learner, device
        self.loader: Any = trainer.train_dataloader
        attach_loader(learner, self.loader, trainer.ckpt_path is not None, device)
        self.resumable = isinstance(self.loader, ResumableRows)
        self.strides = may_stride and self.resumable and learner.filter.is_quick
        self._absorb = (Team(learner) if trainer.world_size > 1 else learner).absorb
        self._noticed = learner.tally

    def step(self, batch: Any, batch_idx: int) -> list[UpdateInfo]:
        learner, updates = self.learner, list[UpdateInfo]()
        if self.strides:
            batch = self.loader.upcoming(rows_until_due(self.trainer, batch_idx))
        rows = checked_batch(learner, batch, batch_idx, self.device)
        self._absorb(*rows, updates)
        ends_pass = self.resumable and learner.epoch_and_position()[1] == 0
        count_steps(self.trainer, rows.size if self.strides else 1, ends_pass)
        if learner.rows_seen >= self._noticed.rows + _NOTICE_ROWS:
            self._give_notice()
        return updates

    def end_pass(self) -> None:
        if getattr(self.loader, "repeats", True):
            self.learner.end_pass()
        self._give_notice()

    def _give_notice(self) -> None:
        fit, name_row = self.learner.fit, self.loader.name_position if self.resumable else "row {}".format
        if self.trainer.is_global_zero:
            warn_about_rows(self._noticed, self.learner.tally, name_row, fit.first_row if fit else 0)
        self._noticed = self.learner.tally


def checked_batch(learner: Learner, batch: Any, batch_idx: int, device: torch.device) -> Rows:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError(f"each batch must be a pair (x, y), not {type(batch).__name__}")
    try:
        return learner.checked(batch[0], batch[1], device)
    except ValueError as error:
        raise ValueError(f"in batch {batch_idx}, {error}") from error
