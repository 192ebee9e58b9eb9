"""Active learning against random labels, and the context objective against the standard one."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback
from matplotlib.figure import Figure
from pgf_lightning.datamodules import (
    ArrayDataModule,
    ContextDataModule,
    MoonsDataModule,
    SimulatedActiveDataModule,
    UCIDataModule,
)
from sklearn.datasets import load_digits

from pgf_lightning import ProgressiveNet, TwoPartNet
from pgf_lightning.likelihoods import Categorical

from .figures import draw_curve
from .methods import config, quiet_trainer
from .runner import Runner, spread, table, values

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


def _contexts(name: str, seed: int) -> ContextDataModule:
    """400 contexts of 20 rows: 300 to train on, and then 50 for validation and 50 for the test."""
    random, contexts = np.random.RandomState(seed), np.repeat(np.arange(400), 20)
    if name == "waves":
        x, (height, phase) = (
            random.uniform(-3, 3, 8000),
            random.uniform([0.5, 0], [2, np.pi], (400, 2))[contexts].T,
        )
        y = height * np.sin(x + phase) + 0.1 * random.normal(size=8000)
    else:  # Three digits to a context, of which only the top half is seen. Held-out contexts have images of their own.
        images, labels = load_digits(return_X_y=True)
        parts, rows = np.split(random.permutation(len(labels)), [1200, 1500]), []
        for context in range(400):
            part = parts[(context >= 300) + (context >= 350)]
            rows += random.choice(
                part[np.isin(labels[part], random.choice(10, 3, replace=False))], 20, replace=False
            ).tolist()
        x, y = images[rows, :32], labels[rows]
    return ContextDataModule(x, y, contexts, val_fraction=0.125, test_fraction=0.125, shuffle=False, seed=seed)


def objective_run(name: str, objective: str, dropconnect: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    sizes, likelihood = ([1, 40, 40, 1], "gaussian") if name == "waves" else ([32, 40, 10], "categorical")
    model, data = (
        TwoPartNet(sizes, likelihood=likelihood, objective=objective, dropconnect=dropconnect),
        _contexts(name, seed),
    )
    trainer = quiet_trainer(max_epochs=20, check_val_every_n_epoch=100)
    trainer.fit(model, datamodule=data)
    return trainer.validate(model, data, verbose=False)[0] | trainer.test(model, data, verbose=False)[0]


def objectives(runner: Runner) -> str:
    """The context objective against the standard one"""
    cases, grid = (
        [(name, objective) for name in ("waves", "digits") for objective in ("standard", "context")],
        [0.1] if runner.quick else [0.01, 0.1, 1.0],
    )
    trials = runner.map(objective_run, {(*case, alpha): [0] for case in cases for alpha in grid})
    chosen = [
        (*case, min(grid, key=lambda alpha: values(trials[*case, alpha], "val_online/nll").mean())) for case in cases
    ]
    rows = []
    for (name, objective, alpha), runs in runner.map(objective_run, dict.fromkeys(chosen, runner.repeats(5))).items():
        metric = "rmse" if name == "waves" else "accuracy"
        cells = (
            spread(runs, f"test_{posterior}/{score}") for posterior in ("online", "batch") for score in (metric, "nll")
        )
        rows.append([f"{name}, {metric}", f"`{objective}`", alpha, *cells])
    return table(["", "Objective", "α", "After the update", "NLL", "Batch posterior", "NLL"], rows)
