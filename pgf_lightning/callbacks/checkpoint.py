"""Keeping one checkpoint current, however a run ends."""

import time
from itertools import count
from pathlib import Path
from typing import Any
from weakref import proxy

import fsspec
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from pgf_lightning._lightning import dump_checkpoint
from pgf_lightning._utils.files import atomic_write, exists, location
from pgf_lightning.callbacks.reporting import learner_of, run_dir


class StreamCheckpoint(ModelCheckpoint):
    """Saves `last.ckpt` at intervals, when the fit ends, and on Ctrl-C, SIGTERM or an error.

    A row is absorbed whole or not at all, so the model is fit to be saved at any of those moments. `ckpt_path="last"`
    and the loggers' `log_model` find the file.

    Args:
        dirpath: A folder or an fsspec URL. By default `checkpoints` in the run's folder. Another run's file is never
            overwritten.
        every_n_seconds: At most this much work is lost if the process is killed.

    Attributes:
        path: The file, once it has been written.
    """

    def __init__(self, dirpath: str | Path | None = None, every_n_seconds: float = 60.0) -> None:
        super().__init__(dirpath, save_top_k=0, every_n_epochs=0)  # So that Lightning's own rules never save.
        self.every_n_seconds = every_n_seconds
        self.path: Path | str | None = None
        self._next_save = float("inf")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning would take the first logger's folder, which W&B's runs share."""

    def state_dict(self) -> dict[str, Any]:
        return {}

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
        path, self._next_save = self.path or self._free_path(trainer), float("inf")  # A failure is not tried again.
        with atomic_write(path) as file:
            torch.save(dump_checkpoint(trainer), file)
        self.path, self._next_save = path, time.monotonic() + self.every_n_seconds
        self.last_model_path = self.best_model_path = str(path)
        for logger in trainer.loggers:
            logger.after_save_checkpoint(proxy(self))

    def _free_path(self, trainer: Trainer) -> Path | str:
        folder = self.dirpath or location(run_dir(trainer), "checkpoints")
        resumed = trainer.ckpt_path and fsspec.url_to_fs(str(trainer.ckpt_path))[1]
        paths = (location(folder, f"last-v{version}.ckpt" if version else "last.ckpt") for version in count())
        return next(path for path in paths if not exists(path) or fsspec.url_to_fs(str(path))[1] == resumed)
