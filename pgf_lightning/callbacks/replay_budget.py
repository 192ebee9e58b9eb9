"""Replay only as much as the data's size makes worthwhile."""

from lightning import Callback, LightningModule, Trainer

from pgf_lightning.callbacks.reporting import learner_of


class ReplayBudget(Callback):
    """Lowers `max_epochs` to what fits in about `seconds` on two cores, and to one pass under drift.

    Args:
        seconds: Judged from the sizes, not by the clock, so that a fit is reproducible.
    """

    def __init__(self, seconds: float = 60.0) -> None:
        self.seconds = seconds

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        learner = learner_of(pl_module)
        if learner.fit and learner.state and trainer.max_epochs:
            passes = learner.affordable_passes(learner.fit.size, self.seconds) if learner.fit.size else 1
            trainer.fit_loop.max_epochs = min(trainer.max_epochs, passes)
