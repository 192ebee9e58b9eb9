import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_belief, assert_same_state, fit, rmse, small, trainer, wave
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks import CovarianceDiagnostics, StreamMetrics
from pgf_lightning.datamodules import ArrayDataModule, MoonsDataModule


class EachRow(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.seen.append((batch_idx, len(batch[0]), pl_module.rows_seen))


class EachValidation(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            self.seen.append((trainer.global_step, trainer.callback_metrics["val/rmse"].item()))


def loader(x, y, **options):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), **options)


def held_out(size=200):
    return ArrayDataModule(*wave(size), val_fraction=0.15, test_fraction=0.15)


@pytest.mark.parametrize("subspace", SUBSPACES)
def test_stages_run_in_any_order(subspace):
    model, data = small(hidden=[3], subspace=subspace), held_out(100)
    fit(model, *wave(40, seed=1))
    before = trainer().validate(model, datamodule=data, verbose=False)[0]
    trainer().fit(model, datamodule=data)
    after = trainer().test(model, datamodule=data, verbose=False)[0]
    (prediction,) = trainer().predict(model, datamodule=data)
    model.update(*wave(5, seed=2))
    assert set(before) == {f"val/{name}" for name in ("rmse", "nll", "coverage_90", "coverage_95", "uce")}
    assert after["test/nll"] == pytest.approx(-prediction.log_prob(data.splits.test.y).mean().item())
    assert model.rows_seen == 115


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_a_plain_dataloader_equals_update(batch_size):
    (x, y), streamed, updated = wave(150), small(), small()
    trainer().fit(streamed, loader(x, y, batch_size=batch_size), loader(x, y, batch_size=64))
    updated.update(x, y)
    assert_same_belief(streamed, updated)


def test_replay_through_a_plain_dataloader_is_as_good():
    test, ratios = wave(500, seed=1), []
    for seed in range(3):
        (x, y), model = wave(100, seed=2 + seed), small(hidden=[12], seed=seed)
        trainer(max_epochs=6).fit(model, loader(x, y, batch_size=10, shuffle=True))
        scores = [
            (rmse(m, *test), m.predict(test[0]).stddev.mean())
            for m in (model, fit(small(hidden=[12], seed=seed), x, y, 6))
        ]
        ratios.append(np.divide(*scores))
        assert model.rows_seen == 100
    assert np.mean(ratios, 0) == pytest.approx([1, 1], rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_steps": 333},
        {"val_check_interval": 33},
        {"limit_train_batches": 61},
        {"log_every_n_steps": 7},
    ],
)
@pytest.mark.usefixtures("early_blocks")
def test_taking_several_rows_in_a_step_is_invisible(options):
    results = []
    for extra in ([], [EachRow()]):
        model, validations = small(), EachValidation()
        runner = trainer(max_epochs=3, callbacks=[validations, *extra], **options)
        runner.fit(model, datamodule=held_out())
        results.append((model, runner.global_step, runner.current_epoch, validations.seen))
    assert_same_state(results[0][0], results[1][0])
    assert results[0][1:3] == results[1][1:3]
    np.testing.assert_allclose(results[0][3], results[1][3], rtol=1e-10)
    assert extra[0].seen[:3] == [(0, 1, 1), (1, 1, 2), (2, 1, 3)]


@pytest.mark.filterwarnings("ignore:`max_epochs` was not set")
@pytest.mark.parametrize("options", [{}, {"max_steps": 5000}])
def test_a_default_trainer_makes_one_pass_and_leaves_a_checkpoint(options):
    model, runner = small(), Trainer(accelerator="cpu", **options)
    runner.fit(model, datamodule=ArrayDataModule(*wave(70)))
    assert runner.global_step == 70
    assert_same_state(ProgressiveNet.load_from_checkpoint(runner.checkpoint_callback.best_model_path), model)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_precision_changes_nothing(precision):
    model = small(subspace="activations")
    trainer(precision=precision).fit(model, datamodule=ArrayDataModule(*wave(40)))
    assert_same_state(model, fit(small(subspace="activations"), *wave(40)))


def test_true_half_precision_is_refused():
    with pytest.raises(ValueError, match="bf16-true"):
        trainer(precision="bf16-true").fit(small(), datamodule=held_out())


def test_a_bad_batch_is_named_and_the_rows_before_it_stay():
    (x, y), model, expected = wave(30), small(), small()
    expected.update(x[:20], y[:20])
    y[23] = np.nan
    with pytest.raises(ValueError, match="in batch 2, y holds nan in row 3"):
        trainer().fit(model, loader(x, y, batch_size=10))
    assert_same_belief(model, expected)
    model.update(x[:1], y[:1])


@pytest.mark.usefixtures("early_blocks")
def test_stream_metrics_are_test_then_train():
    (x, y), twin, runner = (
        wave(90),
        small(memory=0),  # With a memory, a fit and an update revise at different rows.
        trainer(callbacks=[StreamMetrics(every_n_rows=40)], max_epochs=2),
    )
    runner.fit(small(memory=0), datamodule=ArrayDataModule(x, y, shuffle=False))
    twin.prepare(x, y)
    logs = []
    for row in range(90):
        logs.append(twin.predict(x[row : row + 1]).log_prob(y[row : row + 1]).item())
        twin.update(x[row : row + 1], y[row : row + 1])
    assert runner.callback_metrics["stream_total/nll"].item() == pytest.approx(-np.mean(logs))
    assert runner.callback_metrics["stream/nll"].item() == pytest.approx(-np.mean(logs[80:]))


def test_tensorboard_gets_diagnostics_and_figures(tmp_path):
    model, logger = small(subspace="activations"), TensorBoardLogger(tmp_path)
    trainer(logger=logger, callbacks=[CovarianceDiagnostics(100)]).fit(model, datamodule=held_out(300))
    events = EventAccumulator(logger.log_dir).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    covariance = model.belief.covariance.numpy()
    shares = np.linalg.eigvalsh(covariance) / covariance.trace()
    assert last["covariance/trace"] == pytest.approx(covariance.trace())
    assert last["covariance/log_determinant"] == pytest.approx(np.linalg.slogdet(covariance)[1])
    assert last["covariance/min_eigenvalue"] == pytest.approx(shares[0] * covariance.trace())
    assert last["covariance/effective_rank"] == pytest.approx(np.exp(-shares @ np.log(shares)))
    assert last["filter/noise_sd"] == pytest.approx(model.noise_variance.sqrt().item())
    assert 1 <= last["filter/steps_mean"] <= last["filter/steps_max"]
    assert 1 < last["filter/effective_sample_size"] < 512
    assert [event.step for event in events.Scalars("covariance/trace")] == [100, 200, 210]
    assert [event.step for event in events.Scalars("stream/rmse")] == [50, 100, 150, 200, 210]
    assert set(events.Tags()["images"]) == {"val/calibration", "val/predicted_vs_observed"}


def test_validation_follows_the_rotating_moons():
    data = MoonsDataModule(num_train=300, rotations=3, degrees=40)
    accuracies = []

    class Record(Callback):
        def on_validation_end(self, trainer, pl_module):
            accuracies.append(trainer.callback_metrics["val/accuracy"].item())

    model = small(hidden=[20], likelihood="bernoulli", process_noise=0.01)
    trainer(val_check_interval=100, num_sanity_val_steps=0, callbacks=[Record()]).fit(model, datamodule=data)
    assert min(accuracies[2:]) > 0.9
    assert (model.predict(data.splits.val.x).mode == data.splits.val.y[:, 0]).double().mean() < 0.7


def test_a_subclass_is_tested_by_its_own_validation_step():
    class Marked(ProgressiveNet):
        def validation_step(self, *arguments):
            self.log("mark", 1.0, batch_size=1)
            return super().validation_step(*arguments)

    model = fit(Marked(hidden=[3], subspace="outputs"), *wave(20))
    assert trainer().test(model, datamodule=held_out(), verbose=False)[0]["mark"] == 1


def test_stream_metrics_have_a_state_before_any_fit():
    assert StreamMetrics().state_dict() == {}


def test_standardize_takes_1_for_true():
    assert torch.equal(*(fit(small(standardize=value), *wave(20)).belief.mean for value in (1, True)))
