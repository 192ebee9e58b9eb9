"""The commands that run a Trainer, through LightningCLI."""

import logging
import signal
import sys
import warnings
from importlib import import_module
from typing import Any, NoReturn

import torch
from jsonargparse import Namespace
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from pgf_lightning.callbacks import Figures, StreamCheckpoint
from pgf_lightning.callbacks.reporting import run_dir
from pgf_lightning.checkpoints import read_checkpoint
from pgf_lightning.module import ProgressiveNet
from pgf_lightning.training import check_trainer


def run(command: str, options: list[str]) -> None:
    _start(_Commands, command, options)


def configured_datamodule(options: list[str]) -> Any:
    """The DataModule that the options of a `test` command describe."""
    return _start(_Unrun, "test", options).datamodule


def _start(cli: type[LightningCLI], command: str, options: list[str]) -> LightningCLI:
    import_module("pgf_lightning.datamodules")  # So that configs can call them by their short names.
    # Lightning's banners and tips are about training by gradient.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "LightningCLI's args parameter|.*LeafSpec")
    warnings.filterwarnings("ignore", category=DeprecationWarning)  # Of what Lightning calls in jsonargparse.
    try:
        return cli(
            ProgressiveNet,
            args=[command, *options],
            parser_class=_Parser,
            parser_kwargs={"prog": "pgf"},
            save_config_callback=_SaveConfig if command == "fit" else None,
            save_config_kwargs={"save_to_log_dir": False},
            trainer_defaults={
                "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
                "devices": 1,
                "max_epochs": 1,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
    except (MisconfigurationException, ModuleNotFoundError) as error:
        raise ValueError(str(error)) from error


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(message) from ex  # In place of a page of usage.


class _SaveConfig(SaveConfigCallback):
    """Lightning's own would collide with the last run's when W&B is the first logger."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = run_dir(trainer)
        folder.mkdir(parents=True, exist_ok=True)
        self.parser.save(self.config, folder / self.config_filename, skip_none=False, overwrite=True, multifile=False)


class _Commands(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    @property
    def _options(self) -> Namespace:
        return self.config[str(self.config.subcommand)]

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings silently override the user's."""

    def before_instantiate_classes(self) -> None:
        options = self._options
        if not options.get("data"):
            raise ValueError("there is no data. Pass --config, such as --config cubic")
        if self.subcommand != "fit" and not options.ckpt_path:
            raise ValueError(f"{self.subcommand} needs --ckpt_path")
        loggers = options.trainer.logger
        for logger in loggers if isinstance(loggers, list) else []:
            if logger.get("init_args.save_dir") == "." and options.trainer.default_root_dir:
                logger.init_args.save_dir = options.trainer.default_root_dir

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self._get(self.config_init, "trainer")
        given = options.callbacks if isinstance(options.callbacks, list) else [options.callbacks]
        callbacks = [callback for callback in given if callback]
        if options.enable_checkpointing is not False and not any(isinstance(c, StreamCheckpoint) for c in callbacks):
            callbacks.append(StreamCheckpoint())
        return super().instantiate_trainer(**kwargs, callbacks=callbacks)

    def after_instantiate_classes(self) -> None:
        """A checkpoint brings its own settings. Those that the user changed are honoured or refused."""
        check_trainer(self.trainer)  # Before Lightning starts a process for each device.
        if path := self._options.ckpt_path:
            read_checkpoint(path)
            defaults, learner = ProgressiveNet().hparams, self.model.learner
            changed = {name: value for name, value in self.model.hparams.items() if value != defaults[name]}
            if self._options.model.likelihood is not None:
                changed["likelihood"] = learner.likelihood
            self.model = ProgressiveNet.load_from_checkpoint(path, "cpu", network=learner.module, **changed)

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except SIGTERMException:
            sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, as if the fit were done.
        finally:
            self._finish()

    def after_fit(self) -> None:
        splits = getattr(self.datamodule, "splits", None)
        if splits and splits.test.size:
            self.trainer.test(self.model, datamodule=self.datamodule)
        elif self.trainer.is_global_zero:
            for name, value in self.trainer.callback_metrics.items():
                if name.startswith(("stream_total/", "val/")):
                    print(f"{name}: {value.item():.5g}")

    def _finish(self) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, StreamCheckpoint) and callback.path:
                print(f"Checkpoint: {callback.path}")
            if isinstance(callback, Figures) and callback.folder:
                print(f"Figures:    {callback.folder}")
        for logger in self.trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()


class _Unrun(_Commands):
    def _run_subcommand(self, subcommand: str) -> None:
        pass
