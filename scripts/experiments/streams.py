"""Real files through `TableDataModule`: two drifting streams, and three everyday tables."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks import ReplayBudget
from pgf_lightning.datamodules import TableDataModule
from pgf_lightning.model.features import Features

from .methods import config, quiet_trainer, score
from .runner import Runner, mean, table

FILES: dict[str, dict[str, Any]] = {
    "streams/bike_hour.csv": {"target": "cnt", "ignore": ["casual", "registered"], "categorical": ["hr"]},
    "streams/elec.csv": {"target": "class"},
    "tables/AirQualityUCI.csv": {"target": "CO(GT)", "na_values": -200},
    "tables/auto-mpg.data": {"target": 0},
    "tables/penguins.csv": {"target": "species"},
}
TUNING_ROWS = 3000  # Every method's setting is chosen on the stream's first rows, by the same rule.
GRIDS = {
    "No drift": [None],
    '`process_noise="auto"`': ["auto"],
    "river: linear model": [1e-4, 0.001, 0.01, 0.1, 1.0],
    "river: adaptive tree": [50, 200],
    "river: adaptive forest": [50],
    "The last target": [None],
}


def table_data(folder: Path, name: str, **options: Any) -> TableDataModule:
    data = TableDataModule(folder / name, **FILES[name] | options)
    with contextlib.redirect_stdout(io.StringIO()):
        _ = data.splits
    return data


def _arrays(data: TableDataModule, split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """The inputs that our network would get, for other methods."""
    (cells, _), (x, y) = (rows.take(np.arange(rows.size)) for rows in (data.splits.train, getattr(data.splits, split)))
    return Features.of(data.schema.kinds, cells)(x).numpy(), y.numpy()[:, 0]


def _river(method: str, setting: float, classifies: bool) -> Any:
    from river import forest, linear_model, optim, preprocessing, tree

    if method == "river: linear model":
        # On bike, plain SGD diverges once a column that was constant begins to vary.
        return preprocessing.StandardScaler() | (
            linear_model.LogisticRegression(optim.SGD(setting), intercept_lr=setting)
            if classifies
            else linear_model.LinearRegression(optim.Adam(setting))
        )
    if method == "river: adaptive tree":
        kind = tree.HoeffdingAdaptiveTreeClassifier if classifies else tree.HoeffdingAdaptiveTreeRegressor
    else:
        kind = forest.ARFClassifier if classifies else forest.ARFRegressor
    return preprocessing.StandardScaler() | kind(grace_period=setting, seed=0)


def stream_run(folder: Path, name: str, method: str, setting: Any, limit: int | None, seed: int) -> float:
    """The test-then-train RMSE, or the share of wrong labels."""
    ordinal = {"categorical": None} if "adaptive" in method else {}  # Trees do better on the hour as a number.
    data = table_data(folder, name, shuffle=False, test_fraction=0, **ordinal)
    classifies = data.schema.classifies
    if method == "No drift" or setting == "auto":
        trainer = quiet_trainer(max_steps=limit or -1, log_every_n_steps=1000)
        trainer.fit(ProgressiveNet(subspace="outputs", process_noise=setting or 0.0, seed=seed), datamodule=data)
        totals = trainer.callback_metrics
        return 1 - totals["stream_total/accuracy"].item() if classifies else totals["stream_total/rmse"].item()
    x, y = (part[:limit] for part in _arrays(data))
    guesses = np.r_[0, y[:-1]]
    if method != "The last target":
        model = _river(method, setting, classifies)
        for row, (inputs, target) in enumerate(zip(x.tolist(), y.tolist(), strict=True)):
            guesses[row] = model.predict_one(dict(enumerate(inputs))) or 0
            model.learn_one(dict(enumerate(inputs)), bool(target) if classifies else target)
    return float(np.mean(guesses != y) if classifies else np.sqrt(np.mean((guesses - y) ** 2)))


def streams(runner: Runner) -> str:
    """Two drifting streams, test-then-train"""
    names = [name for name in FILES if name.startswith("streams")]
    if not (runner.data_dir and all((runner.data_dir / name).exists() for name in names)):
        return f"Left out: --data_dir must hold {' and '.join(names)}.\n"
    grids = GRIDS if runner.has("river") else {method: grid for method, grid in GRIDS.items() if "river" not in method}
    tuning_rows, limit = (300, 1000) if runner.quick else (TUNING_ROWS, None)
    cases = {
        (runner.data_dir, name, method, value, tuning_rows): [0]
        for name in names
        for method, grid in grids.items()
        for value in grid
        if len(grid) > 1
    }
    trials = runner.map(stream_run, cases)
    chosen = {
        (name, method): min(
            grid, key=lambda value: trials.get((runner.data_dir, name, method, value, tuning_rows), [0])
        )
        for method, grid in reversed(grids.items())
        for name in names
    }
    results = runner.map(stream_run, {(runner.data_dir, *case, value, limit): [0] for case, value in chosen.items()})
    errors = {case[1:3]: runs[0] for case, runs in results.items()}

    def cell(name: str, method: str) -> str:
        error = errors[name, method]
        return (f"{1 - error:.1%}" if "elec" in name else f"{error:.1f}") + (
            f" ({chosen[name, method]:g})" if len(grids[method]) > 1 else ""
        )

    return table(
        ["(chosen setting)", "bike, RMSE", "elec, accuracy"],
        [[method, *(cell(name, method) for name in names)] for method in grids],
    )


def table_run(folder: Path, name: str, seed: int) -> dict[str, float]:
    data, settings = table_data(folder, name, seed=seed), config("table")
    model = ProgressiveNet(**settings["model"], seed=seed)
    trainer = quiet_trainer(
        max_epochs=settings["trainer"]["max_epochs"], callbacks=[ReplayBudget()], log_every_n_steps=1000
    )
    trainer.fit(model, datamodule=data)
    test = data.splits.test.take(np.arange(data.splits.test.size))
    linear = LogisticRegressionCV(max_iter=1000) if data.schema.classifies else RidgeCV(np.logspace(-3, 3, 13))
    guesses = make_pipeline(StandardScaler(), linear).fit(*_arrays(data)).predict(_arrays(data, "test")[0])
    errors = guesses - test.y.numpy()[:, 0]
    baseline = np.mean(errors == 0) if data.schema.classifies else np.sqrt(np.mean(errors**2))
    return score(model, *test) | {"linear": baseline, "passes": trainer.current_epoch}


def tables(runner: Runner) -> str:
    """Everyday files under the `table` config"""
    seeds = {name: 5 if "mpg" in name or "penguins" in name else 1 for name in FILES}
    cases = {
        (runner.data_dir, name): runner.repeats(count)
        for name, count in seeds.items()
        if runner.data_dir and (runner.data_dir / name).exists() and (count > 1 or not runner.quick)
    }
    rows = []
    for (_, name), runs in runner.map(table_run, cases).items():
        metric, form = ("accuracy", ".1%") if "accuracy" in runs[0] else ("rmse", "#.3g")
        rows.append(
            [
                Path(name).name,
                len(runs),
                mean(runs, "passes", ".0f"),
                metric,
                mean(runs, metric, form),
                mean(runs, "linear", form),
            ]
        )
    return (
        table(["File", "Splits", "Passes", "Metric", "`table`", "Linear model"], rows)
        if rows
        else "Left out: --data_dir holds none of the files.\n"
    )
