"""One bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from pgf_lightning._lightning import batch_index

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30.0


class ProgressBar(TQDMProgressBar):
    """For the training rows alone. It redraws ten times a second, and not twice for every row as Lightning's does."""

    _next_redraw = 0.0

    @property
    def total_train_batches(self) -> int | float:
        """An endless stream claims the largest length there is."""
        total = super().total_train_batches
        return float("inf") if total >= sys.maxsize else total

    def init_train_tqdm(self) -> Tqdm:
        return super().init_train_tqdm() if _is_watched() else self.init_validation_tqdm()

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    init_sanity_tqdm = init_test_tqdm = init_predict_tqdm = init_validation_tqdm

    def on_train_start(self, *arguments: Any) -> None:
        super().on_train_start(*arguments)
        self._next_redraw = 0.0 if _is_watched() else time.monotonic() + _LINE_SECONDS

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (now := time.monotonic()) >= self._next_redraw and not _is_watched():
            self._next_redraw = now + _LINE_SECONDS
            self._write_line(trainer, pl_module)
        elif now >= self._next_redraw or trainer.is_last_batch:
            self._next_redraw = max(self._next_redraw, now + _BAR_SECONDS)
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_index(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if not _is_watched():
            self._write_line(trainer, pl_module)

    def _write_line(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            scores = "".join(f", {name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items())
            print(f"{trainer.global_step:,} rows absorbed, replay included{scores}", flush=True)


def _is_watched() -> bool:
    return sys.stdout.isatty() or "ipykernel" in sys.modules
