"""Active learning against random labels, and the context objective against the standard one."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from pgf_lightning import ProgressiveNet, TwoPartNet
from pgf_lightning.datamodules import (
    ArrayDataModule,
    ContextDataModule,
    MoonsDataModule,
    SimulatedActiveDataModule,
    UCIDataModule,
)
from pgf_lightning.likelihoods import Categorical

from .figures import draw_curve
from .methods import config, quiet_trainer
from .runner import Runner, spread, table

# Seeds, labels, labels asked for at once, and the methods.
TASKS = {
    "moons": (20, 100, 1, ["expected", "epig", "bald", "random"]),
    "digits": (4, 100, 10, ["expected", "random"]),
    "concrete": (6, 100, 5, ["expected", "random"]),
    "energy": (6, 100, 5, ["expected", "random"]),
}
CHECK_EVERY = 10


def curve_run(name: str, method: str, folder: Path | None, seed: int) -> list[float]:
    (_, budget, at_once, _), settings, curve = TASKS[name], {"subspace": "outputs"}, []
    if name == "moons":
        source, settings = MoonsDataModule(num_train=300, num_test=1000, seed=seed), config("active")["model"]
    elif name == "digits":
        x, y = load_digits(return_X_y=True)
        rows = np.random.RandomState(seed).permutation(len(x))[:600]
        source, settings = (
            ArrayDataModule(x[rows], y[rows], test_fraction=0.5),
            settings | {"hidden": [8], "likelihood": Categorical(10)},
        )
    else:
        source = UCIDataModule(name, seed, folder, test_fraction=0.5)

    class Record(Callback):
        def on_validation_end(self, trainer: Any, model: Any) -> None:
            curve.append(
                trainer.callback_metrics["val/accuracy" if model.task == "classification" else "val/rmse"].item()
            )

    first_rows = 4 if name == "moons" else 10
    data = SimulatedActiveDataModule(
        source, budget=budget, rows_per_query=at_once, first_rows=first_rows, method=method, seed=seed
    )
    quiet_trainer(val_check_interval=CHECK_EVERY, callbacks=[Record()]).fit(
        ProgressiveNet(**settings, seed=seed), datamodule=data
    )
    return curve


def curves(runner: Runner) -> str:
    """Chosen labels against random ones"""
    tasks = {"moons": TASKS["moons"]} if runner.quick else TASKS
    cases = {
        (name, method, runner.uci_dir): runner.repeats(seeds)
        for name, (seeds, _, _, methods) in tasks.items()
        for method in methods
    }
    results = {case[:2]: np.array(runs) for case, runs in runner.map(curve_run, cases).items()}
    figure, rows = Figure(figsize=(3 * len(tasks), 3.2), layout="constrained"), []
    for axes, (name, (_, budget, _, methods)) in zip(
        figure.subplots(1, len(tasks), squeeze=False)[0], tasks.items(), strict=True
    ):
        metric = "Accuracy" if name in ("moons", "digits") else "RMSE"
        for method in sorted(methods, key=["expected", "random", "epig", "bald"].index):
            runs = results[name, method]
            draw_curve(axes, range(CHECK_EVERY, budget + 1, CHECK_EVERY), runs.T, method)
            cells = (
                format(runs[:, labels // CHECK_EVERY - 1].mean(), ".1%" if metric == "Accuracy" else ".2f")
                for labels in (20, 50, 100)
            )
            rows.append([name, metric, f"`{method}`", len(runs), *cells])
        axes.set(title=name, xlabel="Labels", ylabel=metric)
    figure.axes[0].legend(frameon=False)
    return runner.figure("active", figure) + "\n" + table(["", "", "Method", "Seeds", "20 labels", "50", "100"], rows)


# How many of a digit's 64 pixels are seen. The fewer, the more its context tells.
CONTEXT_TASKS = {"waves": 0, "digits, top quarter": 16, "digits, top half": 32}


def _contexts(name: str, seed: int) -> ContextDataModule:
    """400 contexts: 300 to train on, and then 50 for validation and 50 for the test."""
    random, size = np.random.RandomState(seed), 20 if name == "waves" else 25
    contexts = np.repeat(np.arange(400), size)
    if name == "waves":
        x = random.uniform(-3, 3, len(contexts))
        height, phase = random.uniform([0.5, 0], [2, np.pi], (400, 2))[contexts].T
        y = height * np.sin(x + phase) + 0.1 * random.normal(size=len(x))
    else:  # Three digits to a context. Held-out contexts have images of their own.
        images, labels = load_digits(return_X_y=True)
        parts, rows = np.split(random.permutation(len(labels)), [1200, 1500]), []
        for context in range(400):
            part = parts[(context >= 300) + (context >= 350)]
            candidates = part[np.isin(labels[part], random.choice(10, 3, replace=False))]
            rows += random.choice(candidates, size, replace=False).tolist()
        x, y = images[rows, : CONTEXT_TASKS[name]], labels[rows]
    return ContextDataModule(
        x, y, contexts, train_rows=size - 15, val_fraction=0.125, test_fraction=0.125, shuffle=False, seed=seed
    )


def objective_run(name: str, objective: str, alpha: float, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    sizes, kind = ([1, 40, 40, 1], "gaussian") if name == "waves" else ([CONTEXT_TASKS[name], 40, 10], "categorical")
    model = TwoPartNet(sizes, likelihood=kind, objective=objective, dropconnect=alpha, learning_rate=rate)
    data, trainer = _contexts(name, seed), quiet_trainer(max_epochs=30, check_val_every_n_epoch=100)
    trainer.fit(model, datamodule=data)
    return trainer.validate(model, data, verbose=False)[0] | trainer.test(model, data, verbose=False)[0]


def objectives(runner: Runner) -> str:
    """The context objective against the standard one"""
    cases = list(product(CONTEXT_TASKS, ["standard", "context"]))
    grid = [(0.1, 0.1)] if runner.quick else list(product([0.03, 0.1, 0.4], [0.02, 0.1]))
    trials = runner.map(objective_run, {(*case, *setting): [0] for case in cases for setting in grid})
    chosen = [(*case, *min(grid, key=lambda setting: trials[*case, *setting][0]["val_online/nll"])) for case in cases]
    rows = []
    for (name, objective, *_), runs in runner.map(objective_run, dict.fromkeys(chosen, runner.repeats(5))).items():
        metric = "rmse" if name == "waves" else "accuracy"
        cells = (spread(runs, f"test_{when}/{score}") for when in ("online", "batch") for score in (metric, "nll"))
        rows.append([name, f"`{objective}`", "RMSE" if name == "waves" else "Accuracy", *cells])
    return table(["", "Objective", "Metric", "After the update", "NLL", "Batch posterior", "NLL"], rows)
