"""Replay only as much as the data's size makes worthwhile."""

import math

from lightning import Callback, LightningModule, Trainer

from pgf_lightning._lightning import set_max_epochs
from pgf_lightning.callbacks.reporting import learner_of
from pgf_lightning.model.evidence import has_stalled, log_evidence
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.replay import affordable_passes


class ReplayBudget(Callback):
    """Lowers `max_epochs` to what fits in about `seconds` on two cores, and to one pass under drift.

    It also ends an additive model's fit once the evidence has stopped rising.

    Args:
        seconds: Estimated from the sizes, not by the clock, so that a fit is reproducible.
    """

    def __init__(self, seconds: float = 60.0) -> None:
        self.seconds = seconds
        self._evidence = math.nan

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.ckpt_path:
            self._evidence = math.nan
        else:
            self._lower(trainer, learner_of(pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        learner = learner_of(pl_module)
        self._lower(trainer, learner)
        before, self._evidence = self._evidence, log_evidence(learner)
        if has_stalled(before, self._evidence):
            _lower_to(trainer, trainer.current_epoch + 1, learner)

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}({self.seconds})"

    def state_dict(self) -> dict[str, float]:
        return {"evidence": self._evidence}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._evidence = state_dict["evidence"]

    def _lower(self, trainer: Trainer, learner: Learner) -> None:
        if (fit := learner.fit) and trainer.max_epochs:
            passes = affordable_passes(learner.filter, fit.size, learner.members, self.seconds) if fit.size else 1
            _lower_to(trainer, passes, learner)


def _lower_to(trainer: Trainer, passes: int, learner: Learner) -> None:
    """But not below the Trainer's minimums."""
    size = learner.fit.size if learner.fit else 0
    passes = max(passes, trainer.min_epochs or 0, math.ceil((trainer.min_steps or 0) / size) if size else 0)
    set_max_epochs(trainer, passes if trainer.max_epochs in (None, -1) else min(trainer.max_epochs or 0, passes))
