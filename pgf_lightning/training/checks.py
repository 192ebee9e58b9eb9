"""Trainer settings that would give a wrong posterior."""

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info

from pgf_lightning._lightning import set_max_epochs


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise ValueError(f'{type(strategy).__name__} shards gradients, and a filter has none. Use strategy="ddp"')
    if trainer.precision in ("16-true", "bf16-true"):
        raise ValueError(f"precision={trainer.precision!r} would round the rows too coarsely. Leave it unset")


def default_to_one_pass(trainer: Trainer) -> None:
    """Before any hook runs, Lightning replaces an unset max_epochs with 1000, or with −1 under max_steps."""
    if trainer.max_epochs in (1000, -1):
        set_max_epochs(trainer, trainer.current_epoch + 1)
        rank_zero_info("Making one pass over the rows. For replay, set max_epochs (other than 1000 or -1).")
