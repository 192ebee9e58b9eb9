"""Columns, categories, cycles and classes that come late, also once the memory is full."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_state, small, trainer, wave
from torch.testing import assert_close

from pgf_lightning import PGFClassifier, PGFRegressor, ProgressiveNet
from pgf_lightning.datamodules import TableDataModule

LATE, SIZE = 500, 1200


def table(news):
    (x, y), random, is_late = wave(SIZE), np.random.default_rng(1), np.arange(SIZE) >= LATE
    extra, town = random.normal(size=SIZE), random.integers(0, 2 + 2 * is_late)
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(SIZE) // 2, "h")
    column, effect = {
        "numbers": (np.where(is_late, 1e6 + 1e3 * extra, np.nan), is_late * extra),
        "words": (np.where(is_late, np.where(extra > 0, "on", "off"), None), is_late * np.sign(extra)),
        "categories": (np.array(["Ely", "Rye", "Wye", "Ayr"])[town], np.array([0, 1, 4, -4])[town]),
        "gaps": (np.where(is_late & (town == 3), np.nan, extra), 2.0 * (town == 3)),
        "cycle": (time, np.sin(2 * np.pi * np.arange(SIZE) / 2 / 168)),
    }[news]
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "news": column, "y": y + effect})


def error(predicted, rows):
    return np.sqrt(np.mean((np.asarray(predicted) - rows.y) ** 2))


@pytest.mark.parametrize("news", ["numbers", "words", "categories", "gaps", "cycle"])
@pytest.mark.parametrize("size", [4096, 300])
def test_news_are_learnt(news, size):
    rows, model = table(news), PGFRegressor(hidden=[8], memory=size)
    for start in range(0, 1100, 275):
        model.partial_fit(rows.drop(columns="y")[start : start + 275], rows.y[start : start + 275])
    assert error(model.predict(rows.drop(columns="y")[1100:]), rows[1100:]) < 0.25  # Unlearnt, each costs over 0.7.


@pytest.mark.parametrize("how", ["update", "fit", "endless"])
def test_a_column_that_the_first_table_lacked(how):
    rows, model = table("numbers"), small(hidden=[8], memory=300)
    first, later = rows[:LATE].drop(columns="news"), rows[LATE:1100].assign(y_mean=rows.y)
    later["Unnamed: 0"] = range(600)
    if how == "endless":
        trainer().fit(model, TableDataModule(iter([first, later]), "y"))
    else:
        trainer().fit(model, TableDataModule(first, "y", test_fraction=0))
        model.update(later) if how == "update" else trainer().fit(model, TableDataModule(later, "y", val_fraction=0.1))
    assert [column.name for column in model.tables.schema.inputs] == ["a", "b", "news"]
    assert error(model.predict(rows[1100:]).mean, rows[1100:]) < 0.2
    assert error(model.predict(first).mean, first) < 0.2


@pytest.mark.parametrize("covariance", ["full", "layer", "low_rank", "diagonal"])
@pytest.mark.parametrize("hidden", [[], [4, 3]])
def test_growing_changes_nothing_about_the_rows_so_far(covariance, hidden):
    rows, model = table("categories")[:LATE], small(hidden=hidden, covariance=covariance, memory=200, members=2)
    trainer().fit(model, TableDataModule(rows, "y", test_fraction=0))
    state = model.learner.assembly.with_closed_block(model.learner.state)
    model.learner.state = state._replace(filter=state.filter._replace(belief=state.filter.belief.flush()))
    before, weights = model.predict(rows), model.belief.mean.shape[1]
    cells = torch.tensor(model.tables.inputs(rows[:1].assign(news="Ayr")))
    model.learner.prepare(model.learner.checked(cells, [0.0]))
    assert model.belief.mean.shape[1] == weights + (5 if hidden else 1)
    assert_close(model.predict(rows).mean, before.mean)
    assert_close(model.predict(rows).stddev, before.stddev, rtol=0.01, atol=0)


def test_chunks_of_a_table_change_nothing():
    rows = table("categories")[400:700].assign(late=table("numbers").news[390:690].to_numpy())
    whole, pieces = small(memory=128), small(memory=128)
    for model, size in ((whole, 300), (pieces, 7)):
        trainer().fit(model, TableDataModule(rows[:20].drop(columns="late"), "y", test_fraction=0))
        for start in range(20, 300, size):
            model.update(rows[start : start + size])
    assert_same_state(whole, pieces)
    assert whole.tables.schema == pieces.tables.schema


def test_a_streams_identifiers_get_no_inputs():
    rows = table("numbers")[:300].assign(news=[f"order {number}" for number in range(300)])
    model = PGFRegressor(hidden=[4]).partial_fit(rows.drop(columns="y"), rows.y)
    assert [feature.role for feature in model.learner_.current.encoding.features.inputs] == [
        "value",
        "value",
        "surprise",
    ]


def test_a_column_of_numbers_that_begins_with_a_word_is_refused():
    rows, model = table("numbers")[:30].assign(news=["unknown", *map(str, range(29))]), PGFRegressor(hidden=[4])
    model.partial_fit(rows.drop(columns="y")[:1], rows.y[:1])
    with pytest.raises(ValueError, match="began with a word"):
        model.partial_fit(rows.drop(columns="y")[1:], rows.y[1:])


def labelled():
    x = wave(SIZE)[0]
    rows = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "y": np.array(["low", "middle", "high"])[np.digitize(x[:, 0], [-0.5, 0.8])]}
    )
    return rows[:LATE].query("y != 'high'"), rows[LATE:900], rows[900:]


@pytest.mark.parametrize("size", [4096, 200])
def test_a_third_class(size):
    (first, later, test), model = labelled(), small(memory=size)
    trainer().fit(model, TableDataModule(first, "y"))
    model.update(later)
    model.save("model.ckpt")
    modes = ProgressiveNet.load_from_checkpoint("model.ckpt").predict(test).mode
    assert np.mean(np.array(["low", "middle", "high"])[modes] == test.y) > 0.94


def test_a_class_that_comes_during_a_fit_is_scored_too():
    (first, later, _), runner = labelled(), trainer()
    runner.fit(small(), TableDataModule(iter([first, later]), "y"))
    assert runner.callback_metrics["stream_total/accuracy"] > 0.85


def test_the_classifier_takes_any_label_unless_it_was_given_the_classes():
    first, later, test = labelled()
    rows, pieces = pd.concat([first[:150], later[:200]]), PGFClassifier(hidden=[6])
    for part in np.split(np.arange(350), [1, 9, 140, 170]):
        pieces.partial_fit(rows[["a", "b"]].iloc[part], rows.y.iloc[part])
    whole = PGFClassifier(hidden=[6]).partial_fit(rows[["a", "b"]], rows.y)
    np.testing.assert_allclose(pieces.predict_proba(test[["a", "b"]]), whole.predict_proba(test[["a", "b"]]), atol=1e-9)
    assert (whole.classes_.tolist(), whole.score(test[["a", "b"]], test.y) > 0.93) == (["high", "low", "middle"], True)


def test_a_refused_table_leaves_columns_memory_and_ledger_alone():
    rows, model = table("numbers"), small()
    trainer().fit(model, TableDataModule(rows[:100].drop(columns="news"), "y"))
    before, tables = model.state_dict(), model.tables
    with pytest.raises(ValueError, match="must be finite"):
        model.update(rows[LATE:].assign(a=np.r_[rows.a[LATE:-1], 1e200]))
    assert_same_state(model, before)
    assert model.tables is tables
    model.update(rows[100:110].drop(columns="news"))
    assert model.rows_seen == 100
