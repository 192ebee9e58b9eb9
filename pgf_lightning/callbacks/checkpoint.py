"""Keeping one checkpoint current, however a run ends."""

import time
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from pgf_lightning._lightning import dump_checkpoint
from pgf_lightning._utils.files import atomic_write
from pgf_lightning.callbacks.reporting import learner_of, run_dir


class StreamCheckpoint(Checkpoint):
    """Saves `last.ckpt` at intervals, when the fit ends, and on Ctrl-C, SIGTERM or an error.

    A row is absorbed whole or not at all, so the model is fit to be saved at any of those moments.

    Args:
        dirpath: By default `checkpoints` in the run's folder. Another run's file is never overwritten.
        every_n_seconds: At most this much work is lost if the process is killed.

    Attributes:
        path: The file, once it has been written.
    """

    def __init__(self, dirpath: str | Path | None = None, every_n_seconds: float = 60.0) -> None:
        self.dirpath, self.every_n_seconds = dirpath, every_n_seconds
        self.path: Path | None = None
        self._next_save = float("inf")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._next_save = time.monotonic() + self.every_n_seconds

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if time.monotonic() >= self._next_save:
            self.save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and self._next_save < float("inf"):
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the file now."""
        rehearsal = trainer.fast_dev_run  # type: ignore[attr-defined]
        if rehearsal or not trainer.is_global_zero or not learner_of(trainer.lightning_module).counters.rows:
            return
        self.path = self.path or self._free_path(trainer)
        with atomic_write(self.path) as file:
            torch.save(dump_checkpoint(trainer), file)
        self._next_save = time.monotonic() + self.every_n_seconds

    def _free_path(self, trainer: Trainer) -> Path:
        folder = Path(self.dirpath or run_dir(trainer) / "checkpoints")
        resumed = Path(trainer.ckpt_path).resolve() if trainer.ckpt_path else None
        paths = (folder / (f"last-v{version}.ckpt" if version else "last.ckpt") for version in count())
        return next(path for path in paths if not path.exists() or path.resolve() == resumed)
