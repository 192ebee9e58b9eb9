"""Our interfaces."""

import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

from .tools import device, embeddings, new_model, synthetic, timed, trained, uci, write_table

HEAD_ROWS = 2000


def trainer_fit(settings: dict[str, Any]) -> float:
    data = uci()
    trained(data, **settings)  # Loads what is loaded once: the sample set, and TensorBoard's modules.
    return timed(lambda: trained(data, **settings), 5 if settings else 1) / data.splits.train.size


def callbacks() -> float:
    """The part of `trainer_fit` that callbacks and their logging take."""
    from lightning.pytorch.profilers import SimpleProfiler

    data, totals = uci(), []
    for _ in range(4):
        profiler = SimpleProfiler()
        trained(data, trainer={"profiler": profiler}, memory=0)
        totals.append(sum(sum(times) for name, times in profiler.recorded_durations.items() if "[Callback]" in name))
    return statistics.median(totals[1:]) / data.splits.train.size


def replay(name: str, settings: dict[str, Any], repeats: int = 3) -> float:
    data = uci(name)
    trained(uci("yacht"), subspace="outputs")
    return timed(lambda: trained(data, 10, subspace="outputs", **settings), repeats)


def update(rows: int, at_once: int, settings: dict[str, Any]) -> float:
    import torch

    x, y = map(torch.from_numpy, synthetic(rows))
    model, batches = new_model(**settings).to(device()), list(zip(x.split(at_once), y.split(at_once), strict=True))
    model.prepare(x, y)
    return timed(lambda: [model.update(*batch) for batch in batches], 3) / rows


def stream(rows: int, settings: dict[str, Any], slowest: bool = False) -> float:
    """Shuffled rows that are not known in advance, 100 at a time. The time for a row, or that of the `slowest` call."""
    import torch

    model, times = new_model(**settings).to(device()), []
    for call in range(rows // 100):
        x, y = map(torch.from_numpy, synthetic(100, call))
        times.append(timed(partial(model.update, x, y)))
    return max(times) if slowest else sum(times) / rows


def digits(settings: dict[str, Any]) -> float:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return _one_pass(x[:1347], y[:1347], subspace="outputs", **settings)[1]


def head() -> float:
    x, y = embeddings()
    return _one_pass(x[:HEAD_ROWS], y[:HEAD_ROWS], hidden=[], memory=0)[1]


def head_log_loss() -> float:
    """Over that of logistic regression, whose penalty is chosen by cross-validation."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    x, y = embeddings()
    train, test = (x[:HEAD_ROWS], y[:HEAD_ROWS]), (x[HEAD_ROWS:], y[HEAD_ROWS:])
    grid = {"C": [0.01, 0.03, 0.1, 0.3, 1, 3]}
    batch = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss", cv=3).fit(*train)
    return _one_pass(*train, hidden=[])[0].predict(test[0]).log_prob(test[1]).mean().item() / batch.score(*test)


def _one_pass(x: Any, y: Any, **settings: Any) -> tuple[Any, float]:
    model = new_model(likelihood="categorical", **settings).to(device())
    model.prepare(x, y)
    model.condition(x[:1], y[:1])  # Loads the sample set.
    return model, timed(lambda: model.update(x, y)) / len(y)


def regressor(rows: int, units: int, epochs: int) -> float:
    from pgf_lightning import PGFRegressor

    x, y = synthetic(rows)
    x = x[:, :7]  # The estimators add an input that marks missing cells.
    PGFRegressor().fit(x[:20], y[:20])
    model = PGFRegressor(hidden=[units], max_epochs=epochs, additive=False, memory=0)
    return timed(lambda: model.fit(x, y), 1 + 2 * (units < 100)) / (epochs * rows)


def costly_table(name: str) -> float:
    """The estimators as they come, on tables that are large in one way."""
    import numpy as np
    import pandas as pd

    from pgf_lightning import PGFClassifier, PGFRegressor

    random = np.random.default_rng(0)
    if name == "classes":
        labels = random.integers(100, size=5000)
        x = 2 * random.normal(size=(100, 10))[labels] + random.normal(size=(5000, 10))
        return timed(lambda: PGFClassifier().fit(x, labels))
    if name == "levels":
        codes = random.integers(30, size=(5000, 500))
        x = pd.DataFrame(np.array([f"level {code}" for code in range(30)], object)[codes])
        y = random.normal(size=30)[codes[:, :5]].sum(1) + random.normal(size=5000)
    else:
        x = random.normal(size=(1_000_000, 10))
        y = np.sin(x[:, 0]) * x[:, 1] + 0.1 * random.normal(size=len(x))
    return timed(lambda: PGFRegressor().fit(x, y))


def classifier() -> float:
    from pgf_lightning import PGFClassifier

    x, y = synthetic(1000)
    x = x[:, :7]
    PGFClassifier().fit(x[:20], y[:20] > 0)
    return timed(lambda: PGFClassifier(max_epochs=5, additive=False, memory=0).fit(x, y > 0)) / 5000


def predict(subspace: str, rows: int) -> float:
    import torch

    data = uci()
    model, x = trained(data, subspace=subspace), data.splits.train.x[torch.randint(927, (rows,))]
    return timed(lambda: model.predict(x).interval(0.9), 51 if rows == 1 else 1) / rows


def table_reading(rows: int) -> float:
    from pgf_lightning.datamodules import TableDataModule

    path = write_table(rows)
    return timed(lambda: TableDataModule(path).splits) / rows


def table_fit(rows: int) -> float:
    from pgf_lightning.datamodules import TableDataModule

    def fit(rows: int) -> float:
        path = write_table(rows)
        return timed(lambda: trained(TableDataModule(path, test_fraction=0), subspace="outputs")) / rows

    fit(1000)
    return fit(rows)


def look_ahead(rows: int, by_conditioning: bool = False) -> float:
    from pgf_lightning.datamodules import MoonsDataModule

    data = MoonsDataModule(num_train=30, num_test=rows)
    model, context = trained(data, hidden=[10, 10], likelihood="bernoulli", subspace="outputs"), data.splits.test.x
    if not by_conditioning:
        return timed(lambda: model.query(context, 1 if rows <= 1000 else 5), 9 if rows <= 1000 else 1)

    def condition_and_score(row: Any) -> float:
        start = time.perf_counter()
        for label in (0, 1):
            model.condition(row, [label]).predict(context).probs.mean().item()
        return time.perf_counter() - start

    return rows * statistics.fmean(map(condition_and_score, context[:100].split(1)))  # A sample stands for all.


def lcd(dimension: int, count: int) -> float:
    from pgf_lightning.filter.sampling.lcd import lcd_samples

    return timed(lambda: lcd_samples(dimension, count))


def checkpoint(units: int) -> float:
    from pgf_lightning import ProgressiveNet

    model = ProgressiveNet(hidden=[units], subspace="outputs")
    model.prepare(*synthetic(100))
    return timed(lambda: (model.save("model.ckpt"), ProgressiveNet.load_from_checkpoint("model.ckpt")), 3)


def command(line: str) -> float:
    arguments = [sys.executable, "-m", "pgf_lightning.cli", *line.split()]
    return timed(lambda: subprocess.run(arguments, capture_output=True, check=True), 3)


def predict_command(rows: int) -> float:
    from pgf_lightning.datamodules import TableDataModule

    trained(TableDataModule(write_table(1000)), subspace="outputs").save("model.ckpt")
    return command(f"predict --ckpt_path model.ckpt --data.path {write_table(rows)}")
