"""`ProgressiveNet`: the Lightning shell around the learner."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import lightning
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from pgf_lightning import _lightning
from pgf_lightning._utils.files import atomic_write
from pgf_lightning._utils.locks import lock_of
from pgf_lightning.active import selection
from pgf_lightning.callbacks.defaults import missing_defaults
from pgf_lightning.callbacks.reporting import headline, report, report_settings, step_of
from pgf_lightning.checkpoints import migrations, objects, schema, store
from pgf_lightning.checkpoints.reading import Source, verified
from pgf_lightning.distributions import Prediction
from pgf_lightning.likelihoods import Categorical
from pgf_lightning.metrics import Scores
from pgf_lightning.model import driver
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.posterior import Posterior
from pgf_lightning.model.settings import Settings, arguments_of, member_count
from pgf_lightning.model.weight_belief import WeightBelief, set_belief
from pgf_lightning.tables.known import KnownTables
from pgf_lightning.training.run import Run, checked_batch
from pgf_lightning.training.striding import alters_rows, watches_each_row
from pgf_lightning.training.trainer_rules import check_trainer, load_safely

if TYPE_CHECKING:
    from pgf_lightning.tables.schema import Schema


class ProgressiveNet(LightningModule):
    """A Bayesian neural network that learns one row at a time. Its widths and scales come from the data.

    Its keyword arguments are the [settings][pgf_lightning.model.settings.Settings]. Rows `x` are an array or a
    tensor of shape (n, ...), or a DataFrame if the model was trained on a table. Every method raises a
    `ValueError` for rows that are not finite or have the wrong shape, and then leaves the model as it was.

    Examples:
        >>> model, x = ProgressiveNet(subspace="outputs"), torch.rand(200, 1)
        >>> model.update(x, 10 * x + 0.1 * torch.randn(200, 1))
        >>> round(model.predict([[0.5]]).mean.item())
        5
    """

    @arguments_of(Settings)
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._learner: Learner
        self._likelihood_is_open = settings.get("likelihood") is None
        self._members_are_open = settings.get("members") is None
        # The learner is no submodule, so that `.half()` and `.train()` cannot reach its tensors or the network.
        self._use(objects.restore_settings(settings | {"network": copy.deepcopy(settings.get("network"))}))
        self.tables = KnownTables()
        self.automatic_optimization = False
        self._posterior: Posterior | None = None
        self._scores = Scores()
        self._run: Run | None = None
        self._is_open_ended = False

    # Without a Trainer.

    def update(self, x: Any, y: Any = None) -> None:
        """Absorb new rows in order: all of them, or none. Calls from several threads take turns.

        Args:
            x: Inputs (n, ...), or a DataFrame that holds the targets too.
            y: Targets (n,) or (n, T). Leave it out for a DataFrame.

        Raises:
            RuntimeError: During `Trainer.fit`.
        """
        if self._run and self._run.trainer.training:
            raise RuntimeError("update() cannot be called during Trainer.fit, whose replay would forget the rows")
        with lock_of(self):
            if self.tables.schema is None or isinstance(x, Tensor):
                if y is None:
                    raise ValueError(
                        "y is missing. Only a model that was trained on a table finds the targets by itself"
                    )
                driver.update(self.learner, [(x, y)], "row {}".format)
            else:
                from pgf_lightning.tables.updating import update_with_frame  # pandas loads slowly.

                self.tables = update_with_frame(self.learner, self.tables, x, y)

    def prepare(self, x: Any, y: Any) -> None:
        """Take widths and scales from rows x (n, ...) and y (n, ...), without absorbing them."""
        self.learner.prepare(self.learner.checked(x, y))

    def predict(self, x: Any) -> Prediction:
        """Predict the targets of rows x (n, ...).

        Returns:
            Their distribution, noise included: of batch shape (n,), or (n, T) for several targets.

        Raises:
            ValueError: If the model has seen no rows.
        """
        return self.posterior.predict(self.tables.inputs(x))

    def forward(self, x: Any) -> Prediction:
        return self.predict(x)

    def predict_joint(self, x: Any, *, noise: bool = False) -> MultivariateNormal:
        """Predict the function's values on rows x (n, ...) together, or with `noise` their targets.

        Returns:
            A Gaussian over the n K outputs, row by row: in the targets' units, or else logits or log rates.

        Raises:
            ValueError: Past 10,000 outputs, or with `noise` that is not Gaussian.
        """
        return self.posterior.joint(self.tables.inputs(x), noise)

    def sample_functions(
        self, count: int = 1, *, seed: int | None = None, balanced: bool = False
    ) -> Callable[[Any], Tensor]:
        """Draw plausible functions. `balanced` ones are not independent, but averages over them are far more exact.

        Returns:
            A function from rows x (n, ...) to their expected targets, (count, n, ...). Later updates don't change it.
        """
        functions = self.posterior.sample_functions(count, seed, balanced)
        return lambda x: functions(self.tables.inputs(x))

    def condition(self, x: Any, y: Any = None) -> ProgressiveNet:
        """Like `update`, but leave this model unchanged.

        Returns:
            A new model that has seen these rows too. It shares this one's tensors, so it is cheap.
        """
        with lock_of(self):
            twin = copy.copy(self)
            twin._learner = copy.copy(self._learner)  # noqa: SLF001
        twin.update(x, y)
        return twin

    def query(
        self, context: Any, n: int = 1, *, method: str = "expected", targets: Any = None, seed: int = 0
    ) -> Tensor:
        """Choose the rows that are most worth labelling.

        Args:
            context: Unlabelled rows, (rows, ...).
            n: How many to choose. They are chosen as a set, and are never near copies of each other.
            method: `expected` gain in accuracy (for regression, fall in variance), `epig`, `bald` or `random`.
            targets: The rows on which predictions should improve. By default the context.
            seed: Sets the samples that the look-ahead uses.

        Returns:
            Indices (n,) into the context, the best first.
        """
        context, targets = self.tables.inputs(context), self.tables.inputs(targets)
        return selection.query(
            self, context, n, method, targets, seed, self.learner.state and self.learner.state.encoding.features
        )

    def query_scores(self, context: Any, *, method: str = "expected", targets: Any = None, seed: int = 0) -> Tensor:
        """What each row's label would be worth by itself, as (rows,). The arguments are those of `query`."""
        context, targets = self.tables.inputs(context), self.tables.inputs(targets)
        return selection.query_scores(
            self, context, method, targets, seed, self.learner.state and self.learner.state.encoding.features
        )

    def save(self, path: str | Path, weights_only: bool = False) -> None:
        """Write a checkpoint for `load_from_checkpoint`. If that fails, a file already at `path` stays whole.

        With `weights_only` it holds no rows, and is fit to share. The loaded model goes on with an empty memory.
        """
        with lock_of(self):
            checkpoint = {
                "pytorch-lightning_version": lightning.__version__,
                self.CHECKPOINT_HYPER_PARAMS_KEY: dict(self.hparams),
                "state_dict": {} if weights_only else self.state_dict(),
            }
            self.on_save_checkpoint(checkpoint)
            if weights_only:
                self._leave_out_rows(checkpoint)
        with atomic_write(path) as file:
            torch.save(checkpoint, file)

    @property
    def belief(self) -> WeightBelief:
        """The Gaussian over the weights.

        Once the model has its widths, you can set it to another model's belief, a `MultivariateNormal`, or a pair
        (mean, covariance) as `pgf_lightning.filter.init` takes it. Anything that doesn't fit raises a `ValueError`.
        """
        return WeightBelief(self.learner)

    @belief.setter
    def belief(self, value: Any) -> None:
        if self._run and self._run.trainer.training:
            raise RuntimeError("the belief cannot be set during Trainer.fit, whose replay would undo it")
        set_belief(self.learner, value)

    @property
    def rows_seen(self) -> int:
        """Rows absorbed so far. Replay adds none."""
        return self._learner.counters.rows

    @property
    def noise_variance(self) -> Tensor | None:
        """Of shape (T,), in the targets' units. None if the likelihood has no single noise level."""
        return self.learner.noise_variance

    @property
    def task(self) -> str | None:
        """Either "classification" or "regression", or None while a table may still decide."""
        if self._likelihood_is_open and self._learner.state is None:
            return None
        return "classification" if self._learner.likelihood.classifies else "regression"

    @property
    def learner(self) -> Learner:
        return self._learner.to(self.device)

    @property
    def posterior(self) -> Posterior:
        learner = self.learner
        if self._posterior is None or self._posterior.state is not learner.state:
            self._posterior = Posterior(learner)
        return self._posterior

    # Training.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """Only here can an unset `max_epochs` be seen. Lightning goes on to make it 1000, where we make one pass."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer and trainer.state.fn == "fit":
            self._is_open_ended = trainer.max_epochs is None
            if self._is_open_ended:
                _lightning.set_max_epochs(trainer, trainer.min_epochs or 1)

    def configure_callbacks(self) -> list[Callback]:
        check_trainer(self.trainer)  # Before any callback's own hook can fail.
        return missing_defaults(self.trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Optimizer([{"params": []}], {})  # Lightning warns if a module has none.

    def setup(self, stage: str) -> None:
        load_safely(self.trainer)
        if isinstance(self.trainer.strategy, DDPStrategy):
            _lightning.give_each_process_all_rows(self.trainer)
            # DistributedDataParallel refuses a module without parameters.
            self._placeholder: nn.Parameter | None = nn.Parameter(torch.zeros(1))

    def teardown(self, stage: str) -> None:
        self._placeholder = None

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """Batches go to the learner's device, which has float64. The public hook would warn of every DataModule."""
        return super()._apply_batch_transfer_handler(batch, self.learner.device, dataloader_idx)

    def on_train_start(self) -> None:
        loader = self.trainer.train_dataloader
        if hand_over := getattr(loader, "hand_over", None):  # A table.
            hand_over(self)
        context = self.trainer, self, ProgressiveNet
        self._run = Run(
            self.trainer, self.learner, not watches_each_row(*context), alters_rows(*context), self._is_open_ended
        )
        if self.trainer.enable_autolog_hparams:
            report_settings(self.trainer, self.hparams)
        if enter := getattr(loader, "enter", None):
            self.tables = enter(self.tables, self.learner.current)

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
        if self.trainer.sanity_checking and self._learner.state is None:
            return None
        x, y = checked_batch(self.learner, batch, batch_idx)
        self._scores.update(self.predict(x), x, y, dataloader_idx)
        return {"x": x, "y": y}

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def on_validation_epoch_start(self) -> None:
        self._scores = Scores()

    def on_validation_epoch_end(self) -> None:
        scalars = self._scores.compute("test" if self.trainer.testing else "val")
        if self.trainer.state.fn != "fit":
            _lightning.set_logged_step(self.trainer, step_of(self))
            self.log_dict(scalars, sync_dist=True)
            report(self.trainer, headline(self.trainer, scalars))
        elif scalars and not self.trainer.sanity_checking:
            report(self.trainer, scalars)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    # Checkpoints.

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Source, *arguments: Any, **options: Any) -> Self:
        """As in Lightning, but a damaged file is refused, and the file chooses no class to construct."""
        with verified(checkpoint_path) as file:
            return super().load_from_checkpoint(
                file, *arguments, **{"weights_only": True, **options}, _instantiator=None
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[schema.HEADER] = store.make_header(self._learner, self.tables)
        if stored := checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY):  # A LightningCLI puts its own config there.
            stored |= objects.describe_settings(self._learner.settings) | (
                {"network": None} if "network" in stored else {}
            )
        if "loops" in checkpoint and "optimizer_states" not in checkpoint:  # Weights only.
            self._leave_out_rows(checkpoint)
        if (fit := self._learner.fit) and fit.rows_id and "loops" in checkpoint:
            _lightning.set_stored_progress(checkpoint, *fit.epoch_and_position, fit.absorbed)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = migrations.header_of(checkpoint)
        self._choose_likelihood(header["settings"]["likelihood"])
        self._choose_members(header["settings"]["members"])
        self.tables = store.open_checkpoint(checkpoint, self._learner)
        if "network" in header and self._learner.settings.network is None:
            self._use(replace(self._learner.settings, network=objects.restore_module(header["network"])))

    def _leave_out_rows(self, checkpoint: dict[str, Any]) -> None:
        twin = copy.copy(self)
        twin._learner = self._learner.without_rows()  # noqa: SLF001
        checkpoint["state_dict"] = twin.state_dict()
        # A row of few possible values could be guessed from its digest.
        checkpoint[schema.HEADER] = store.make_header(self._learner, KnownTables(self.tables.schema))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in store.to_tensors(self._learner).items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        """A state is taken whole or not at all. torch raises for the keys that this lists, if it is strict."""
        _, _, missing, unexpected, _ = arguments
        own = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        try:
            self._learner, others = store.from_tensors(own, self._learner)
            unexpected += [prefix + name for name in others]
        except KeyError as error:
            missing.append(prefix + error.args[0])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """So that `.cpu()` frees a GPU at once."""
        if self._learner.device != self._learner.to(self.device).device:
            self._posterior = None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_posterior": None, "_run": None}

    def adopt(self, columns: Schema, in_time_order: bool) -> None:
        """For `TableDataModule`: learn from a table with these columns, which extend any that the model knows."""
        if _lightning.spawns_processes(self.trainer):
            raise ValueError('spawned processes cannot hand the columns of a table back. Use strategy="ddp"')
        if self._learner.state and not (self.tables.schema and columns.extends(self.tables.schema)):
            raise ValueError("the model has already learnt from other columns than this table's")
        if columns.classifies and self.tables.schema is None:
            classes = len(columns.targets[0].categories)
            self._choose_likelihood("bernoulli" if classes == 2 else Categorical(classes))
            if not self._learner.likelihood.classifies:
                raise ValueError("the target holds classes, which need a bernoulli or categorical likelihood")
        settings, state = self._learner.settings, self._learner.state
        if in_time_order and settings.process_noise is None and not settings.forgetting:
            self._use(replace(settings, process_noise="auto"))
            self._learner.state = state
        self._choose_members(None)  # Drift and many classes rule an additive model out.
        assert columns.kinds is not None
        self._learner.declare(columns.kinds)
        self.tables = replace(self.tables, schema=columns)

    def _choose_likelihood(self, likelihood: Any) -> None:
        if self._likelihood_is_open and self._learner.state is None:
            self._use(replace(self._learner.settings, likelihood=objects.restore_likelihood(likelihood)))

    def _choose_members(self, members: int | None) -> None:
        settings = replace(self._learner.settings, members=members)
        if self._members_are_open and self._learner.state is None and member_count(settings) != self._learner.members:
            self._use(settings)

    def _use(self, settings: Settings) -> None:
        self._learner = Learner(settings)
        # From any frame of ours, Lightning would look for each setting among the variables of `__init__`.
        *_, (outermost, _) = traceback.walk_stack(inspect.currentframe())
        self.save_hyperparameters(objects.describe_settings(self._learner.settings), frame=outermost, logger=False)
