import io
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_belief, assert_same_state, fit, real_data, small, wave
from lightning.pytorch.loggers import WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pgf_lightning import ProgressiveNet
from pgf_lightning.cli import main, table_commands
from pgf_lightning.cli.parser import parse
from pgf_lightning.likelihoods import StudentT

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
QUICK = "--config cubic --model.hidden [5] --data.num_train 80"


def pgf(line):
    assert main(line.split()) == 0


def load(path=LAST):
    return ProgressiveNet.load_from_checkpoint(path)


def table(size, seed=0):
    x, y = wave(size, seed=seed)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "note": np.resize(["=1+1", "plain", "@home"], size), "y": y})


@pytest.fixture
def table_model():
    table(100).to_csv("train.csv", index=False)
    pgf("fit --config table --data.path train.csv --data.target y --model.hidden [6] --trainer.max_epochs 2")


def test_fit_ends_with_metrics_and_paths_and_the_other_commands_use_them(capsys):
    pgf(f"fit {QUICK}")
    printed = capsys.readouterr().out
    assert "test/rmse" in printed
    assert LAST in printed
    assert Path("lightning_logs/version_0/figures/test_predictive_band.png").exists()
    rmse = next(line for line in printed.splitlines() if "test/rmse" in line)

    config = f"--config lightning_logs/version_0/config.yaml --ckpt_path {LAST}"
    pgf(f"test {QUICK} --ckpt_path {LAST}")
    assert rmse in capsys.readouterr().out
    pgf(f"validate {config}")
    assert "val/rmse" in capsys.readouterr().out
    pgf(f"predict {config} --output out.csv")
    written = pd.read_csv("out.csv")
    assert list(written) == ["x", "y", "y_mean", "y_std", "y_lower", "y_upper"]
    assert np.sqrt(np.mean((written.y - written.y_mean) ** 2)) == pytest.approx(
        float(rmse.replace("│", "").split()[-1]), rel=1e-5
    )


@pytest.mark.parametrize("config", ["moons", "moons_rotating"])
def test_packaged_configs(config):
    pgf(f"fit --config {config} --model.hidden [4] --data.num_train 60 --data.rows_per_rotation 5")
    assert Path("lightning_logs/version_0/figures/test_decision_surface.png").exists()


def test_the_accurate_overlay():
    pgf(f"fit --config uci --config accurate --data.name yacht --data.data_dir {real_data('uci')} --model.hidden [5]")
    passes, rest = divmod(load().learner.current.filter.updates, 277)
    assert (load().rows_seen, rest, load().learner.members) == (277, 0, 2)
    assert 3 < passes <= 20


def test_objects_travel_between_the_command_line_and_python():
    network = "{class_path:torch.nn.Linear,init_args:{in_features:1,out_features:1}}".replace(":", ": ")
    Path("own.yaml").write_text(
        f"model:\n  hidden: null\n  network: {network}\n  likelihood: {{class_path: StudentT, init_args: {{df: 3}}}}"
    )
    pgf("fit --config cubic --config own.yaml --data.num_train 40")
    assert load().learner.likelihood == StudentT(3)
    load().save("again.ckpt")
    assert_same_state(load("again.ckpt"), load())
    pgf("test --data CubicDataModule --ckpt_path again.ckpt")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "invalid choice: 'train'"),
        ("fit", "--config"),
        ("fit --config cubik", "one of accurate, active, cubic"),
        ("fit --config cubic --model.hiden [3]", "hiden"),
        ("fit --config cubic --model.subspace all", "subspace must be one of"),
        ("fit --config cubic --model.activation rlu", "model.activation must be one of 'relu', "),
        ("fit --config cubic --model.likelihood normal", "model.likelihood must be one of 'gaussian', "),
        ("fit --config cubic --model.likelihood bernoulli", "labels 0 and 1"),
        ("fit --config cubic --data.num_train -1", "num_train"),
        ("fit --config cubic --trainer.max_epochs many", "max_epochs"),
        ("fit --config cubic --trainer.precision bf16-true", "too coarsely"),
        ("fit --config uci --data.name boston", "name must be one of"),
        ("fit --config uci --data.data_dir nowhere", "does not exist"),
        ("fit --config table", "--data.path"),
        ("fit --config table --data.path absent.csv", "absent.csv is not a file"),
        ("test --config cubic", "needs --ckpt_path"),
        ("test --config cubic --ckpt_path absent.ckpt", "absent.ckpt"),
        ("test --config cubic --ckpt_path text.csv", "not a pgf_lightning checkpoint"),
        ("test --config cubic --ckpt_path model.ckpt", r"hidden=[6], which cannot change to [100]"),
        ("predict --ckpt_path model.ckpt --data.path text.csv", "needs its 2 inputs"),
        ("predict --ckpt_path model.ckpt --data.path text.csv --output text.csv", "overwrite"),
        ("predict --ckpt_path model.ckpt", "needs --data.path"),
        ("update --ckpt_path model.ckpt --data.path text.csv --model.hidden [3]", "from the checkpoint"),
    ],
)
def test_a_mistake_gives_one_line(line, message, capsys):
    fit(small(), *wave(5)).save("model.ckpt")
    Path("text.csv").write_text("a\n1\n")
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("pgf: error: ")
    assert message in error


def test_help_imports_no_torch():
    script = "import sys; from pgf_lightning.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    assert "cubic" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


def test_version(capsys):
    pgf("--version")
    assert capsys.readouterr().out.strip() == metadata.version("pgf_lightning")


def test_help_fits_on_two_screens_and_names_real_options(capsys):
    pgf("fit --help")
    short = capsys.readouterr().out
    pgf("fit --help-all")
    pgf("fit --data.help TableDataModule")
    full = capsys.readouterr().out.replace("--data.init_args.", "--data.")
    assert len(short.splitlines()) <= 48 < len(full.splitlines())
    assert max(map(len, short.splitlines())) <= 80
    assert set(re.findall(r"--[\w.]+", short)) <= set(re.findall(r"--[\w.]+", full))
    assert "Independent filters" in full  # From the docstring of the settings.


def test_predict_keeps_the_columns_and_writes_no_formula(table_model):
    new = table(9, seed=1).drop(columns="y").assign(**{"=head": "-5"})
    new.to_csv("new.csv", index=False)
    pgf(f"predict --ckpt_path {LAST} --data.path new.csv --output out.csv --level 0.5")
    written, prediction = pd.read_csv("out.csv"), load().predict(new)
    assert list(written) == ["a", "b", "note", "'=head", "y_mean", "y_std", "y_lower", "y_upper"]
    assert written.note[:3].tolist() == ["'=1+1", "plain", "'@home"]
    assert (written["'=head"] == -5).all()
    np.testing.assert_allclose(
        written[["a", "y_mean", "y_lower"]].T, [new.a, prediction.mean, prediction.interval(0.5)[0]]
    )


def test_predict_writes_labels_and_probabilities():
    table(90).to_csv("train.csv", index=False)
    pgf("fit --config table --data.path train.csv --data.target note --model.hidden [3] --trainer.max_epochs 1")
    pgf(f"predict --config table --ckpt_path {LAST} --data.path train.csv")
    written = pd.read_csv("predictions.csv")
    assert set(written.note_label) <= {"'=1+1", "plain", "'@home"}
    np.testing.assert_allclose(written.filter(like="note_prob_").sum(axis=1), 1)


def test_update_absorbs_each_row_once_or_leaves_the_file_alone(table_model, capsys):
    expected, new = load(), table(40, seed=1)
    expected.update(new)
    new[:25].to_csv("log.csv", index=False)
    pgf(f"update --ckpt_path {LAST} --data.path log.csv")
    new.to_csv("log.csv", index=False)
    pgf(f"update --ckpt_path {LAST} --data.path log.csv")
    assert "Absorbed 15 rows; 25 had been absorbed before" in capsys.readouterr().out
    assert_same_belief(load(), expected)

    before = Path(LAST).read_bytes()
    table(20, seed=2).astype({"a": object}).assign(a=[*range(19), "oops"]).to_csv("bad.csv", index=False)
    for name in ("log.csv", "train.csv", "bad.csv"):
        assert main(f"update --ckpt_path {LAST} --data.path {name}".split()) == 2
    assert Path(LAST).read_bytes() == before


def test_a_table_fit_resumes():
    table(100).to_csv("train.csv", index=False)
    command = "fit --config table --data.path train.csv --data.target note --model.hidden [3] --trainer.max_epochs 2"
    pgf(f"{command} --trainer.max_steps 120")
    pgf(f"{command} --ckpt_path {LAST}")
    pgf(command)
    assert_same_state(*(load(LAST.replace("_0", f"_{run}")) for run in (1, 2)))


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # A W&B file is a LevelDB log: blocks of 32 KiB that hold pieces of records, each behind 7 bytes.
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) < 7 and left:
            position += left
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pieces, position = pieces + content[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}


def test_wandb_holds_what_tensorboard_holds(tmp_path):
    command = [sys.executable, "-m", "pgf_lightning.cli", "fit", *QUICK.split(), "--config", "wandb"]
    subprocess.run([*command, "--trainer.default_root_dir", "run"], check=True, capture_output=True)
    events, history = (
        EventAccumulator("run/lightning_logs/version_0").Reload(),
        list(wandb_history(tmp_path / "run")),
    )
    tags = set(events.Tags()["scalars"]) - {"hp_metric"}
    assert {"stream/rmse", "filter/noise_sd", "covariance/trace", "val/uce", "test/nll"} <= tags
    for tag in tags:
        logged = [(row["trainer/global_step"], float(row[tag])) for row in history if tag in row]
        torch.testing.assert_close(
            logged, [(event.step, event.value) for event in events.Scalars(tag)], rtol=1e-6, atol=0
        )
    for tag in events.Tags()["images"]:
        assert any(name.startswith(tag) for row in history for name in row)


def test_wandb_alone_can_run_twice():
    script = "import sys; from pgf_lightning.cli import main; sys.exit(main() or main())"
    options = ["fit", *QUICK.split(), "--trainer.logger", "WandbLogger"]
    subprocess.run([sys.executable, "-c", script, *options], check=True, capture_output=True)
    assert len(list(Path().glob("*/*/config.yaml"))) == len(list(Path().glob("*/*/checkpoints/last.ckpt"))) == 2


def test_query_writes_rows_that_update_takes_back(table_model):
    pool = table(60, seed=1)
    pool.drop(columns="y").to_csv("pool.csv", index=False)
    pgf(f"query --ckpt_path {LAST} --data.path pool.csv --n 4")
    picks, asked = load().query(pool, 4).tolist(), pd.read_csv("to_label.csv")
    assert asked.y.isna().all()
    np.testing.assert_allclose(asked.a, pool.a[picks])
    asked.assign(y=pool.y[picks].to_numpy()).to_csv("to_label.csv", index=False)
    assert main(f"query --ckpt_path {LAST} --data.path pool.csv".split()) == 2
    expected = load().condition(pool.iloc[picks])
    pgf(f"update --ckpt_path {LAST} --data.path to_label.csv")
    torch.testing.assert_close(load().belief.mean, expected.belief.mean)


def test_the_active_config_charts_accuracy_against_labels():
    pgf("fit --config active --data.budget 15 --data.method epig")
    assert [event.step for event in EventAccumulator("lightning_logs/version_0").Reload().Scalars("val/accuracy")] == [
        5,
        10,
        15,
    ]


def test_seed_everything_sets_the_seeds_that_are_left_open():
    for options in "--seed_everything 1", "--seed_everything 2", "--seed_everything 2 --model.seed 5":
        pgf(f"fit {QUICK} --model.subspace outputs --trainer.logger true {options}")
    models = [load(LAST.replace("_0", f"_{version}")) for version in range(3)]
    assert [model.hparams.seed for model in models] == [1, 2, 5]
    assert "data/seed: 2" in Path("lightning_logs/version_2/hparams.yaml").read_text()


def test_resuming_can_set_an_option_back_to_its_default():
    pgf(f"fit {QUICK} --model.max_steps_per_row 90 --model.learn_prior false --trainer.max_steps 20")
    pgf(f"fit {QUICK} --model.max_steps_per_row 200 --ckpt_path {LAST}")
    settings = load(LAST.replace("_0", "_1")).hparams
    assert (settings.max_steps_per_row, settings.learn_prior) == (200, False)


def test_predict_reports_unknown_categories_and_refuses_a_row_of_units(table_model, capsys):
    new = table(9).drop(columns="y")
    new.assign(note=new.note.replace("plain", "plian")).to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="'note', line 3: 'plian' is not among the model's categories, nor are 2"):
        table_commands.run(*parse(f"predict --ckpt_path {LAST} --data.path new.csv --device cpu".split()))
    pd.concat([pd.DataFrame([["m", "kg", "-"]], columns=new.columns), new]).to_csv("new.csv", index=False)
    assert main(f"predict --ckpt_path {LAST} --data.path new.csv".split()) == 2
    assert "line 2: this looks like a row of units" in capsys.readouterr().err


def test_a_console_that_lacks_a_letter(monkeypatch):
    table(40).rename(columns={"a": "ΔT"}).to_csv("train.csv", index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    pgf("fit --config table --data.path train.csv --model.hidden [3] --trainer.max_epochs 1")
    assert rb"\u0394T" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize("fails", [False, True])
def test_wandb_gets_the_model_and_the_outcome(fails, monkeypatch):
    run = MagicMock(id="run", name="run")
    monkeypatch.setattr(WandbLogger, "experiment", run)
    monkeypatch.setattr(WandbLogger, "_scan_and_log_checkpoints", lambda _, saver: run.log_model(saver.last_model_path))
    monkeypatch.setattr(WandbLogger, "finalize", lambda own, status: run.finalize(status, own._checkpoint_callbacks))
    Path("log.yaml").write_text("trainer:\n  logger: [{class_path: WandbLogger, init_args: {log_model: all}}]")
    assert (
        main(f"fit {QUICK} --config log.yaml --model.likelihood {'bernoulli' if fails else 'gaussian'}".split())
        == 2 * fails
    )
    run.finish.assert_called_once_with(exit_code=int(fails))
    assert [Path(call.args[0]).name for call in run.log_model.call_args_list] == ["last.ckpt"] * (not fails)
