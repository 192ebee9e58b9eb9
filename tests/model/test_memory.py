"""The order of the rows does not matter, and a shift is still followed."""

import numpy as np
import pytest
import torch
from helpers import assert_same_state, coverage, fit, rmse, small, trainer, wave
from torch.testing import assert_close

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule
from pgf_lightning.model import memory

TEST = wave(1000, seed=9)


def streamed(x, y, **options):
    model = small(**{"hidden": [10], **options})
    model.update(x, y)
    return model


def remembered(model):
    return model.learner.current.gathered().memory


@pytest.mark.parametrize("key", ["input", "target", "band"])
@pytest.mark.parametrize("size", [4096, 400])
def test_sorted_rows_fit_as_shuffled_ones_do(key, size):
    x, y = wave(1500)
    order = np.argsort({"input": x[:, 0], "target": y, "band": y.round()}[key], kind="stable")
    model = streamed(x[order], y[order], memory=size)
    assert rmse(model, *TEST) < 1.2 * rmse(streamed(x, y, memory=size), *TEST)
    assert 0.83 < coverage(model, *TEST) < 0.96


@pytest.mark.parametrize("options", [{"subspace": "activations", "hidden": [6]}, {"covariance": "layer"}], ids=str)
def test_sorted_rows_without_an_anchor(options):
    x, y = wave(400)
    with_memory, without = (streamed(x[y.argsort()], np.sort(y), memory=size, **options) for size in (4096, 0))
    assert rmse(with_memory, *TEST) < min(0.17, rmse(without, *TEST) / 2)


def test_sorted_classes():
    x, y = wave(500)
    model = streamed(x[np.argsort(y > 0, kind="stable")], np.sort(y > 0), likelihood="bernoulli")
    assert np.mean(model.predict(TEST[0]).mode.numpy() == (TEST[1] > 0)) > 0.94


def test_a_linear_model_is_exact_in_any_order_under_the_noise_that_it_has_learnt():
    x, y = wave(300)
    model = fit(small(hidden=[], standardize=False, prior_variance=2.0), x, y, epochs=2)
    more, later = wave(200, seed=1)
    model.update(more[later.argsort()], np.sort(later))
    design, targets = np.c_[np.r_[x, more], np.ones(500)], np.r_[y, later]
    solution, squares = np.linalg.lstsq(design, targets)[:2]
    assert model.noise_variance.item() == pytest.approx(squares[0] / 497, rel=0.2)
    assert np.abs((model.belief.mean.numpy() - solution) / model.belief.variance.sqrt().numpy()).max() < 0.5


@pytest.mark.parametrize("change", ["flip", "level"])
@pytest.mark.parametrize("size", [4096, 400])
def test_a_shift_is_followed_and_the_rows_before_it_leave(change, size):
    x, y = wave(1400)
    changed = {"flip": np.negative, "level": lambda y: y + 3}[change]
    model = streamed(x, np.r_[y[:800], changed(y[800:])], memory=size)
    assert rmse(model, TEST[0], changed(TEST[1])) < 0.13
    assert remembered(model).numbers.min() >= 795


def test_more_noise_is_no_shift():
    x, y = wave(1200)
    model = streamed(x, y + (np.arange(1200) > 800) * np.random.default_rng(1).normal(0, 0.5, 1200))
    assert len(remembered(model).numbers) == 1200


def test_the_memory_is_bounded_and_a_fair_sample(monkeypatch):
    (x, y), model, sizes = wave(6000), small(memory=600), []
    for rows in np.array_split(np.arange(6000), 47):
        model.update(x[rows], y[rows])
        sizes.append(remembered(model).rows.size)
    kept = remembered(model)
    assert 450 <= sizes[-1] <= max(sizes) <= 600
    assert torch.equal(kept.rows.x, torch.tensor(x[kept.numbers]))
    assert np.histogram(kept.numbers[kept.numbers < 5400], 3, (0, 5400))[0].min() > 45
    monkeypatch.setattr(memory, "MAX_BYTES", 200 * 3 * 8)
    assert 150 <= remembered(streamed(x[:900], y[:900])).rows.size <= 200
    assert remembered(streamed(x[:200], y[:200], memory=0)).rows.size == 0


def eventful():
    """A sorted start, a typo, a stuck source, a column that wakes up, and a shift."""
    x, y = wave(1100)
    order = np.r_[y[:150].argsort(), 150:1100]
    x, y = np.c_[x[order], np.zeros(1100)], y[order]
    x[500:, 2], y[200] = np.random.default_rng(0).normal(size=600), 1e4
    x[300:330], y[300:330] = x[300], y[300]
    return x, np.r_[y[:700], -y[700:]]


@pytest.mark.parametrize("options", [{}, {"covariance": "diagonal"}, {"process_noise": "auto"}], ids=str)
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_chunks_and_checkpoints_change_nothing(options):
    (x, y), pieces = eventful(), small(hidden=[10], memory=300, **options)
    cuts = np.unique(np.r_[1, 2, 200, 201, 500, np.random.default_rng(0).integers(1, 1100, 25)])
    for index, rows in enumerate(np.split(np.arange(1100), cuts)):
        pieces.update(x[rows], y[rows])
        if index % 3 == 0:
            pieces.save("model.ckpt")
            pieces = ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert_same_state(pieces, streamed(x, y, memory=300, **options))


@pytest.mark.parametrize("steps", [201, 640, 905])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_an_eventful_fit_resumes_bit_for_bit(steps):
    data, stopped, resumed = ArrayDataModule(*eventful(), shuffle=False), trainer(max_steps=steps), small(memory=300)
    stopped.fit(small(memory=300), datamodule=data)
    stopped.save_checkpoint("part.ckpt")
    trainer().fit(resumed, datamodule=data, ckpt_path="part.ckpt")
    assert_same_state(resumed, fit(small(memory=300), *eventful(), shuffle=False))


def test_the_caller_may_reuse_its_buffers():
    (x, y), model, buffer = wave(100), small(), torch.empty(10, 3, dtype=torch.float64)
    for rows in np.split(np.c_[x, y], 10):
        model.update(buffer.copy_(torch.tensor(rows))[:, :2], buffer[:, 2])
    assert_same_state(model, streamed(x, y, hidden=[6]))


@pytest.mark.parametrize("rows", [70, 700])
def test_a_weights_only_model_predicts_alike_and_goes_on_learning(rows):
    (x, y), model = wave(1500, seed=1), streamed(*wave(rows))
    model.save("model.ckpt", weights_only=True)
    loaded = ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert remembered(loaded).rows.size == 0
    assert_close(loaded.predict(x).mean, model.predict(x).mean)
    loaded.update(x[y.argsort()], np.sort(y))
    assert rmse(loaded, *TEST) < 0.115


def test_a_copied_belief_keeps_its_linearisation():
    (x, y), other = wave(300), small(hidden=[10])
    model = fit(small(hidden=[10]), x, y)
    other.prepare(x, y)
    other.belief = model.belief
    assert not torch.equal(model.belief.point, model.belief.mean)
    assert_close(other.predict(x).mean, model.predict(x).mean)
