"""Figures of held-out predictions, as files and in the loggers."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch import Tensor

from pgf_lightning.callbacks.reporting import learner_of, run_dir, step_of


class Figures(Callback):
    """Draws after `test` and `validate`, and once at the end of a `fit` that has validation rows.

    Args:
        max_rows: How many of the held-out rows to use.
    """

    def __init__(self, max_rows: int = 2000) -> None:
        self.max_rows = max_rows
        self.folder: Path | None = None  # Where the latest figures went.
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
        if trainer.state.fn != "fit":
            self._draw(trainer, pl_module, "val")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, "test")

    def _draw(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        batches, self._batches = self._batches, []
        if not batches or not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        from pgf_lightning.callbacks.plots import figures_for

        x, y = (torch.cat(parts)[: self.max_rows] for parts in zip(*batches, strict=True))
        self.folder = run_dir(trainer) / "figures"
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, figure in figures_for(pl_module, x, y, learner_of(pl_module).assembly.kinds is not None).items():
            path, tag, step = self.folder / f"{stage}_{name}.png", f"{stage}/{name}", step_of(pl_module)
            figure.savefig(path, dpi=110)
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_figure(tag, figure, step, close=False)
                elif isinstance(logger, WandbLogger):
                    logger.log_image(tag, [str(path)], step)
