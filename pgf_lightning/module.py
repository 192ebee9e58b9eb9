"""`ProgressiveNet`: the Lightning shell around the learner."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from torchmetrics import Metric

from pgf_lightning import callbacks, checkpoints
from pgf_lightning.callbacks.reporting import report
from pgf_lightning.files import atomic_write
from pgf_lightning.filter.belief import Belief
from pgf_lightning.learner import Learner, Tally
from pgf_lightning.likelihoods import Likelihood
from pgf_lightning.metrics import default_metrics
from pgf_lightning.networks import check_module
from pgf_lightning.notices import warn_about_rows
from pgf_lightning.posterior import Posterior
from pgf_lightning.predictions import Prediction
from pgf_lightning.replay import ResumableRows
from pgf_lightning.resuming import align_loop_state, attach_loader
from pgf_lightning.settings import Settings
from pgf_lightning.striding import count_steps, rows_until_due, watches_each_row
from pgf_lightning.filter.update import UpdateInfo


class ProgressiveNet(LightningModule):
    """A Bayesian neural network that learns one row at a time. Its widths come from the data.

    Args:
        hidden: Units in each hidden layer of the built-in MLP. By default `[50]`; `[]` is a linear model.
        activation: relu, leaky_relu, elu, gelu, silu, softplus, tanh or sigmoid. By default gelu in the
            `outputs` subspace and relu in the others.
        network: Your own module in place of the MLP. It is copied, and its weights are the prior mean.
            Only parameters with `requires_grad` are learnt.
        likelihood: gaussian, bernoulli, categorical, student_t, poisson, heteroscedastic, or an object.
        noise_variance: In the targets' own units: one number, or one for each target. By default it is learnt.
        subspace: activations, outputs or weights. `auto` is `activations` where that is affordable.
        num_samples: Samples in each progression step. By default it grows with the subspace's dimension.
        sampler: lcd or random.
        step_size: A fixed share of the likelihood for each progression step. By default it adapts.
        max_steps_per_row: A row that needs more steps is absorbed in part, and reported.
        prior: For the built-in MLP: fan_in, or unit for the paper's.
        prior_variance: One prior variance for every weight, in place of the usual ones.
        learn_prior: Whether replay also learns how much each input and layer matters.
        standardize: Whether to scale inputs and targets. By default only for the built-in MLP.
        process_noise: Variance added to every weight after each row, to follow drift.
        forgetting: The share of all that was learnt to forget after each row, to follow drift.
        seed: Sets the prior's means and the samples' orientations.
    """

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        activation: str | None = None,
        network: nn.Module | None = None,
        likelihood: str | Likelihood = "gaussian",
        noise_variance: float | Sequence[float] | None = None,
        subspace: str = "auto",
        num_samples: int | None = None,
        sampler: str = "lcd",
        step_size: float | None = None,
        max_steps_per_row: int = 200,
        prior: str = "fan_in",
        prior_variance: float | None = None,
        learn_prior: bool = True,
        standardize: bool | None = None,
        process_noise: float = 0.0,
        forgetting: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        settings = Settings(
            hidden=hidden,
            activation=activation,
            likelihood=checkpoints.restore_likelihood(likelihood)
            if isinstance(likelihood, dict)
            else likelihood,
            noise_variance=noise_variance,
            subspace=subspace,
            num_samples=num_samples,
            sampler=sampler,
            step_size=step_size,
            max_steps_per_row=max_steps_per_row,
            prior=prior,
            prior_variance=prior_variance,
            learn_prior=learn_prior,
            standardize=standardize,
            process_noise=process_noise,
            forgetting=forgetting,
            seed=seed,
        )
        if network is not None:
            settings.check_fit_for_own_network()
            check_module(network)
        # The learner is no submodule, so that `.half()` and `.train()` cannot reach its tensors or the network.
        self.learner = Learner(settings, copy.deepcopy(network))
        self.automatic_optimization = False
        self._save_settings(settings)
        self._posterior: Posterior | None = None
        self._held_out: dict[int, dict[str, Metric]] = {}
        self._tally_at_last_notice = Tally()
        self._strides = False

    # Without a Trainer.

    def update(self, x: Any, y: Any) -> None:
        """Absorb new rows in order: x is (n, ...), and y is (n,) or (n, targets). All of them, or none."""
        learner = self._learner_on_device()
        if self._trainer is not None and self._trainer.training:
            raise RuntimeError(
                "update() cannot be called during Trainer.fit, whose replay would forget the rows"
            )
        before = learner.tally
        learner.update(*learner.checked(x, y, self._filter_device))
        warn_about_rows(
            before, learner.tally, lambda rows: [_name_in_batch(row - before.rows) for row in rows]
        )

    def prepare(self, x: Any, y: Any) -> None:
        """Take widths and scales from typical rows without absorbing them, in place of a warm-up."""
        learner = self._learner_on_device()
        learner.prepare(*learner.checked(x, y, self._filter_device))

    def predict(self, x: Any) -> Prediction:
        """The distribution of the targets of rows x (n, ...): of shape (n,), or (n, targets) for several."""
        return self.posterior.predict(x)

    def forward(self, x: Any) -> Prediction:
        return self.predict(x)

    def predict_joint(self, x: Any, *, noise: bool = False) -> MultivariateNormal:
        """The joint distribution of the function's values on rows x, flattened row by row.

        They are in the targets' units, or else logits or log rates. `noise=True` gives the targets instead.
        """
        return self.posterior.joint(x, noise)

    def sample_functions(self, count: int = 1, *, seed: int | None = None) -> Callable[[Any], Tensor]:
        """Draw plausible functions. The result maps rows x to their expected targets, (count, n, ...)."""
        return self.posterior.sample_functions(count, seed)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint for `load_from_checkpoint`, atomically."""
        checkpoint = {
            "pytorch-lightning_version": lightning.__version__,
            self.CHECKPOINT_HYPER_PARAMS_KEY: dict(self.hparams),
            "state_dict": self.state_dict(),
        }
        self.on_save_checkpoint(checkpoint)
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    @property
    def posterior(self) -> Posterior:
        learner = self._learner_on_device()
        if self._posterior is None or self._posterior.state is not learner.state:
            self._posterior = Posterior(learner)
        return self._posterior

    @property
    def belief(self) -> Belief:
        """A copy of the Gaussian over the weights, with `mean` (D,) and `covariance` (D, D)."""
        belief = self._learner_on_device().current.filter.belief
        covariance = belief.covariance
        return Belief.of(belief.mean.clone(), (covariance + covariance.T) / 2)

    @property
    def rows_seen(self) -> int:
        """Rows absorbed so far. Replay adds none."""
        return self.learner.rows_seen

    @property
    def noise_variance(self) -> Tensor | None:
        """For each target, in its own units. None if the likelihood has no single noise level."""
        return self.learner.noise_variance

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        trainer = self.trainer
        present: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        for index, callback in enumerate(present):
            if type(callback) is TQDMProgressBar and callback.refresh_rate == 1:
                present[index] = callbacks.ProgressBar(process_position=callback.process_position)
        wanted: list[type[Callback]] = [] if trainer.barebones else [callbacks.StreamMetrics]
        if trainer.loggers:
            wanted += [callbacks.FilterDiagnostics, callbacks.CovarianceDiagnostics, callbacks.Figures]
        return [kind() for kind in wanted if not any(isinstance(callback, kind) for callback in present)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _NoOptimizer()

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.world_size > 1:
            raise ValueError(
                f"{type(trainer.strategy).__name__} on {trainer.world_size} devices would give each a part of the "
                "rows, and a filter needs them all. Use Trainer(devices=1)"
            )
        if trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                f"precision={trainer.precision!r} would round the rows too coarsely. Leave precision unset"
            )
        # Lightning has already replaced an unset max_epochs with one of these.
        if stage == "fit" and trainer.max_epochs in (1000, -1):
            trainer.fit_loop.max_epochs = trainer.current_epoch + 1
            rank_zero_info(
                "Making one pass over the rows. For replay, set max_epochs (other than 1000 or -1)."
            )

    def on_train_start(self) -> None:
        trainer, loader = self.trainer, self.trainer.train_dataloader
        attach_loader(self._learner_on_device(), loader, trainer.ckpt_path is not None, self._filter_device)
        self._tally_at_last_notice = self.learner.tally
        self._strides = isinstance(loader, ResumableRows) and not watches_each_row(
            trainer, self, ProgressiveNet
        )

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # Rows move once they are checked and in float64.

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        learner, trainer = self.learner, self.trainer
        if self._strides and learner.filter.is_quick:
            batch = trainer.train_dataloader.upcoming(rows_until_due(trainer, batch_idx))
        x, y = self._checked_batch(batch, batch_idx)
        updates: list[UpdateInfo] = []
        learner.absorb(x, y, updates)
        if self._strides:
            count_steps(trainer, len(x), last=learner.epoch_and_position()[1] == 0)
        else:
            count_steps(trainer, 1)
        return {"updates": updates}

    def on_train_epoch_end(self) -> None:
        self.learner.end_pass()
        loader, fit = self.trainer.train_dataloader, self.learner.fit
        first_row = fit.first_row if fit else 0

        def name_rows(rows: Sequence[int]) -> list[str]:
            positions = [row - first_row for row in rows]
            if isinstance(loader, ResumableRows) and min(positions) >= 0:
                return loader.name_rows(positions)
            return [_name_in_batch(position) for position in positions]

        warn_about_rows(self._tally_at_last_notice, self.learner.tally, name_rows)
        self._tally_at_last_notice = self.learner.tally

    # Held-out rows.

    def validation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor] | None:
        if self.trainer.sanity_checking and self.learner.state is None:
            return None
        x, y = self._checked_batch(batch, batch_idx)
        prediction = self.predict(x)
        if dataloader_idx not in self._held_out:
            self._held_out[dataloader_idx] = default_metrics(prediction)
        for metric in self._held_out[dataloader_idx].values():
            metric.update(prediction, y, x)
        return {"x": x, "y": y}

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def on_validation_epoch_start(self) -> None:
        self._held_out = {}

    def on_test_epoch_start(self) -> None:
        self._held_out = {}

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("val")

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")

    def _log_held_out(self, stage: str) -> None:
        held_out, self._held_out = self._held_out, {}
        scalars = {
            f"{stage}/{name}"
            + (f"/dataloader_idx_{index}" if len(held_out) > 1 else ""): metric.compute().item()
            for index, metrics in held_out.items()
            for name, metric in metrics.items()
        }
        if self.trainer.state.fn != "fit":
            self.log_dict(scalars)
        elif scalars and not self.trainer.sanity_checking:
            report(self.trainer, scalars)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.HEADER] = checkpoints.make_header(self.learner)
        if self.learner.fit and self.learner.fit.rows_id and "loops" in checkpoint:
            align_loop_state(checkpoint["loops"]["fit_loop"], self.learner.fit)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_header(checkpoint, self.learner)
        header = checkpoint[checkpoints.HEADER]
        if "network" in header and self.learner.module is None:
            self.learner = Learner(self.learner.settings, checkpoints.restore_module(header["network"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + name: tensor for name, tensor in checkpoints.to_tensors(self.learner).items()}
        )

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        own = {
            name.removeprefix(prefix): tensor
            for name, tensor in state_dict.items()
            if name.startswith(prefix)
        }
        self.learner = checkpoints.from_tensors(own, self.learner)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_posterior": None}

    def _save_settings(self, settings: Settings) -> None:
        self.save_hyperparameters(checkpoints.describe_settings(settings))

    def _checked_batch(self, batch: Any, batch_idx: int) -> tuple[Tensor, Tensor]:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ValueError(f"each batch must be a pair (x, y), not {type(batch).__name__}")
        try:
            return self.learner.checked(batch[0], batch[1], self._filter_device)
        except ValueError as error:
            raise ValueError(f"in batch {batch_idx}, {error}") from error

    @property
    def _filter_device(self) -> torch.device:
        """Apple's GPUs have no float64, so there the filter stays on the CPU."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    def _learner_on_device(self) -> Learner:
        learner, device = self.learner, self._filter_device
        if learner.state and learner.state.inputs.center.device != device:
            learner.state = move_data_to_device(learner.state, device)
            if learner.fit:
                learner.fit = learner.fit._replace(base=move_data_to_device(learner.fit.base, device))
        return learner


class _NoOptimizer(torch.optim.Optimizer):
    """Lightning warns if a module has no optimizer."""

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})


def _name_in_batch(position: int) -> str:
    return f"row {position}" if position >= 0 else f"a row {-position} before these"
