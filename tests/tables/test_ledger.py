"""Each row counts once."""

import re
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, assert_same_belief, fit, rmse, small, trainer, wave
from stored_models import table as stored_table
from torch.utils.data import DataLoader, IterableDataset

from pgf_lightning import PGFRegressor, ProgressiveNet
from pgf_lightning.cli import main
from pgf_lightning.datamodules import TableDataModule
from pgf_lightning.tables.ledger import Ledger

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"


def log(size=160, seed=0):
    x, y = wave(size, seed=seed)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})


def survey(size=400):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "floor": random.integers(0, 4, size),
            "lift": random.choice(["yes", "no"], size),
            "y": random.integers(0, 2, size) + 0.5,
        }
    )


def pgf_fit(table, *options):
    table.to_csv("first.csv", index=False)
    quick = "--model.hidden [3] --trainer.max_epochs 1 --trainer.logger false"
    quick += " --trainer.default_root_dir lightning_logs/version_0"
    assert main(["fit", "--config", "table", "--data.path", "first.csv", *quick.split(), *options]) == 0


def pgf_update(table, path=LAST):
    table.to_csv("next.csv", index=False)
    main(["update", "--ckpt_path", str(path), "--data.path", "next.csv", "--output", LAST])
    return ProgressiveNet.load_from_checkpoint(LAST).rows_seen


LOGS = {
    "growing": lambda rows, size: rows[:size],
    "newest first": lambda rows, size: rows[:size][::-1],
    "rolling": lambda rows, size: rows[size - 60 : size],
    "late label": lambda rows, size: rows[:size].assign(
        y=rows.y[:size].mask(rows.index[:size] == 137 + 999 * (size > 140))
    ),
}


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("rows", [log(), survey(160)], ids=["distinct", "coinciding"])
def test_logs_that_overlap(kind, rows):
    pgf_fit(rows[:100])
    seen = [pgf_update(LOGS[kind](rows, size)) for size in (103, 140, 160)]
    # Among coinciding rows, the two after a gap that is filled in are too short a run to be known again.
    assert seen[-1] == 160 + 2 * (kind == "late label" and "lift" in rows)


def test_a_log_in_any_order_and_rounded_by_a_spreadsheet():
    pgf_fit(log()[:100])
    assert pgf_update(log().sample(frac=1, random_state=0).map(lambda value: f"{value:.15g}")) == 160


@pytest.mark.parametrize("order", [[], ["floor", "lift", "y"]])
def test_rows_that_coincide_by_chance_all_count(order):
    pgf_fit(survey()[:250].sort_values(order))
    assert pgf_update(survey()[250:].sort_values(order)) == 400


def test_the_ledger_finds_exactly_the_overlap_of_random_logs():
    random = np.random.default_rng(0)
    for values in [3, 10, 100, 10**4, 2**62] * 20:
        rows, (start, stop) = random.integers(0, values, 600), random.integers([0, 300], [200, 400])
        ledger = Ledger().entered(rows[:stop], np.arange(stop), 0)
        is_known = ledger.find(rows[start:], are_keys=False) >= 0
        assert is_known[: stop - start].all()
        # A new row can pass for the twin of one that has left the window, where twins are rare.
        assert is_known[stop - start :].sum() <= (12 if values == 10**4 else 0)


def test_an_id_settles_it():
    rows = survey(160).assign(ticket=[f"T{number}" for number in range(160)])
    pgf_fit(rows[:100], "--data.id", "ticket")
    assert pgf_update(pd.concat([rows[97:120], rows[110:112]]).sample(frac=1, random_state=0).assign(floor=1)) == 120
    model = ProgressiveNet.load_from_checkpoint(LAST)
    model.update(rows[115:130])
    trainer().fit(model, TableDataModule(iter([rows[125:140], rows[130:150]])))
    assert (model.rows_seen, len(model.tables.schema.inputs)) == (150, 2)
    with pytest.raises(ValueError, match="each row needs its id"):
        model.update(rows[150:].assign(ticket=None))


@pytest.mark.parametrize("options", ["--data.keep_held_out true", "--trainer.max_steps 10", "--data.shuffle false"])
def test_rows_that_a_fit_left_out_can_still_be_learnt(options):
    pgf_fit(log()[:100], *options.split())
    assert pgf_update(log()) == 160


@pytest.mark.parametrize("keeps", [False, True])
def test_learnt_rows_never_pass_for_held_out_ones(keeps, capsys):
    pgf_fit(log(), "--data.keep_held_out", str(keeps))
    assert ProgressiveNet.load_from_checkpoint(LAST).rows_seen == (144 if keeps else 160)
    test = ["test", "--config", "table", "--data.path", "first.csv", "--ckpt_path", LAST]
    assert main(test) == (0 if keeps else 2)
    assert ("has learnt the test rows" in capsys.readouterr().err) != keeps
    if keeps:  # Under another seed, most of the test rows were training rows.
        assert main([*test, "--data.seed", "1", "--data.test_fraction", "0.5"]) == 0
        assert int(re.search(r"(\d+) test, \d+ learnt before", capsys.readouterr().out)[1]) <= 16


def test_a_finished_fit_can_be_given_more_epochs():
    pgf_fit(log())
    pgf_fit(log(), "--ckpt_path", LAST, "--trainer.max_epochs", "3")
    assert ProgressiveNet.load_from_checkpoint(LAST).rows_seen == 160


def test_a_fit_on_a_grown_table_takes_the_new_rows_and_resumes():
    def begun():
        model = small()
        trainer().fit(model, TableDataModule(log()[:100], test_fraction=0))
        return model

    unbroken, resumed, stopped = begun(), small(), trainer(max_steps=20)
    trainer().fit(unbroken, TableDataModule(log(), test_fraction=0))
    stopped.fit(begun(), TableDataModule(log(), test_fraction=0))
    stopped.save_checkpoint("part.ckpt")
    trainer().fit(resumed, TableDataModule(log(), test_fraction=0), ckpt_path="part.ckpt")
    assert unbroken.rows_seen == 160
    assert_same_belief(resumed, unbroken)


def test_a_format_1_model_knows_its_table():
    path, rows = ROOT / "tests/data/format-1/table.ckpt", pd.concat([stored_table(60, 0), stored_table(30, 1)])
    before = ProgressiveNet.load_from_checkpoint(path).rows_seen
    assert pgf_update(rows[:80], path) == before + 20
    assert pgf_update(rows[::-1]) == before + 30


def test_a_table_in_time_order_follows_drift_unless_told_otherwise():
    models = small(), small(process_noise=0.0), small()
    for model, shuffle in zip(models, (False, False, True), strict=True):
        trainer().fit(model, TableDataModule(log(30), shuffle=shuffle))
    assert [model.learner.filter.process_noise for model in models] == ["auto", 0, 0]


@pytest.mark.parametrize("between", ["update", "fit"])
def test_a_fit_that_comes_again_adds_nothing_and_forgets_nothing(between):
    (x, y), model = wave(200), small(hidden=[10])
    near = x[:, 0] < 1
    fit(model, x[near], y[near])
    model.update(x[~near], y[~near]) if between == "update" else fit(model, x[~near], y[~near])
    fit(model, x[near], y[near], epochs=3)
    assert model.rows_seen == 200
    assert rmse(model, x[~near], y[~near]) < 0.12


class Feed(IterableDataset):
    def __init__(self, rows, starts):
        self.rows, self.starts = torch.tensor(rows), iter(starts)

    def __iter__(self):
        start = next(self.starts)
        return ((row[:2], row[2]) for row in self.rows[start + torch.randperm(40)])


@pytest.mark.parametrize(
    ("rows", "starts", "seen"),
    [
        (log, [0, 0, 0], 40),
        (log, [0, 40, 80], 120),
        (log, [0, 10, 30], 70),
        (survey, [0, 0, 0], 40),
        (survey, [0, 40, 80], 120),
    ],
)
def test_an_iterable_may_start_again_or_move_on(rows, starts, seen):
    model = small()
    trainer(max_epochs=3).fit(model, DataLoader(Feed(rows().replace({"yes": 1, "no": 0}).to_numpy(float), starts)))
    assert model.rows_seen == seen


@pytest.mark.parametrize("kind", ["module", "estimator"])
def test_threads_take_turns(kind):
    (x, y), model = wave(120), small() if kind == "module" else PGFRegressor(hidden=[6])
    absorb = model.update if kind == "module" else model.partial_fit

    def feed(rows):
        for row in rows:
            absorb(x[row : row + 1], y[row : row + 1])

    threads = [threading.Thread(target=feed, args=[range(start, 120, 3)]) for start in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (model.learner if kind == "module" else model.learner_).counters.rows == 120
