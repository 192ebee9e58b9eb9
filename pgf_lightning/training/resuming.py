"""Each row exactly once. The model's own count says where a fit stands, and Lightning's loop follows it."""

from typing import Any

import torch

from pgf_lightning.learner import Learner
from pgf_lightning.replay import Fit, ResumableRows


def attach_loader(learner: Learner, loader: object, resuming: bool, device: torch.device) -> None:
    """Carry on with the last fit if these are its rows. Otherwise begin a new one from the current belief."""
    fit = learner.fit
    if not isinstance(loader, ResumableRows):
        if resuming and learner.rows_seen:
            raise ValueError(
                "this loader cannot resume, so rows would be skipped or counted twice. Use ArrayDataModule "
                "for runs that may be interrupted. To add new rows, load the checkpoint and fit without ckpt_path"
            )
        learner.begin_fit()
        return
    if fit and fit.rows_id == loader.rows_id:
        if fit.order_id != loader.order_id and fit.epoch_and_position[1]:
            raise ValueError(
                "the last fit stopped partway through these rows in another order. Use the same seed and shuffle"
            )
        learner.fit = fit._replace(order_id=loader.order_id)
    elif resuming and learner.rows_seen:
        raise ValueError(
            "ckpt_path resumes a fit, but these are not that fit's rows. To add new rows, use `pgf update`, "
            "or load the checkpoint and fit without ckpt_path"
        )
    else:
        learner.prepare(*learner.checked(*loader.known_rows(), device))
        learner.begin_fit(len(loader), loader.rows_id, loader.order_id)
    loader.cursor = learner.epoch_and_position


def align_loop_state(fit_loop: dict[str, Any], fit: Fit) -> None:
    """Rewrite a checkpoint's loop counters from the rows that were really absorbed.

    After `max_steps` or an early stop, Lightning marks the epoch as finished. After an interrupt, its
    counters can be a row ahead or behind.
    """
    epoch, position = fit.epoch_and_position
    begun = epoch + (position > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    fit_loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    fit_loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, fit.absorbed),
        "current": dict.fromkeys(epochs, position),
        "is_last_batch": False,
    }
    steps = {"ready": fit.absorbed, "completed": fit.absorbed}
    fit_loop["epoch_loop.manual_optimization.optim_step_progress"] = {"total": steps, "current": dict(steps)}
    fit_loop["state_dict"].pop("combined_loader", None)
    validation = fit_loop["epoch_loop.val_loop.batch_progress"]
    validation.update(total=dict.fromkeys(epochs, 0), current=dict.fromkeys(epochs, 0), is_last_batch=False)
