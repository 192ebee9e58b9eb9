"""Awkward data under default settings."""

import numpy as np
import pytest
import torch
from helpers import coverage, fit, rmse, small, wave

from pgf_lightning import OutlierWarning, ProgressiveNet

both = pytest.mark.parametrize("subspace", ["activations", "outputs"])


def net(subspace):
    return small(hidden=[12], subspace=subspace)


def assert_healthy(model):
    assert model.belief.mean.isfinite().all()
    assert torch.linalg.cholesky_ex(model.belief.covariance).info == 0


@both
@pytest.mark.parametrize("noise", [1e-6, 0.0])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_one_input_repeated(subspace, noise):
    (x, y), model = wave(200), net(subspace)
    model.update(x, y)
    model.update(np.tile(x[0], (5000, 1)), y[0] + noise * np.random.default_rng(0).normal(size=5000))
    assert_healthy(model)
    assert model.predict(x[:1]).mean.item() == pytest.approx(y[0], abs=0.01)
    assert rmse(model, x, y) < 0.3
    model.update(*wave(500, seed=1))
    assert rmse(model, x, y) < 0.25
    assert coverage(model, x, y) > 0.7


def test_weights_that_a_repeated_row_leaves_alone_do_not_drift_apart():
    (x, y), model = wave(200, seed=2), small(hidden=[12], subspace="activations", seed=2)
    model.update(x, y)
    before = model.belief.variance.sum()
    model.update(np.tile(x[0], (2000, 1)), np.full(2000, y[0]))
    assert model.belief.variance.sum() < 1.2 * before


@both
def test_nothing_but_one_input(subspace):
    model = fit(net(subspace), np.ones((5000, 2)), 7 + 1e-6 * np.random.default_rng(0).normal(size=5000))
    assert_healthy(model)
    prediction = model.predict([[1, 1]])
    assert prediction.mean.item() == pytest.approx(7, abs=1e-7)
    assert prediction.stddev.item() == pytest.approx(1e-6, rel=0.2)


@both
def test_noise_free_target(subspace):
    model = fit(net(subspace), *wave(600, noise=0), epochs=3)
    assert_healthy(model)
    assert rmse(model, *wave(200, noise=0, seed=1)) < 0.06


@both
def test_constant_target_then_a_varying_one(subspace):
    (x, y), model = wave(1800), net(subspace)
    model.update(x[:1000], np.full(1000, 5.0))
    assert_healthy(model)
    assert rmse(model, x, 5.0) < 0.05
    model.update(x[1000:], 5 + y[1000:])
    assert_healthy(model)
    assert rmse(model, x, 5 + y) < 0.3


@both
def test_a_constant_column_takes_its_scale_when_it_first_varies(subspace):
    (x, y), model = wave(900), net(subspace)
    late = np.r_[np.zeros(300), np.random.default_rng(1).normal(size=600)]
    x, y = np.c_[x, 1e9 + 1e5 * late], y + late
    model.update(x[:300], y[:300])
    assert (model.predict(x[300:310]).stddev > model.predict(np.c_[x[300:310, :2], x[:10, 2]]).stddev).all()
    model.update(x[300:], y[300:])
    assert rmse(model, x[300:], y[300:]) < 0.25


@both
def test_single_row(subspace):
    model = fit(net(subspace), [[1.0, 2.0]], [30.0], epochs=3)
    assert_healthy(model)
    prediction = model.predict([[1.0, 2.0], [5.0, -3.0]])
    assert prediction.mean[0].item() == pytest.approx(30, abs=3)
    assert prediction.stddev[1] > prediction.stddev[0] > 0


@both
def test_rows_sorted_by_target(subspace):
    x, y = wave(400)
    assert rmse(fit(net(subspace), x[y.argsort()], np.sort(y)), *wave(200, seed=1)) < 0.17


@both
@pytest.mark.parametrize("row", [2, 60, 300])
@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize("streamed", [False, True])
def test_one_mistyped_cell_is_named_and_does_no_harm(subspace, row, column, streamed):
    table, model = np.column_stack(wave(400)), net(subspace)
    table[row, column] = 1000 * table[:, column].std()
    with pytest.warns(OutlierWarning, match=f"weight: row {row}\\."):
        model.update(table[:, :2], table[:, 2]) if streamed else fit(model, table[:, :2], table[:, 2], epochs=2)
    assert rmse(model, *wave(300, seed=1)) < 0.17
    assert model.noise_variance.sqrt().item() < 0.2


@both
@pytest.mark.parametrize("jump", [10, 1000])
def test_a_run_of_outliers_is_a_real_shift(subspace, jump):
    (x, y), model = wave(700), net(subspace)
    model.update(x[:400], y[:400])
    model.update(x[400:], y[400:] + jump)
    assert rmse(model, x, y + jump) < 0.2


def test_a_rare_category_is_no_outlier():
    x, y = wave(2000)
    rare = np.arange(2000) % 200 == 7
    model = fit(net("outputs"), np.c_[x, rare], y + 2 * rare)
    assert rmse(model, np.c_[x, rare][rare], y[rare] + 2) < 0.2


@pytest.mark.parametrize(("rows", "signal"), [(30, 1), (30, 0), (200, 0)])
def test_replay_stays_calibrated_on_scarce_rows_and_pure_noise(rows, signal):
    shares = []
    for seed in range(6):
        x, clean = wave(rows + 500, noise=0, seed=seed)
        y = signal * clean + 0.3 * np.random.default_rng(100 + seed).normal(size=len(x))
        shares.append(coverage(fit(ProgressiveNet(subspace="outputs"), x[:rows], y[:rows], 10), x[rows:], y[rows:]))
    assert 0.85 <= np.mean(shares) <= 0.96
