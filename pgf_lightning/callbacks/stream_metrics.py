"""Test-then-train: every row is predicted before it is absorbed, so the stream is its own test set."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from torchmetrics import MetricCollection

from pgf_lightning.callbacks.reporting import IntervalCallback, learner_of, report
from pgf_lightning.filter.state import StepInfo, forecasts
from pgf_lightning.metrics import default_metrics


class StreamMetrics(IntervalCallback):
    """Logs `stream/*` over the latest rows, and `stream_total/*` over the fit. Replayed rows don't count.

    Args:
        every_n_rows: The window's length. By default the Trainer's `log_every_n_steps`.
    """

    def __init__(self, every_n_rows: int | None = None) -> None:
        super().__init__(every_n_rows)
        self.setup()  # A Trainer that spawns its processes asks for our state without having called it.

    def setup(self, trainer: Any = None, pl_module: Any = None, stage: str = "fit") -> None:
        self._rows: list[StepInfo] = []
        self._count = 0
        self._window, self._totals = MetricCollection({}), MetricCollection({})
        self._restored: dict[str, Any] = {}

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for info in outputs["updates"]:
            if not info.forecast:
                continue
            if self._rows and not _are_alike(info, self._rows[0]):
                self._score(trainer)
            start = 0
            while start < info.size:
                stop = min(start + self.interval(trainer) - self._count, info.size)
                self._rows.append(info.part(start, stop))
                self._count, start = self._count + stop - start, stop
                if self._count >= self.interval(trainer):
                    self._score(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._rows:
            self._score(trainer)
        if self._totals:
            report(trainer, {f"stream_total/{name}": value.item() for name, value in self._totals.compute().items()})

    def state_dict(self) -> dict[str, Any]:
        return {name: metric.state_dict() for name, metric in self._totals.items()} or self._restored

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._rows:  # Or a resumed run's totals would miss them.
            self._score(trainer)
            checkpoint.setdefault("callbacks", {})[self.state_key] = self.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def _score(self, trainer: Trainer) -> None:
        infos, self._rows, self._count = self._rows, [], 0
        learner = learner_of(trainer.lightning_module)
        was_binary = infos[0].forecast[0].shape[2] == 1  # A third class may since have changed the likelihood.
        prediction = forecasts(learner.assembly.likelihood if was_binary else learner.likelihood, infos)
        self._window = self._window or default_metrics(prediction)
        self._window.update(prediction, torch.cat([info.y for info in infos]))
        for name, total in self._totals.items():
            total.merge_state(self._window[name])
        if not self._totals:
            self._totals = self._window.clone()
            del self._totals["uce"]  # It keeps every row, and a stream can be endless.
            for name, state in self._restored.items():
                self._totals[name].merge_state(self._window[name].unique_state | state)
        scalars = {f"stream/{name}": value.item() for name, value in self._window.compute().items()}
        self._window.reset()
        report(trainer, scalars)
        shown = ("stream/rmse", "stream/accuracy", "stream/nll")
        trainer.progress_bar_metrics.update({name: scalars[name] for name in shown if name in scalars})


def _are_alike(info: StepInfo, other: StepInfo) -> bool:
    """Whether the two have the same classes and the same warp."""
    warps = [each.units.response and torch.stack(each.units.response.warp).tolist() for each in (info, other)]
    return info.forecast[0].shape[2:] == other.forecast[0].shape[2:] and warps[0] == warps[1]
