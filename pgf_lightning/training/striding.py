"""Absorbing several rows in one Lightning step, where nobody can tell the difference.

Lightning's loop costs more for each batch than the fastest filter does for each row. So a step goes on to
the rows that follow its own, up to the next one at which anything is due, and moves Lightning's counters
on with them. `global_step`, `max_steps` and `val_check_interval` still count rows.
"""

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.utilities.model_helpers import is_overridden

from pgf_lightning._lightning import batch_index, saves_by_step

_ROW_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_LONGEST = 50


def watches_each_row(trainer: Trainer, module: LightningModule, base: type[LightningModule]) -> bool:
    """Whether any of the user's code runs for every batch. If so, each step takes one row."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if saves_by_step(callback):
            return True
        for hook in _ROW_HOOKS:
            method = getattr(callback, hook)
            harmless = (getattr(kind, hook) for kind in (Callback, ModelCheckpoint, Timer))
            ours = getattr(method, "__module__", "").startswith("pgf_lightning.")
            if getattr(method, "__func__", None) not in harmless and not ours:
                return True
    return alters_rows(trainer, module, base) or any(is_overridden(hook, module, base) for hook in _ROW_HOOKS)


def alters_rows(trainer: Trainer, module: LightningModule, base: type[LightningModule]) -> bool:
    """Whether the user's code can change a batch on its way to the learner."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    if datamodule and any(is_overridden(hook, datamodule) for hook in _TRANSFER_HOOKS):
        return True
    return any(is_overridden(hook, module, base) for hook in ("training_step", *_TRANSFER_HOOKS))


def rows_until_due(trainer: Trainer, batch_idx: int, quiet_rows: int) -> int:
    """How many rows this step may take, its own included. Within `quiet_rows` there is nothing new to log."""
    interval = trainer.log_every_n_steps or _LONGEST  # type: ignore[attr-defined]
    limits = [max(min(_LONGEST, interval - batch_idx % interval), quiet_rows), trainer.num_training_batches - batch_idx]
    if trainer.max_steps >= 0:
        limits.append(trainer.max_steps - trainer.global_step)
    if trainer.enable_validation and trainer.val_check_batch:
        done = batch_idx if trainer.check_val_every_n_epoch else batch_index(trainer, over_all_epochs=True)
        limits.append(trainer.val_check_batch - done % trainer.val_check_batch)
    return max(int(min(limits)), 1)
