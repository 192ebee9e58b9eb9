"""The commands that run a Trainer, through LightningCLI."""

import argparse
import logging
import re
import signal
import sys
import warnings
from importlib import import_module
from typing import Any, NoReturn

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from pgf_lightning._utils.files import atomic_write, location
from pgf_lightning.callbacks import Figures, StreamCheckpoint
from pgf_lightning.callbacks.reporting import run_dir
from pgf_lightning.checkpoints.reading import read_checkpoint
from pgf_lightning.model.settings import values_of
from pgf_lightning.training.progressive_net import ProgressiveNet
from pgf_lightning.training.trainer_rules import check_trainer


def run(options: argparse.Namespace, others: list[str]) -> None:
    try:
        Command(options.command, ["--help"] if options.help_all else others).execute()
    except (MisconfigurationException, ModuleNotFoundError) as error:
        raise ValueError(str(error)) from error
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, as if the fit were done.


class Command(LightningCLI):
    """Builds the model, the data and the Trainer for the Trainer's method `name`."""

    def __init__(self, name: str, options: list[str]) -> None:
        import_module("pgf_lightning.datamodules")  # So that configs can call them by their short names.
        # Lightning's banners and tips are about training by gradient.
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "LightningCLI's args parameter|.*LeafSpec")
        warnings.filterwarnings("ignore", category=DeprecationWarning)  # Of what Lightning calls in jsonargparse.
        self.name, self.options = name, options
        super().__init__(
            ProgressiveNet,
            args=options,
            run=False,  # Running it, Lightning would let a checkpoint's settings silently override the user's.
            parser_class=_Parser,
            parser_kwargs={"prog": f"pgf {name}"},
            save_config_callback=_SaveConfig if name == "fit" else None,
            save_config_kwargs={"save_to_log_dir": False},
            trainer_defaults={
                "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
                "devices": 1,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.method_options = parser.add_method_arguments(Trainer, self.name, skip={*self.subcommands()[self.name]})

    def before_instantiate_classes(self) -> None:
        if not self.config.get("data"):
            raise ValueError("there is no data. Pass --config, such as --config cubic")
        if self.name != "fit" and not self.config.ckpt_path:
            raise ValueError(f"{self.name} needs --ckpt_path")
        self.given = self.parser.parse_args(self.options, defaults=False, _skip_validation=True)
        if self.given.get("seed_everything") not in (None, False):
            for name in ("model.seed", "data.init_args.seed"):
                if name in self.config and name not in self.given:
                    self.config[name] = self.given[name] = self.config.seed_everything
        loggers, root = self.config.trainer.logger, self.config.trainer.default_root_dir
        for logger in loggers if isinstance(loggers, list) else []:
            if logger.get("init_args.save_dir") == "." and root:
                logger.init_args.save_dir = root

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init.trainer
        given = options.callbacks if isinstance(options.callbacks, list) else [options.callbacks]
        callbacks = [callback for callback in given if callback]
        if options.enable_checkpointing is not False and not any(isinstance(c, StreamCheckpoint) for c in callbacks):
            callbacks.append(StreamCheckpoint())
        return super().instantiate_trainer(**kwargs, callbacks=callbacks)

    def after_instantiate_classes(self) -> None:
        """A checkpoint brings its own settings. Those that the user has given are honoured or refused."""
        check_trainer(self.trainer)  # Before Lightning starts a process for each device.
        if (path := self.config.ckpt_path) and path != "last":
            read_checkpoint(path)
            values = values_of(self.model.learner.settings)
            names = [name for name in values if f"model.{name}" in self.given]
            given = {name: None if self.config.model[name] is None else values[name] for name in names}
            self.model = ProgressiveNet.load_from_checkpoint(path, "cpu", **given)

    def execute(self) -> None:
        trainer, options = self.trainer, {name: self.config_init[name] for name in self.method_options}
        has_failed = True
        try:
            getattr(trainer, self.name)(self.model, datamodule=self.datamodule, **options)
            if self.name == "fit":
                self._finish_fit()
            has_failed = False
        finally:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, StreamCheckpoint) and callback.path:
                    print(f"Checkpoint: {callback.path}")
                if isinstance(callback, Figures) and callback.folder:
                    print(f"Figures:    {callback.folder}")
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    logger.finalize("failed" if has_failed else "success")  # For `log_model`, after the last save.
                    logger.experiment.finish(exit_code=int(has_failed))

    def _finish_fit(self) -> None:
        """Score the held-out rows, and then learn a table's. A fit that was cut short must be able to resume."""
        trainer, data, fit = self.trainer, self.datamodule, self.model.learner.fit
        is_complete = (
            fit and fit.replaying and not fit.epoch_and_position[1] and trainer.global_step != trainer.max_steps
        )
        self._score()
        if is_complete and hasattr(data, "learn_held_out") and not data.keep_held_out:
            if (count := data.learn_held_out(self.model)) and trainer.is_global_zero:
                print(f"Learnt the {count:,} held-out rows too.")
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if count and isinstance(callback, StreamCheckpoint):
                    callback.save(trainer)

    def _score(self) -> None:
        splits = getattr(self.datamodule, "splits", None)
        if splits and splits.test.size:
            self.trainer.test(self.model, datamodule=self.datamodule)
        elif self.trainer.is_global_zero:
            for name, value in self.trainer.callback_metrics.items():
                if name.startswith(("stream_total/", "val/")):
                    print(f"{name}: {value.item():.5g}")


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line, in place of a page of usage and of each type that a misspelt choice failed to be."""
        choice = re.search(r'key "(\S+)":.*?Literal\[(.*?)\].*(?:Got|Given) value: (\w+)\s*$', message, re.DOTALL)
        raise ValueError("{} must be one of {}, not {!r}".format(*choice.groups()) if choice else message) from ex


class _SaveConfig(SaveConfigCallback):
    """Lightning's own would collide with the last run's when W&B is the first logger."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with atomic_write(location(run_dir(trainer), self.config_filename)) as file:
            file.write(self.parser.dump(self.config, skip_none=False).encode())
