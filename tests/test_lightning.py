"""What the adapter relies on inside Lightning, seen through a module that is not ours."""

import pytest
import torch
from helpers import trainer
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from pgf_lightning import _lightning

ROWS = DataLoader(range(10))


class Stepper(LightningModule):
    def __init__(self, steps=1):
        super().__init__()
        self.automatic_optimization, self.steps, self.seen = False, steps, []

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": []}])

    def training_step(self, batch, batch_idx):
        _lightning.count_steps(self.trainer, self.steps, self.steps, ends_epoch=batch_idx + self.steps >= len(ROWS))
        self.log("index", float(batch_idx))
        indices = (_lightning.batch_index(self.trainer, overall) for overall in (False, True))
        self.seen.append((batch_idx, *indices, self.trainer.global_step, self.trainer.is_last_batch))


def test_a_batch_counts_as_several_steps_and_can_end_the_epoch():
    module, logger = Stepper(5), CSVLogger("logs")
    trainer(max_epochs=2, logger=logger, log_every_n_steps=5).fit(module, ROWS)
    assert module.seen == [(0, 4, 4, 5, False), (5, 9, 9, 10, True), (0, 4, 14, 15, False), (5, 9, 19, 20, True)]
    with open(logger.experiment.metrics_file_path) as file:  # noqa: PTH123
        assert [line.split(",")[-1].strip() for line in file] == ["step", "4", "9", "14", "19"]


def test_max_epochs_can_be_set():
    runner = trainer(max_epochs=5)
    _lightning.set_max_epochs(runner, 2)
    runner.fit(Stepper(), ROWS)
    assert runner.global_step == 20


def test_the_distributed_sampler_is_switched_off():
    runner = trainer(devices=2, strategy="ddp")
    assert runner._data_connector._requires_distributed_sampler(ROWS)
    _lightning.give_each_process_all_rows(runner)
    assert not runner._data_connector._requires_distributed_sampler(ROWS)


@pytest.mark.parametrize(("strategy", "spawns"), [("auto", False), ("ddp", False), ("ddp_spawn", True)])
def test_spawning_is_recognised(strategy, spawns):
    assert _lightning.spawns_processes(trainer(strategy=strategy, devices=1)) == spawns


def test_saving_by_step_is_recognised():
    callbacks = ModelCheckpoint(every_n_train_steps=5), ModelCheckpoint(), Timer()
    assert list(map(_lightning.saves_by_step, callbacks)) == [True, False, False]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_dumped_checkpoint_resumes_where_its_progress_was_set():
    runner, module = trainer(), Stepper()
    runner.fit(Stepper(), ROWS)
    checkpoint = _lightning.dump_checkpoint(runner)
    _lightning.set_stored_progress(checkpoint, epoch=2, position=7, steps=27)
    torch.save(checkpoint, "moved.ckpt")
    trainer(max_epochs=3).fit(module, ROWS, ckpt_path="moved.ckpt")
    assert module.seen == [(7, 7, 27, 28, False), (8, 8, 28, 29, False), (9, 9, 29, 30, True)]
