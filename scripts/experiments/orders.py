"""Whether the order of a stream matters."""

from pathlib import Path

import numpy as np

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import uci_files

from .methods import score
from .runner import Runner, mean, table

SETS, ORDERS = ("yacht", "energy", "concrete"), ("Shuffled", "The file's own order", "Sorted by target")
# The settings, and the number of splits.
METHODS = {
    "`outputs`": ({"subspace": "outputs"}, 20),
    "`outputs`, `memory=0`": ({"subspace": "outputs", "memory": 0}, 20),
    "Default": ({}, 4),
}


def order_run(folder: Path | None, name: str, method: str, order: str, split: int) -> dict[str, float]:
    x, y = uci_files.load(uci_files.SOURCES[name], folder)
    random = np.random.RandomState(1)  # The standard splits.
    train, test = np.split([random.permutation(len(y)) for _ in range(split + 1)][-1], [round(0.9 * len(y))])
    train = dict(zip(ORDERS, (train, np.sort(train), train[y[train].argsort(kind="stable")]), strict=True))[order]
    model = ProgressiveNet(hidden=[50], seed=split, **METHODS[method][0])
    model.update(x[train], y[train])
    return score(model, *model.learner.checked(x[test], y[test]))


def orders(runner: Runner) -> str:
    """One stream of each small UCI set, in three orders"""
    methods = list(METHODS)[:2] if runner.quick else list(METHODS)
    cases = [(runner.uci_dir, name, method, order) for method in reversed(methods) for name in SETS for order in ORDERS]
    results = runner.map(order_run, {case: runner.repeats(METHODS[case[2]][1]) for case in cases})

    def cell(*case: str) -> str:
        runs = results[(runner.uci_dir, *case)]
        return f"{mean(runs, 'rmse')}, {mean(runs, 'coverage_90', '.0%')}"

    rows = [[name, method, *(cell(name, method, order) for order in ORDERS)] for method in methods for name in SETS]
    return table(["RMSE, coverage", "Settings", *ORDERS], rows)
