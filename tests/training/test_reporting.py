"""Progress, figures and logs while a fit runs."""

import io
import sys
from itertools import cycle
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from helpers import small, trainer, wave
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pgf_lightning.callbacks import Figures
from pgf_lightning.datamodules import ArrayDataModule, TableDataModule


class Terminal(io.StringIO):
    def isatty(self):
        return True


def data():
    return ArrayDataModule(*wave(200), val_fraction=0.1, test_fraction=0.1)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_one_bar_on_a_terminal_and_one_line_in_a_log(stream, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream())
    model, run = small(), trainer(max_epochs=3, enable_progress_bar=True, val_check_interval=20)
    run.fit(model, data())
    run.test(model, data(), verbose=False)
    shown = sys.stdout.getvalue()
    assert shown.count("\n") == 1
    assert "\x1b[A" not in shown
    assert "Epoch 2: 100%" in shown if stream is Terminal else shown.startswith("480 rows absorbed")


def test_the_bar_of_an_endless_stream(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    rows, model = cycle([pd.DataFrame({"x": range(200), "y": wave(200)[1]})]), small()
    trainer(max_steps=30, enable_progress_bar=True).fit(model, TableDataModule(rows, "y"))
    assert model.rows_seen == 30
    assert "Epoch 0" in sys.stdout.getvalue()


def test_figures_come_during_a_fit_too():
    run = trainer(max_epochs=2, logger=TensorBoardLogger("."), callbacks=[Figures(every_n_seconds=0)])
    run.fit(small(), data())
    events = EventAccumulator(run.logger.log_dir, {"images": 0}).Reload()
    assert [image.step for image in events.Images("val/calibration")] == [160, 320]


def test_a_csv_log_is_written_during_the_fit():
    class Look(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.rows = len(pd.read_csv(Path(trainer.logger.log_dir, "metrics.csv")))

    look = Look()
    trainer(logger=CSVLogger(".", flush_logs_every_n_steps=100), callbacks=[look]).fit(small(), data())
    assert look.rows >= 3


def test_a_remote_run_folder_gets_the_figures():
    trainer(logger=CSVLogger("memory://logs")).test(trained := small(), verbose=False, datamodule=fitted(trained))
    assert fsspec.filesystem("memory").glob("/logs/**/figures/*.png")
    assert not list(Path().iterdir())


def fitted(model):
    trainer().fit(model, module := data())
    return module
