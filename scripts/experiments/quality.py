"""Where users could regret their choice: scarce rows, classes, and noise that is not Gaussian."""

from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pgf_lightning.datamodules import ArrayDataModule, MoonsDataModule

from .methods import LABELS, fit, score
from .runner import Runner, mean, table


def _split(name: str, rows: int, seed: int) -> tuple[np.ndarray, ...]:
    random = np.random.RandomState(seed)
    if name == "Friedman 1":
        x, y = datasets.make_friedman1(rows + 1000, noise=1, random_state=seed)
    elif name == "pure noise":
        x, y = random.normal(size=(rows + 1000, 5)), random.normal(size=rows + 1000)
    else:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    train, test = np.split(random.permutation(len(x)), [rows])
    return x[train], y[train], x[test], y[test]


def small_run(name: str, rows: int, seed: int) -> dict[str, float]:
    x, y, test_x, test_y = _split(name, rows, seed)

    def process(length_scale: Any) -> GaussianProcessRegressor:
        return GaussianProcessRegressor(ConstantKernel() * RBF(length_scale) + WhiteKernel(0.1), normalize_y=True)

    peers = {"ridge": BayesianRidge(), "gp": process(3.0), "ard": process(np.full(x.shape[1], 3.0))}
    errors = {
        name: make_pipeline(StandardScaler(), peer).fit(x, y).predict(test_x) - test_y for name, peer in peers.items()
    }
    ours = score(fit("accurate", ArrayDataModule(x, y, seed=seed), seed)[0], test_x, test_y)
    return ours | {name: np.sqrt(np.mean(error**2)) for name, error in errors.items()}


def small_data(runner: Runner) -> str:
    """Scarce rows, against a linear model and Gaussian processes"""
    cases = [(name, rows) for name in ("diabetes", "Friedman 1", "pure noise") for rows in (30, 100, 350)][:-1]
    results = runner.map(small_run, {case: runner.repeats(10) for case in cases})
    header = [
        "RMSE",
        "Rows",
        "`accurate`",
        "BayesianRidge",
        "GP, one length scale",
        "GP, one for each input",
        "Inside our 90 % interval",
    ]
    rows = [
        [
            *case,
            *(mean(runs, name) for name in ("rmse", "ridge", "gp", "ard")),
            mean(runs, "coverage_90", ".1%"),
        ]
        for case, runs in results.items()
    ]
    return table(header, rows)


def class_run(name: str, rows: int, method: str, seed: int) -> dict[str, float]:
    if name == "moons":
        data = MoonsDataModule(num_train=rows, num_test=2000, seed=seed)
        test = data.splits.test
    else:
        x, y, *test = _split(name, rows, seed)
        data = ArrayDataModule(x, y, seed=seed)
    model, seconds = fit(method, data, seed, likelihood="bernoulli" if name == "moons" else "categorical")
    return score(model, *test) | {"seconds": seconds}


def classes(runner: Runner) -> str:
    """Classification with the default network"""
    cases = {("digits", 1347, "outputs"): runner.repeats(2)}
    cases |= {("moons", 100, method): runner.repeats(10) for method in ("default", "outputs", "passes")}
    rows = [
        [
            name,
            size,
            LABELS[method],
            len(runs),
            mean(runs, "accuracy", ".1%"),
            mean(runs, "nll"),
            mean(runs, "seconds", ".1f"),
        ]
        for (name, size, method), runs in runner.map(class_run, cases).items()
    ]
    return table(["", "Rows", "Settings", "Runs", "Accuracy", "NLL", "Seconds"], rows)


def growing_noise_run(likelihood: str, method: str, seed: int) -> dict[str, float]:
    random = np.random.RandomState(seed)
    x = random.uniform(0, 1, 4000)
    y = np.sin(6 * x) + (0.05 + 0.45 * x) * random.normal(size=4000)
    model, _ = fit(method, ArrayDataModule(x[:1000], y[:1000], seed=seed), seed, likelihood=likelihood)
    thirds = [(np.arange(4000) >= 1000) & ((3 * x).astype(int) == third) for third in range(3)]
    return {str(index): score(model, x[rows], y[rows])["coverage_90"] for index, rows in enumerate(thirds)}


def outlier_run(likelihood: str, share: float, seed: int) -> dict[str, float]:
    x, y, *test = _split("Friedman 1", 1000, seed)
    random = np.random.RandomState(seed + 1)
    y = y + (random.uniform(size=1000) < share) * random.choice([-1, 1], 1000) * random.uniform(3, 20, 1000) * y.std()
    return score(fit("passes", ArrayDataModule(x, y, seed=seed), seed, likelihood=likelihood)[0], *test)


def likelihoods(runner: Runner) -> str:
    """Noise that varies, and outliers"""
    cases = [("heteroscedastic", "default"), ("heteroscedastic", "outputs"), ("gaussian", "outputs")]
    growing = runner.map(growing_noise_run, dict.fromkeys(cases, runner.repeats(4)))
    spoilt = runner.map(
        outlier_run,
        {(name, share): runner.repeats(2) for name in ("student_t", "gaussian") for share in (0, 0.05)},
    )
    return "\n".join(
        [
            table(
                ["Inside the 90 % interval", "Settings", "Quietest third", "Middle third", "Noisiest third"],
                [
                    [name, LABELS[method], *(mean(runs, third, ".1%") for third in "012")]
                    for (name, method), runs in growing.items()
                ],
            ),
            table(
                ["RMSE", "Clean", "5 % outliers"],
                [
                    [name, *(mean(spoilt[name, share], "rmse") for share in (0, 0.05))]
                    for name in ("student_t", "gaussian")
                ],
            ),
        ]
    )
