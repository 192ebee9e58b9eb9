"""Where reports go."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pgf_lightning._utils.checks import check_counts
from pgf_lightning.model.learner import Learner


def learner_of(module: Any) -> Learner:
    return module.learner


def step_of(module: LightningModule) -> int:
    """The charts' x axis: updates so far. Lightning's own counter shifts after a resume."""
    state = learner_of(module).current
    return state.filter.updates + (state.fit.waiting.size if state.fit and state.fit.waiting else 0)


def report(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Like `self.log`, which costs as much for each scalar as a whole row does."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=step_of(trainer.lightning_module))
    values = torch.tensor(list(scalars.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(scalars, values, strict=True))


def run_dir(trainer: Trainer) -> Path:
    """A folder that belongs to this run, whatever the loggers and their order."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger | CSVLogger):
            return Path(logger.log_dir)
    if logger := trainer.logger:  # type: ignore[assignment]
        getattr(logger, "experiment", None)  # W&B has no run ID until its run has started.
        return Path(logger.save_dir or trainer.default_root_dir, str(logger.name), str(logger.version))
    return Path(trainer.default_root_dir)


class IntervalCallback(Callback):
    def __init__(self, every_n_rows: int | None = None) -> None:
        check_counts(every_n_rows=1 if every_n_rows is None else every_n_rows)
        self.every_n_rows = every_n_rows

    def interval(self, trainer: Any) -> int:
        return self.every_n_rows or trainer.log_every_n_steps or 50
