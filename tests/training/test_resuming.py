"""Each row exactly once, however a run is stopped."""

import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import assert_same_state, fit, small, trainer, wave
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks import StreamCheckpoint
from pgf_lightning.datamodules import ArrayDataModule, CubicDataModule
from pgf_lightning.networks import MLP


def data(**options):
    return ArrayDataModule(*wave(75), **{"val_fraction": 0.2, **options})


def straight(**options):
    model, runner = small(**options), trainer(max_epochs=3)
    runner.fit(model, datamodule=data())
    return model, runner


def assert_resumes(path, **options):
    (expected, whole), model, runner = straight(**options), small(**options), trainer(max_epochs=3)
    runner.fit(model, datamodule=data(), ckpt_path=path)
    assert_same_state(model, expected)
    assert runner.global_step == 180
    if "stream_total/nll" in runner.callback_metrics:
        assert runner.callback_metrics["stream_total/nll"] == pytest.approx(whole.callback_metrics["stream_total/nll"])


@pytest.mark.parametrize("subspace", ["activations", "outputs"])
@pytest.mark.parametrize("steps", [1, 23, 59, 60, 61, 75, 120, 179, 180])
@pytest.mark.usefixtures("early_blocks")
def test_max_steps_with_lightnings_own_checkpoint(subspace, steps):
    saver = ModelCheckpoint(save_last=True)
    runner = trainer(max_epochs=3, max_steps=steps, enable_checkpointing=True, callbacks=[saver])
    runner.fit(small(subspace=subspace), datamodule=data())
    assert runner.global_step == steps
    assert_resumes(saver.last_model_path, subspace=subspace)


@pytest.mark.parametrize("options", [{}, {"process_noise": "auto"}, {"covariance": "layer"}, {"members": 2}], ids=str)
@pytest.mark.parametrize("steps", [333, 396])
@pytest.mark.usefixtures("early_blocks")
def test_a_stop_in_the_middle_of_a_block(options, steps):
    (x, y), stopped, resumed = wave(399), trainer(max_steps=steps), small(**options)
    stopped.fit(small(**options), datamodule=ArrayDataModule(x, y))
    stopped.save_checkpoint("part.ckpt")
    assert "block.x" in torch.load("part.ckpt")["state_dict"]
    trainer().fit(resumed, datamodule=ArrayDataModule(x, y), ckpt_path="part.ckpt")
    unbroken = fit(small(**options), x, y)
    assert_same_state(resumed, unbroken)
    assert torch.equal(resumed.predict(x).log_prob(y), unbroken.predict(x).log_prob(y))


@pytest.mark.usefixtures("early_blocks")
def test_every_periodic_checkpoint(tmp_path):
    saver = ModelCheckpoint(tmp_path / "all", every_n_train_steps=20, save_top_k=-1)
    trainer(max_epochs=3, enable_checkpointing=True, callbacks=[saver]).fit(small(), datamodule=data())
    paths = list((tmp_path / "all").iterdir())
    assert len(paths) == 9
    for path in paths:
        assert_resumes(path)


@pytest.mark.parametrize("patience", [1, 7])
def test_early_stopping(patience):
    saver, stopper = StreamCheckpoint(), EarlyStopping("val/rmse", min_delta=1e9, patience=patience)
    runner = trainer(max_epochs=3, val_check_interval=11, enable_checkpointing=True, callbacks=[saver, stopper])
    runner.fit(small(), datamodule=data())
    assert runner.global_step < 180
    assert_resumes(saver.path)


@pytest.mark.parametrize("update", [25, 36, 42])
@pytest.mark.usefixtures("early_blocks")
def test_ctrl_c_in_the_middle_of_a_row(update, monkeypatch):
    original, saver, model = MLP.linearize, StreamCheckpoint(), small()

    calls = itertools.count()

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == update:
            raise KeyboardInterrupt
        return result

    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(MLP, "linearize", interrupted)
        trainer(max_epochs=3, enable_checkpointing=True, callbacks=[saver]).fit(model, datamodule=data())
    signal.signal(signal.SIGINT, handler)
    assert_resumes(saver.path)


@pytest.mark.parametrize(
    ("stop", "status", "step"),
    [(signal.SIGINT, 1, 100), (signal.SIGTERM, 143, 300), (signal.SIGKILL, -9, 300)],
)
def test_signals_to_the_command(stop, status, step, tmp_path):
    path, command = tmp_path / "saved" / "last.ckpt", [sys.executable, "-m", "pgf_lightning.cli", "fit"]
    saver = f"{{class_path: StreamCheckpoint, init_args: {{dirpath: saved, every_n_seconds: 0}}}}"  # noqa: F541
    options = [
        "--config=cubic",
        "--model.hidden=[30]",
        "--data.num_train=250",
        "--trainer.max_epochs=5",
        "--trainer.logger=false",
        f"--trainer.callbacks={saver}",
    ]
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and torch.load(path)["state_dict"]["updates"] >= step):
            time.sleep(0.02)
        os.kill(process.pid, stop)
    assert process.returncode == status
    assert torch.load(path)["state_dict"]["updates"] < 5 * 250

    expected, model = ProgressiveNet(hidden=[30]), ProgressiveNet(hidden=[30])
    trainer(max_epochs=5).fit(expected, datamodule=CubicDataModule(num_train=250))
    trainer(max_epochs=5).fit(model, datamodule=CubicDataModule(num_train=250), ckpt_path=path)
    assert_same_state(model, expected)


def test_a_stopped_model_carries_on_in_memory():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 17

    model = small()
    trainer(callbacks=[Stop()]).fit(model, datamodule=data())
    assert model.rows_seen == 17
    trainer(max_epochs=3).fit(model, datamodule=data())
    assert_same_state(model, straight()[0])


def test_resuming_a_second_fit_keeps_the_first():
    models = [fit(small(), *wave(40, seed=5)) for _ in range(2)]
    trainer(max_epochs=3).fit(models[0], datamodule=data())
    runner = trainer(max_epochs=3, max_steps=80)
    runner.fit(models[1], datamodule=data())
    runner.save_checkpoint("second.ckpt")
    resumed = small()
    trainer(max_epochs=3).fit(resumed, datamodule=data(), ckpt_path="second.ckpt")
    assert_same_state(resumed, models[0])


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda: ArrayDataModule(*wave(60, seed=1)), "not that fit's rows"),
        (lambda: ArrayDataModule(*wave(60), seed=1), "another order"),
        (lambda: DataLoader(TensorDataset(*map(torch.tensor, wave(60)))), "cannot resume"),
    ],
)
def test_resuming_on_other_rows_is_refused(rows, message):
    runner = trainer(max_steps=20)
    runner.fit(small(), ArrayDataModule(*wave(60)))
    runner.save_checkpoint("part.ckpt")
    with pytest.raises(ValueError, match=message):
        trainer().fit(small(), rows(), ckpt_path="part.ckpt")
