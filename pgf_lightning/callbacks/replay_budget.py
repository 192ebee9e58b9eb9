"""Replay only as much as the data's size makes worthwhile."""

from lightning import Callback, LightningModule, Trainer

from pgf_lightning._lightning import set_max_epochs
from pgf_lightning.callbacks.reporting import learner_of
from pgf_lightning.model.replay import affordable_passes


class ReplayBudget(Callback):
    """Lowers `max_epochs` to what fits in about `seconds` on two cores, and to one pass under drift.

    Args:
        seconds: Estimated from the sizes, not by the clock, so that a fit is reproducible.
    """

    def __init__(self, seconds: float = 60.0) -> None:
        self.seconds = seconds

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        learner = learner_of(pl_module)
        if (fit := learner.fit) and trainer.max_epochs:
            members = learner.settings.members
            passes = affordable_passes(learner.filter, fit.size, members, self.seconds) if fit.size else 1
            set_max_epochs(trainer, min(trainer.max_epochs, passes))
