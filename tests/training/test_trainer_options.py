"""Every argument, callback and logger that Lightning has either works or is refused by name."""

import datetime
import inspect
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import assert_same_belief, fit, small, trainer, wave
from lightning import Trainer
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning.callbacks import ReplayBudget, StreamCheckpoint
from pgf_lightning.datamodules import ArrayDataModule

ROWS, REFUSED = 40, "refused"


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, *arguments):
        pass


class Finetuning(callbacks.BaseFinetuning):
    pass


# The value, and the steps that a fit of two epochs must then make.
ARGUMENTS = {
    "accelerator": ("auto", 80),
    "strategy": ("auto", 80),
    "devices": (1, 80),
    "num_nodes": (1, 80),
    "precision": ("bf16-mixed", 80),
    "logger": (True, 80),
    "callbacks": (None, 80),
    "fast_dev_run": (7, 7),
    "max_epochs": (3, 120),
    "min_epochs": (2, 80),
    "max_steps": (55, 55),
    "min_steps": (60, 80),
    "max_time": (datetime.timedelta(hours=1), 80),
    "limit_train_batches": (15, 30),
    "limit_val_batches": (1, 80),
    "limit_test_batches": (1, 80),
    "limit_predict_batches": (1, 80),
    "overfit_batches": (2, REFUSED),
    "val_check_interval": (7, 80),
    "check_val_every_n_epoch": (2, 80),
    "num_sanity_val_steps": (-1, 80),
    "log_every_n_steps": (3, 80),
    "enable_checkpointing": (True, 80),
    "enable_progress_bar": (True, 80),
    "enable_model_summary": (True, 80),
    "accumulate_grad_batches": (2, REFUSED),
    "gradient_clip_val": (1.0, REFUSED),
    "gradient_clip_algorithm": ("norm", REFUSED),
    "deterministic": (True, 80),
    "benchmark": (True, 80),
    "inference_mode": (False, 80),
    "use_distributed_sampler": (False, 80),
    "profiler": ("simple", 80),
    "detect_anomaly": (True, 80),
    "barebones": (True, 80),
    "plugins": (AsyncCheckpointIO(), 80),
    "sync_batchnorm": (True, 80),
    "reload_dataloaders_every_n_epochs": (1, 80),
    "default_root_dir": ("elsewhere", 80),
    "enable_autolog_hparams": (False, 80),
    "model_registry": (None, 80),
}
# The arguments, and whether it is refused.
CALLBACKS = {
    callbacks.BackboneFinetuning: ((), True),
    callbacks.BatchSizeFinder: ((), True),
    callbacks.Callback: ((), False),
    callbacks.Checkpoint: ((), False),
    callbacks.DeviceStatsMonitor: ((), False),
    callbacks.EarlyStopping: (("val/nll",), False),
    callbacks.EMAWeightAveraging: ((), True),
    callbacks.GradientAccumulationScheduler: (({0: 2},), True),
    callbacks.LambdaCallback: ((), False),
    callbacks.LearningRateFinder: ((), True),
    callbacks.LearningRateMonitor: ((), True),
    callbacks.ModelCheckpoint: ((None, None, "val/nll"), False),
    callbacks.ModelPruning: (("l1_unstructured",), True),
    callbacks.ModelSummary: ((), False),
    callbacks.OnExceptionCheckpoint: ((".",), False),
    callbacks.ProgressBar: ((), False),
    callbacks.RichModelSummary: ((), False),
    callbacks.RichProgressBar: ((), False),
    callbacks.SpikeDetection: ((), True),
    callbacks.StochasticWeightAveraging: ((0.1,), True),
    callbacks.ThroughputMonitor: ((lambda batch: len(batch[0]),), False),
    callbacks.Timer: ((), False),
    callbacks.TQDMProgressBar: ((5,), False),
    callbacks.WeightAveraging: ((), True),
    Finetuning: ((), True),
    Writer: ((), False),
}
LOGGERS = {loggers.CSVLogger: {"save_dir": "."}, loggers.TensorBoardLogger: {"save_dir": "."}, loggers.WandbLogger: {}}
# These send to a server, and take what the others do, through the same two methods.
HOSTED = {"CometLogger", "LitLogger", "MLFlowLogger", "NeptuneLogger"}


def data():
    return ArrayDataModule(*wave(50), val_fraction=0.1, test_fraction=0.1)


def through_every_stage(run):
    model = small()
    run.fit(model, data())
    steps, state = run.global_step, model.learner.state
    for stage in run.validate, run.test, run.predict:
        stage(model, datamodule=data())
    assert model.learner.state is state
    return model, steps


@pytest.fixture(autouse=True)
def _global_flags():
    yield
    torch.use_deterministic_algorithms(False)


def test_the_tables_are_complete():
    assert set(ARGUMENTS) == set(inspect.signature(Trainer).parameters)
    named = {kind.__name__ for each in CALLBACKS for kind in (each, *each.__bases__)}
    assert set(callbacks.__all__) <= named
    assert set(loggers.__all__) <= {"Logger", *HOSTED, *(kind.__name__ for kind in LOGGERS)}


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:.*barebones", "ignore:Checkpoint directory")
def test_argument(name):
    value, expected = ARGUMENTS[name]
    run = trainer(**{"max_epochs": 2, name: value})
    if expected == REFUSED:
        with pytest.raises(ValueError, match=name):
            run.fit(small(), data())
        return
    model, steps = through_every_stage(run)
    assert steps == expected
    plain = small()
    trainer(max_epochs=3, max_steps=expected).fit(plain, data())
    torch.testing.assert_close(model.belief.mean.cpu(), plain.belief.mean)


@pytest.mark.parametrize("kind", CALLBACKS, ids=lambda kind: kind.__name__)
@pytest.mark.filterwarnings(
    "ignore:`.fit.ckpt_path=None.`", "ignore:.*flops", "ignore:Couldn't infer the batch", "ignore:.*ckpt_path=.last"
)
def test_callback(kind):
    if "Rich" in kind.__name__ and not find_spec("rich"):
        pytest.skip("needs rich")
    arguments, is_refused = CALLBACKS[kind]
    shown = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], True)
    run = trainer(max_epochs=2, callbacks=[kind(*arguments)], **shown)
    if is_refused:
        with pytest.raises(ValueError, match=kind.__name__):
            run.fit(small(), data())
    else:
        plain = small()
        trainer(max_epochs=2).fit(plain, data())
        torch.testing.assert_close(through_every_stage(run)[0].belief.mean, plain.belief.mean)


@pytest.mark.parametrize("kind", [kind for kind in LOGGERS if kind is not loggers.WandbLogger])
def test_logger(kind):
    """W&B needs a process of its own, and has its test among the command's."""
    logger = kind(**LOGGERS[kind])
    through_every_stage(trainer(logger=logger))
    stored = Path(logger.log_dir, "hparams.yaml").read_text()
    assert all(line in stored for line in ("subspace: outputs", "data/val_fraction: 0.1", "trainer/max_epochs: 1"))


def test_a_logger_needs_only_the_two_common_methods():
    class Hosted(loggers.Logger):
        name, version, rows = "hosted", 0, []

        def log_hyperparams(self, params):
            self.settings = params

        def log_metrics(self, metrics, step=None):
            self.rows.append({"step": step, **metrics})

    logger = Hosted()
    through_every_stage(trainer(max_epochs=2, logger=logger))
    last = pd.DataFrame(logger.rows).groupby("step").last().iloc[-1]
    assert (last.name, last["hp_metric"]) == (2 * ROWS, pytest.approx(last["test/nll"]))
    assert logger.settings["data/class"] == "ArrayDataModule"


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 1),
        ({"min_epochs": 3}, 3),
        ({"min_steps": 90}, 3),
        ({"max_steps": 500}, 1),
        ({"max_epochs": 1000, "max_steps": 200}, 5),
    ],
)
def test_an_unset_max_epochs_means_one_pass_or_the_minimum(options, passes):
    run = trainer(**{"max_epochs": None, **options})
    run.fit(small(), data())
    assert run.global_step == passes * ROWS


@pytest.mark.parametrize("options", [{"min_epochs": 3}, {"min_steps": 90}])
def test_a_replay_budget_keeps_to_the_minimum(options):
    run = trainer(max_epochs=9, callbacks=[ReplayBudget(0)], **options)
    run.fit(small(), data())
    assert run.global_step == 3 * ROWS


def test_steps_are_rows_under_a_plain_loader_too():
    model, loader = small(), DataLoader(TensorDataset(*map(torch.tensor, wave(100))), batch_size=10)
    trainer(max_steps=35).fit(model, loader)
    assert model.rows_seen == 40  # A batch is never cut.


@pytest.mark.parametrize("saver", [StreamCheckpoint, callbacks.ModelCheckpoint])
@pytest.mark.filterwarnings("ignore:`.validate.ckpt_path=None.`")
def test_validate_after_a_fit_needs_no_arguments(saver):
    run, model = trainer(enable_checkpointing=True, callbacks=[saver()]), small()
    run.fit(model, data())
    (scores,) = run.validate(datamodule=data())
    assert scores == trainer().validate(model, data())[0]


@pytest.mark.parametrize("folder", ["saved", "memory://runs/saved"])
def test_resuming_from_last(folder):
    for steps, path in (15, None), (-1, "last" if folder == "saved" else f"{folder}/last.ckpt"):
        model, saver = small(), StreamCheckpoint(folder)
        run = trainer(max_steps=steps, enable_checkpointing=True, callbacks=[saver])
        run.fit(model, ArrayDataModule(*wave(ROWS)), ckpt_path=path)
        assert str(saver.path).endswith("saved/last.ckpt")
    assert_same_belief(model, fit(small(), *wave(ROWS)))
    assert not list(Path().glob("memory*"))
