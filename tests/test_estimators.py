import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, wave
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from pgf_lightning import PGFClassifier, PGFRegressor, ProgressiveNet


@parametrize_with_checks([PGFRegressor(hidden=[8], max_epochs=2), PGFClassifier(hidden=[8], max_epochs=2)])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def frame(size):
    x, y = wave(size)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": np.resize(["u", "u", "u", "v", "u", "w"], size)})
    table.loc[20::25, "b"] = np.nan
    return table, y + (table["kind"] == "v")


@pytest.mark.parametrize("chunk", [1, 7, 128])
@pytest.mark.parametrize("rows", [frame, wave])
@pytest.mark.usefixtures("early_blocks")
def test_partial_fit_in_chunks_equals_one_stream(chunk, rows):
    x, y = rows(160)
    whole, pieces = PGFRegressor(hidden=[6]).partial_fit(x, y), PGFRegressor(hidden=[6])
    for start in range(0, 160, chunk):
        pieces.partial_fit(x[start : start + chunk], y[start : start + chunk])
        pieces = pickle.loads(pickle.dumps(pieces)) if start % 49 == 0 else pieces
    first, second = (one.learner_.current.filter.block_start.belief.covariance for one in (pieces, whole))
    assert torch.equal(first, second)
    np.testing.assert_allclose(pieces.predict(x, return_std=True), whole.predict(x, return_std=True), rtol=1e-9)


def test_dataframes_match_by_name():
    x, y = frame(300)
    model = PGFRegressor(hidden=[10]).fit(x, y)
    mean, deviation = model.predict(x[["kind", "b", "a"]], return_std=True)
    assert model.score(x, y) > 0.95
    assert model.feature_names_in_.tolist() == ["a", "b", "kind"]
    np.testing.assert_array_equal(mean, model.predict(x))
    assert np.mean(((mean - y) / deviation) ** 2) == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("estimator", [PGFRegressor, PGFClassifier])
def test_every_setting_of_the_module_is_accepted_and_used(estimator):
    assert set(inspect.signature(ProgressiveNet).parameters) < set(estimator().get_params())
    (x, y), likelihood = wave(40), "gaussian" if estimator is PGFRegressor else "bernoulli"
    y = y if estimator is PGFRegressor else 1.0 * (y > 0)
    network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    settings = {"network": network, "prior": "dropconnect", "covariance": "low_rank", "rank": 3, "members": 2}
    module = fit(ProgressiveNet(likelihood=likelihood, seed=3, **settings), x, y, epochs=2, seed=3)
    for seed in ({"seed": 3}, {"random_state": 3}):
        fitted = clone(estimator(max_epochs=2, **settings, **seed)).fit(x, y)
        assert torch.equal(fitted.predict_distribution(x).mean, module.predict(x).mean)


@pytest.mark.parametrize("estimator", [PGFRegressor(likelihood="bernoulli"), PGFClassifier(likelihood="poisson")])
def test_a_likelihood_for_the_other_task_is_refused(estimator):
    with pytest.raises(ValueError, match="cannot take a"):
        estimator.fit(wave(20)[0], np.arange(20) % 2)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("cells", ["many levels", "mostly blank", "imputed flag"])
def test_rare_indicators_are_neither_magnified_nor_gated(cells, method):
    """Warnings are errors, so a row that is set aside fails this too."""
    (x, y), random, shares = wave(1500), np.random.default_rng(1), 1 / np.arange(1, 51) ** 1.5
    column = {
        "many levels": [f"shop {level}" for level in random.choice(50, 1500, p=shares / shares.sum())],
        "mostly blank": np.resize(["rare", *["common", None, None] * 40], 1500),
        "imputed flag": np.resize([1, *[0, 0, 0.004] * 40], 1500),
    }[cells]
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "irrelevant": column})
    model = getattr(PGFRegressor(hidden=[8], max_epochs=2), method)(table[:1000], y[:1000])
    errors = model.predict(table[1000:]) - y[1000:]
    assert np.sqrt(np.mean(errors**2)) < 0.16
    assert np.abs(errors).max() < 1


def test_string_labels_and_unknown_ones():
    x, y = wave(200)
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-0.7, 0.7])]
    model = PGFClassifier(hidden=[10]).partial_fit(x[:1], labels[:1], classes=labels).partial_fit(x[1:], labels[1:])
    before = model.predict_proba(x)
    assert np.mean(model.predict(x) == labels) > 0.85
    with pytest.raises(ValueError, match="'other'"):
        model.partial_fit(x[:1], ["other"])
    with pytest.raises(ValueError, match="infinity"):
        model.fit(np.abs(x) * np.inf, labels == "low")
    np.testing.assert_array_equal(model.predict_proba(x), before)
    assert model.classes_.tolist() == ["high", "low", "middle"]


def test_grid_search_over_a_pipeline():
    grid = {"pgfregressor__hidden": [(), (8,)], "pgfregressor__max_epochs": np.array([3])}
    search = GridSearchCV(make_pipeline(StandardScaler(), PGFRegressor()), grid, cv=2).fit(*wave(150))
    assert search.best_params_["pgfregressor__hidden"] == (8,)


def test_set_params_reaches_the_next_partial_fit():
    x, y = wave(200)
    same, changed = (PGFRegressor(hidden=[4]).partial_fit(x[:100], y[:100]) for _ in range(2))
    changed.set_params(process_noise=1e-2).partial_fit(x[100:], y[100:])
    assert changed.predict(x, True)[1].mean() > 1.2 * same.partial_fit(x[100:], y[100:]).predict(x, True)[1].mean()
    with pytest.raises(ValueError, match="cannot change"):
        same.set_params(hidden=[5]).partial_fit(x, y)


def test_arrays_and_dataframes_mix_as_in_scikit_learn():
    x, y = wave(60)
    model = PGFRegressor(hidden=[4], max_epochs=1).fit(x, y)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        np.testing.assert_array_equal(model.predict(pd.DataFrame(x, columns=["a", "b"])), model.predict(x))
    numbered = pd.DataFrame(x, columns=[1, 0])
    np.testing.assert_allclose(model.fit(numbered, y).predict(numbered[[0, 1]]), model.predict(x))


def test_names_that_differ_only_in_case_or_underscores_are_different_columns():
    x, y = wave(60)
    for names in ["T", "t"], ["x_1_11", "x_11_1"]:
        table = pd.DataFrame(x, columns=names)
        assert PGFRegressor(hidden=[4], max_epochs=2).fit(table, y).score(table[names[::-1]], y) > 0.9
