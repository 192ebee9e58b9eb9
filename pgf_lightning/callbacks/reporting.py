"""Where reports go."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pgf_lightning._utils.checks import check_counts
from pgf_lightning._utils.files import location
from pgf_lightning.model.learner import Learner

_TRAINER_SETTINGS = ("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "world_size")
_NOT_SETTINGS = ("prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices", "schema", "trainer")


def learner_of(module: Any) -> Learner:
    return module.learner


def step_of(module: LightningModule) -> int:
    """The charts' x axis: updates so far. Lightning's own counter shifts after a resume."""
    state = learner_of(module).current
    return state.filter.updates + (state.fit.waiting.size if state.fit and state.fit.waiting else 0)


def report(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Like `self.log`, which costs as much for each scalar as a whole row does."""
    for logger in trainer.loggers:
        logger.log_metrics({**scalars, **headline(trainer, scalars)}, step=step_of(trainer.lightning_module))
        if not isinstance(logger, TensorBoardLogger):  # Its writer needs no reminder.
            logger.save()
    values = torch.tensor(list(scalars.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(scalars, values, strict=True))


def headline(trainer: Trainer, scalars: Mapping[str, float]) -> dict[str, float]:
    """The score by which TensorBoard compares runs, if it is among these. Held-out rows have the last word."""
    names = ["test/nll", "val/nll", *["stream_total/nll"] * ("val/nll" not in trainer.callback_metrics)]
    return next(({"hp_metric": scalars[name]} for name in names if name in scalars), {})


def report_settings(trainer: Any, settings: Mapping[str, Any]) -> None:
    """The model's as they are, and the Trainer's and the DataModule's under their prefixes."""
    data = trainer.datamodule
    own = {"class": type(data).__name__, **vars(data), **data.hparams} if data else {}
    others = {f"data/{name}": value for name, value in own.items() if name[0] != "_" and name not in _NOT_SETTINGS}
    others |= {f"trainer/{name}": getattr(trainer, name) for name in _TRAINER_SETTINGS}
    plain = {name: value for name, value in others.items() if isinstance(value, str | int | float | None)}
    for logger in trainer.loggers:
        logger.log_hyperparams({**settings, **plain})
        if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero:  # It writes this file only once.
            save_hparams_to_yaml(location(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)
        logger.save()


def run_dir(trainer: Trainer) -> Path | str:
    """A folder that belongs to this run, whatever the loggers and their order."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger | CSVLogger):
            return location(logger.log_dir)
    if logger := trainer.logger:  # type: ignore[assignment]
        getattr(logger, "experiment", None)  # W&B has no run ID until its run has started.
        return location(logger.save_dir or trainer.default_root_dir, str(logger.name), str(logger.version))
    return location(trainer.default_root_dir)


class IntervalCallback(Callback):
    def __init__(self, every_n_rows: int | None = None) -> None:
        check_counts(every_n_rows=1 if every_n_rows is None else every_n_rows)
        self.every_n_rows = every_n_rows

    def interval(self, trainer: Any) -> int:
        return self.every_n_rows or trainer.log_every_n_steps or 50
