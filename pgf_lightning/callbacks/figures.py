"""Figures of held-out predictions, as files and in the loggers."""

import io
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch import Tensor

from pgf_lightning._utils.files import atomic_write, location
from pgf_lightning.callbacks.reporting import learner_of, run_dir, step_of


class Figures(Callback):
    """Draws after `test` and `validate`, and from time to time in a `fit` that has validation rows, and at its end.

    Args:
        max_rows: How many of the held-out rows to use.
        every_n_seconds: The least time between two drawings during a fit.
    """

    def __init__(self, max_rows: int = 2000, every_n_seconds: float = 30.0) -> None:
        self.max_rows, self.every_n_seconds = max_rows, every_n_seconds
        self._next_drawing = time.monotonic() + every_n_seconds
        self.folder: Path | str | None = None  # Where the latest figures went.
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._count = 0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches, self._count = [], 0

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if outputs and dataloader_idx == 0 and self._count < self.max_rows:
            self._batches.append((outputs["x"], outputs["y"]))
            self._count += len(outputs["x"])

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or (time.monotonic() >= self._next_drawing and not trainer.sanity_checking):
            self._draw(trainer, pl_module, "val")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, "test")

    def _draw(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        batches, self._batches = self._batches, []
        if not batches or not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        from PIL import Image

        from pgf_lightning.callbacks.plots import figures_for

        x, y = (torch.cat(parts)[: self.max_rows] for parts in zip(*batches, strict=True))
        self.folder = location(run_dir(trainer), "figures")
        for name, figure in figures_for(pl_module, x, y, learner_of(pl_module).assembly.kinds is not None).items():
            tag, step, picture = f"{stage}/{name}", step_of(pl_module), io.BytesIO()
            figure.savefig(picture, format="png", dpi=110)
            with atomic_write(location(self.folder, f"{stage}_{name}.png")) as file:
                file.write(picture.getvalue())
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_figure(tag, figure, step, close=False)
                elif isinstance(logger, WandbLogger):
                    logger.log_image(tag, [Image.open(picture)], step)
        self._next_drawing = time.monotonic() + self.every_n_seconds
