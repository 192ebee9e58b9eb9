"""The callbacks that every Trainer gets."""

import sys
import time
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from pgf_lightning._lightning import batch_index
from pgf_lightning.callbacks.diagnostics import CovarianceDiagnostics, FilterDiagnostics
from pgf_lightning.callbacks.figures import Figures
from pgf_lightning.callbacks.stream_metrics import StreamMetrics


def missing_defaults(trainer: Trainer) -> list[Callback]:
    """Those that the user has not passed with settings of their own. Also swaps in the faster progress bar."""
    present: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    for index, callback in enumerate(present):
        if type(callback) is TQDMProgressBar and callback.refresh_rate == 1:
            present[index] = ProgressBar(process_position=callback.process_position)
        elif type(callback) is RichProgressBar and callback.theme is RichProgressBar().theme:
            present[index] = ProgressBar()  # Lightning's choice where rich is installed. It fails on endless streams.
    wanted: list[type[Callback]] = [] if trainer.barebones else [StreamMetrics]
    if trainer.loggers:
        wanted += [FilterDiagnostics, CovarianceDiagnostics, Figures]
    return [kind() for kind in wanted if not any(isinstance(callback, kind) for callback in present)]


class ProgressBar(TQDMProgressBar):
    """Redraws ten times a second, where Lightning's own redraws twice for every row."""

    _next_redraw = 0.0

    @property
    def total_train_batches(self) -> int | float:
        """An endless stream claims the largest length there is."""
        total = super().total_train_batches
        return float("inf") if total >= sys.maxsize else total

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (now := time.monotonic()) >= self._next_redraw or trainer.is_last_batch:
            self._next_redraw = now + 0.1
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_index(trainer))
