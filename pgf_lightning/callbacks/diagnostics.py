"""How the filter itself is doing."""

from statistics import fmean
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from pgf_lightning.callbacks.reporting import IntervalCallback, learner_of, report, step_of
from pgf_lightning.filter.members import take_members
from pgf_lightning.filter.progression import Progress
from pgf_lightning.filter.subspaces import OutputSpace


class FilterDiagnostics(IntervalCallback):
    """Logs `filter/*`: progression steps, effective sample size, capped and gated rows, the noise, and a process
    noise that tunes itself.

    Args:
        every_n_rows: By default the Trainer's `log_every_n_steps`.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._window: list[Progress] = []
        self._rows = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for info in outputs["updates"]:
            self._window += info.progress
            self._rows += info.size
        if self._rows >= self.interval(trainer):
            self._log(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._rows:
            self._log(trainer, pl_module)

    def _log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        learner, window = learner_of(pl_module), self._window
        self._window, self._rows = [], 0
        scalars: dict[str, float] = {"filter/gated_rows": learner.counters.gated}
        if window:
            steps = [len(progress.step_sizes) for progress in window]
            scalars |= {
                "filter/steps_mean": fmean(steps),
                "filter/steps_max": max(steps),
                "filter/effective_sample_size": learner.filter.samples.size * fmean(p.effective_share for p in window),
                "filter/capped_rows": learner.counters.capped,
            }
        if learner.settings.process_noise == "auto":
            scalars["filter/process_noise"] = learner.process_noise
        if (noise := learner.noise_variance) is not None:
            for index, deviation in enumerate(noise.sqrt().tolist()):
                scalars["filter/noise_sd" + (f"_{index}" if len(noise) > 1 else "")] = deviation
        report(trainer, scalars)


class CovarianceDiagnostics(IntervalCallback):
    """Logs `covariance/*` at intervals and when the fit ends. Of several members, the first stands for all.

    Args:
        every_n_rows: The eigenvalues cost O(D³) for D weights, so by default the interval grows with D.
    """

    max_weights = 4_000  # Beyond it even one decomposition can outlast a fit, so only the trace is logged.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step, self._interval = step_of(pl_module) if learner_of(pl_module).state else 0, 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not outputs["updates"]:
            return
        if not self._interval:
            subspace = learner_of(pl_module).filter.subspace
            rows_per_weight = 20 if isinstance(subspace, OutputSpace) else 0.5
            self._interval = self.every_n_rows or max(100, int(rows_per_weight * subspace.network.num_weights))
        if step_of(pl_module) >= self._last_step + self._interval:
            self._log(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if learner_of(pl_module).state and step_of(pl_module) > self._last_step:
            self._log(trainer, pl_module)

    def _log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = step_of(pl_module)
        belief = take_members(learner_of(pl_module).current.filter.belief, range(1))
        scalars = {"trace": belief.variance.sum().item()}
        if belief.mean.numel() <= self.max_weights:
            scalars |= spectrum_summary(belief.covariance[0])
        report(trainer, {f"covariance/{name}": value for name, value in scalars.items()})


def spectrum_summary(covariance: Tensor) -> dict[str, float]:
    """The effective rank is the exponential of the entropy of the normalised eigenvalues."""
    values = torch.linalg.eigvalsh(covariance)
    positive = values.clamp(min=values[-1] * torch.finfo(values.dtype).eps)
    return {
        "log_determinant": positive.log().sum().item(),
        "min_eigenvalue": values[0].item(),
        "max_eigenvalue": values[-1].item(),
        "effective_rank": torch.special.entr(positive / positive.sum()).sum().exp().item(),
    }
