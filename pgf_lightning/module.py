"""`ProgressiveNet`: the Lightning shell around the learner."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from pgf_lightning import callbacks, checkpoints
from pgf_lightning.active import selection
from pgf_lightning.callbacks.reporting import report
from pgf_lightning.files import atomic_write
from pgf_lightning.learner import Learner
from pgf_lightning.likelihoods import Categorical, Likelihood
from pgf_lightning.metrics import Scores
from pgf_lightning.networks import check_module
from pgf_lightning.notices import warn_about_rows
from pgf_lightning.posterior import Posterior
from pgf_lightning.predictions import Prediction
from pgf_lightning.settings import Settings
from pgf_lightning.table_memory import TableMemory
from pgf_lightning.training import (
    Run,
    align_loop_state,
    check_trainer,
    checked_batch,
    default_to_one_pass,
    give_each_process_all_rows,
    watches_each_row,
)
from pgf_lightning.weights import Weights

if TYPE_CHECKING:
    from pgf_lightning.tables import Schema


class ProgressiveNet(LightningModule):
    """A Bayesian neural network that learns one row at a time. Its widths come from the data.

    Args:
        hidden: Units in each hidden layer of the built-in MLP. `[]` is a linear model. By default `[50]`,
            or fewer units where there are more than 60 inputs and outputs.
        activation: relu, leaky_relu, elu, gelu, silu, softplus, tanh or sigmoid. By default gelu in the
            `outputs` subspace and relu in the others.
        network: Your own module in place of the MLP. It is copied, and its weights are the prior mean.
            Only parameters with `requires_grad` are learnt.
        likelihood: gaussian, bernoulli, categorical, student_t, poisson, heteroscedastic, or an object.
            By default gaussian, or what suits a table whose target holds classes.
        noise_variance: In the targets' own units: one number, or one for each target. By default it is learnt.
        subspace: activations, outputs or weights. `auto` is `activations` where that is affordable.
        covariance: full, layer, diagonal or low_rank. `auto` is full up to 8,000 weights, and then low_rank.
        rank: How many directions `low_rank` keeps.
        members: Independent filters from different prior draws, run as one batch and predicted as a mixture.
        num_samples: Samples in each progression step. By default it grows with the subspace's dimension.
        sampler: lcd or random.
        step_size: A fixed share of the likelihood for each progression step. By default it adapts.
        max_steps_per_row: A row that needs more steps is absorbed in part, and reported.
        prior: fan_in; unit, the paper's, for the built-in MLP; or dropconnect, for a trained `network`, which
            gives each weight θ the variance `prior_variance` · θ².
        prior_variance: One prior variance for every weight, in place of the usual ones.
        learn_prior: Whether replay also learns how much each input and layer matters.
        standardize: Whether to scale inputs and targets. By default only for the built-in MLP.
            `range` is the paper's scaling: inputs to [−1, 1], and targets as they are.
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
        likelihood: str | Likelihood | None = None,
        noise_variance: float | Sequence[float] | None = None,
        subspace: str = "auto",
        covariance: str = "auto",
        rank: int = 32,
        members: int = 1,
        num_samples: int | None = None,
        sampler: str = "lcd",
        step_size: float | None = None,
        max_steps_per_row: int = 200,
        prior: str = "fan_in",
        prior_variance: float | None = None,
        learn_prior: bool = True,
        standardize: bool | str | None = None,
        process_noise: float = 0.0,
        forgetting: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._likelihood_is_open = likelihood is None
        settings = Settings(
            hidden=hidden,
            activation=activation,
            likelihood=checkpoints.restore_likelihood("gaussian" if likelihood is None else likelihood),
            noise_variance=noise_variance,
            subspace=subspace,
            covariance=covariance,
            rank=rank,
            members=members,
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
        self._scores = Scores()
        self._run: Run | None = None
        self.tables = TableMemory()

    # Without a Trainer.

    def update(self, x: Any, y: Any = None) -> None:
        """Absorb new rows in order: x is (n, ...), and y is (n,) or (n, targets). All of them, or none.

        A model that was trained on a table also takes a DataFrame that holds the targets, without y.
        """
        x, y, name_row = self.tables.labelled(x, y)
        learner = self._learner_on_device()
        if self._trainer is not None and self._trainer.training:
            raise RuntimeError("update() cannot be called during Trainer.fit, whose replay would forget the rows")
        before = learner.tally
        learner.update(*learner.checked(x, y, self._filter_device))
        warn_about_rows(before, learner.tally, name_row, before.rows)

    def prepare(self, x: Any, y: Any) -> None:
        """Take widths and scales from typical rows without absorbing them, in place of a warm-up."""
        learner = self._learner_on_device()
        learner.prepare(*learner.checked(x, y, self._filter_device))

    def predict(self, x: Any) -> Prediction:
        """The distribution of the targets of rows x (n, ...): of shape (n,), or (n, targets) for several."""
        return self.posterior.predict(self.tables.inputs(x))

    def forward(self, x: Any) -> Prediction:
        return self.predict(x)

    def predict_joint(self, x: Any, *, noise: bool = False) -> MultivariateNormal:
        """The joint distribution of the function's values on rows x, flattened row by row.

        They are in the targets' units, or else logits or log rates. `noise=True` gives the targets instead.
        """
        return self.posterior.joint(self.tables.inputs(x), noise)

    def sample_functions(
        self, count: int = 1, *, seed: int | None = None, balanced: bool = False
    ) -> Callable[[Any], Tensor]:
        """Draw plausible functions. The result maps rows x to their expected targets, (count, n, ...).

        `balanced` functions are not independent, but averages over them are far more exact.
        """
        functions = self.posterior.sample_functions(count, seed, balanced)
        return lambda x: functions(self.tables.inputs(x))

    def condition(self, x: Any, y: Any = None) -> "ProgressiveNet":
        """A new model that has seen these rows too. It shares this one's tensors, and leaves it unchanged."""
        twin = copy.copy(self)
        twin.learner, twin.tables = self.learner.fork(), copy.copy(self.tables)
        twin.update(x, y)
        return twin

    def query(
        self, context: Any, n: int = 1, *, method: str = "expected", targets: Any = None, seed: int = 0
    ) -> Tensor:
        """The indices of the n rows of `context` that are most worth labelling, the best first.

        Args:
            context: Unlabelled rows.
            n: How many to choose. They are chosen as a set, and are never near copies of each other.
            method: `expected` gain in accuracy (for regression, fall in variance), `epig`, `bald` or `random`.
            targets: The rows on which predictions should improve. By default the context.
            seed: Sets the samples that the look-ahead uses.
        """
        return selection.query(self, self.tables.inputs(context), n, method, self.tables.inputs(targets), seed)

    def query_scores(self, context: Any, *, method: str = "expected", targets: Any = None, seed: int = 0) -> Tensor:
        """What each row's label would be worth by itself. The arguments are those of `query`."""
        return selection.query_scores(self, self.tables.inputs(context), method, self.tables.inputs(targets), seed)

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
    def belief(self) -> Weights:
        """The Gaussian over the weights, with `mean` (D,), `variance` (D,) and `covariance` (D, D)."""
        return Weights(self._learner_on_device().current.filter.belief)

    @property
    def rows_seen(self) -> int:
        """Rows absorbed so far. Replay adds none."""
        return self.learner.rows_seen

    @property
    def task(self) -> str | None:
        """Either "classification" or "regression", or None while a table may still decide."""
        if self._likelihood_is_open and self.learner.state is None:
            return None
        return "classification" if self.learner.likelihood.classifies else "regression"

    @property
    def noise_variance(self) -> Tensor | None:
        """For each target, in its own units. None if the likelihood has no single noise level."""
        return self.learner.noise_variance

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        return callbacks.missing_defaults(self.trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _NoOptimizer()

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        if stage == "fit":
            default_to_one_pass(self.trainer)
        if isinstance(self.trainer.strategy, DDPStrategy):
            give_each_process_all_rows(self.trainer)
            # DistributedDataParallel refuses a module without parameters.
            self._placeholder: nn.Parameter | None = nn.Parameter(torch.zeros(1))

    def teardown(self, stage: str) -> None:
        self._placeholder = None

    def on_train_start(self) -> None:
        loader = self.trainer.train_dataloader
        if schema := getattr(loader, "schema", None):
            self._adopt(schema)
        strides = not watches_each_row(self.trainer, self, ProgressiveNet)
        self._run = Run(self.trainer, self._learner_on_device(), self._filter_device, strides)
        if table := getattr(loader, "table", None):
            self.tables.remember(*table)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        assert self._run is not None
        return {"updates": self._run.step(batch, batch_idx)}

    def on_train_epoch_end(self) -> None:
        assert self._run is not None
        self._run.end_pass()

    def on_train_end(self) -> None:
        self._run = None

    # Held-out rows.

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        if self.trainer.sanity_checking and self.learner.state is None:
            return None
        x, y = checked_batch(self._learner_on_device(), batch, batch_idx, self._filter_device)
        self._scores.update(self.predict(x), x, y, dataloader_idx)
        return {"x": x, "y": y}

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def on_validation_epoch_start(self) -> None:
        self._scores = Scores()

    def on_test_epoch_start(self) -> None:
        self._scores = Scores()

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("val")

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")

    def _log_held_out(self, stage: str) -> None:
        scalars = self._scores.compute(stage)
        if self.trainer.state.fn != "fit":
            self.log_dict(scalars, sync_dist=True)
        elif scalars and not self.trainer.sanity_checking:
            report(self.trainer, scalars)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.HEADER] = checkpoints.make_header(self.learner, self.tables)
        if self.learner.fit and self.learner.fit.rows_id and "loops" in checkpoint:
            align_loop_state(checkpoint["loops"]["fit_loop"], self.learner.fit)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoints.header_of(checkpoint)
        self._settle_likelihood(header["settings"]["likelihood"])
        checkpoints.check_settings(header, self.learner)
        self.tables = TableMemory.from_dict(header["tables"])
        if "network" in header and self.learner.module is None:
            self.learner = Learner(self.learner.settings, checkpoints.restore_module(header["network"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in checkpoints.to_tensors(self.learner).items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        own = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        self.learner = checkpoints.from_tensors(own, self.learner)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_posterior": None, "_run": None}

    def _adopt(self, schema: "Schema") -> None:
        if getattr(self.trainer.strategy, "_start_method", "popen") != "popen":
            raise ValueError('spawned processes cannot hand the columns of a table back. Use strategy="ddp"')
        if self.learner.state and schema != self.tables.schema:
            raise ValueError("the model has already learnt from other columns than this table's")
        if schema.classifies:
            classes = len(schema.targets[0].categories)
            self._settle_likelihood("bernoulli" if classes == 2 else Categorical(classes))
            if not self.learner.likelihood.classifies:
                raise ValueError("the target holds classes, which need a bernoulli or categorical likelihood")
        self.tables.schema = schema

    def _settle_likelihood(self, likelihood: Any) -> None:
        if self._likelihood_is_open and self.learner.state is None:
            settings = replace(self.learner.settings, likelihood=checkpoints.restore_likelihood(likelihood))
            self.learner = Learner(settings, self.learner.module)
            self._save_settings(settings)

    def _save_settings(self, settings: Settings) -> None:
        self.save_hyperparameters(checkpoints.describe_settings(settings))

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
