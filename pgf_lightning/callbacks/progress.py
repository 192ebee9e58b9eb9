"""A progress bar that keeps out of the way of fast rows."""

import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from pgf_lightning._lightning import batch_index


class ProgressBar(TQDMProgressBar):
    """Redraws ten times a second, where Lightning's own redraws twice for every row."""

    _next_redraw = 0.0

    @property
    def total_train_batches(self) -> int | float:
        """An endless stream claims the largest length there is."""
        total = super().total_train_batches
        return float("inf") if total >= sys.maxsize else total

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (now := time.monotonic()) >= self._next_redraw or trainer.is_last_batch:
            self._next_redraw = now + 0.1
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_index(trainer))
