"""Every use of Lightning's internals. Each has a test in tests/test_lightning.py, to run against a new version.

Lightning counts optimizer steps, and takes one batch in each. Here a step is a row, and a batch may run on.
"""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def count_steps(trainer: Trainer, steps: int, batches: int, ends_epoch: bool = False) -> None:
    """Count this batch as so many `steps` and `batches`. Without steps, Lightning ignores `max_steps`."""
    loop = trainer.fit_loop.epoch_loop
    if batches > 1 or ends_epoch:
        loop.batch_progress.increment_by(batches - 1, is_last_batch=ends_epoch)
        loop._batches_that_stepped += batches - 1
    loop.manual_optimization.optim_step_progress.increment_by(steps)


def batch_index(trainer: Trainer, over_all_epochs: bool = False) -> int:
    """As `count_steps` has moved it on, which a hook's `batch_idx` does not show."""
    loop = trainer.fit_loop.epoch_loop
    return loop.total_batch_idx if over_all_epochs else loop.batch_idx


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def set_logged_step(trainer: Trainer, step: int) -> None:
    """The one under which `self.log` reaches the loggers."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def give_each_process_all_rows(trainer: Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def spawns_processes(trainer: Trainer) -> bool:
    """Whether the fit runs in copies of this process, which hand only the `state_dict` back."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def saves_by_step(callback: object) -> bool:
    return isinstance(callback, ModelCheckpoint) and bool(callback._every_n_train_steps)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """`trainer.save_checkpoint` is not atomic across file systems, and would wait for processes that may be gone."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def set_stored_progress(checkpoint: dict[str, Any], epoch: int, position: int, steps: int) -> None:
    """Rewrite a checkpoint's loop counters from the rows that were really absorbed.

    After `max_steps` or an early stop, Lightning marks the epoch as finished. After an interrupt, its
    counters can be a row ahead or behind.
    """
    fit_loop, begun = checkpoint["loops"]["fit_loop"], epoch + (position > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    fit_loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    fit_loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, steps),
        "current": dict.fromkeys(epochs, position),
        "is_last_batch": False,
    }
    stepped = {"ready": steps, "completed": steps}
    fit_loop["epoch_loop.manual_optimization.optim_step_progress"] = {"total": stepped, "current": dict(stepped)}
    fit_loop["state_dict"].pop("combined_loader", None)
    validation = fit_loop["epoch_loop.val_loop.batch_progress"]
    validation.update(total=dict.fromkeys(epochs, 0), current=dict.fromkeys(epochs, 0), is_last_batch=False)
