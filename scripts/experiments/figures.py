"""The paper's figures 2 to 6."""

from typing import Any

import numpy as np
import torch
from baselines import Algorithm1
from lightning import Callback
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks.plots import decision_surface
from pgf_lightning.datamodules import CubicDataModule, MoonsDataModule
from pgf_lightning.filter.sampling.cache import cached_lcd_samples
from pgf_lightning.linalg import random_samples
from pgf_lightning.metrics import UCE

from .methods import LABELS, config, fit, quiet_trainer, score
from .runner import Runner, mean, spread, table, values

TEST_ROWS = 2000  # The paper's 160 would add more noise than the methods differ by.
GRID = np.linspace(-6, 6, 200)


def cubic_run(method: str, rows: int, seed: int) -> dict[str, Any]:
    data = CubicDataModule(num_train=rows, num_test=TEST_ROWS, seed=seed)
    model, seconds = fit(method, data, seed, hidden=[100], **({"noise_variance": 9.0} if method == "paper" else {}))
    (x, y), band = data.splits.test, model.predict(GRID)
    return score(model, x, y) | {
        "input_uce": UCE(3, "input")(model.predict(x), y, x).item(),
        "seconds": seconds,
        "band": torch.stack([band.mean, *band.interval(0.95)]).numpy(),
    }


def _cubic(runner: Runner, name: str, rows: int, seeds: int) -> str:
    methods = {"default": seeds, "passes": seeds, "kbnn": seeds}
    if runner.has("numpyro"):
        methods["short_nuts" if runner.quick else "nuts"] = seeds if runner.full else 2
    results = runner.map(
        cubic_run, {(method, rows): runner.repeats(count) for method, count in reversed(methods.items())}
    )
    figure = Figure(figsize=(3 * len(methods), 3.2), layout="constrained")
    train = CubicDataModule(num_train=rows).splits.train
    for axes, method in zip(figure.subplots(1, len(methods), sharey=True), methods, strict=True):
        center, lower, upper = results[method, rows][0]["band"]
        axes.scatter(*train, s=3, color="black", alpha=0.4, linewidths=0)
        axes.plot(GRID, GRID**3, color="grey", linestyle="--", linewidth=1, label="x³")
        axes.plot(GRID, center, label="mean")
        axes.fill_between(GRID, lower, upper, alpha=0.3, linewidth=0, label="95 % interval")
        axes.set(
            title=LABELS[method],
            ylim=(-150, 150),
            xlabel="x",
        )
    figure.axes[0].legend(frameon=False)
    header = [
        "",
        "Runs",
        "RMSE",
        "NLL",
        "UCE by input",
        "UCE by variance",
        "Inside the 95 % interval",
        "Seconds",
    ]
    lines = [
        [LABELS[method], len(runs), *(spread(runs, metric) for metric in ("rmse", "nll", "input_uce", "uce")),
         mean(runs, "coverage_95", ".1%"), mean(runs, "seconds", ".1f")]
        for (method, _), runs in reversed(results.items())
    ]  # fmt: skip
    return runner.figure(name, figure) + "\n" + table(header, lines)


def cubic(runner: Runner) -> str:
    """Figure 2: the cubic from 640 rows"""
    return _cubic(runner, "fig2", 640, 10)


def scarce_cubic(runner: Runner) -> str:
    """Figure 4: the cubic from 100 rows"""
    return _cubic(runner, "fig4", 100, 10)


def moons_run(method: str, rows: int, seed: int) -> dict[str, float]:
    data = MoonsDataModule(num_train=rows, num_test=5 * TEST_ROWS, seed=seed)
    return score(fit(method, data, seed, **config("moons")["model"])[0], *data.splits.test)


def rotating_run(seed: int) -> dict[str, Any]:
    class Record(Callback):
        def on_validation_end(self, trainer: Any, model: Any) -> None:
            if trainer.global_step >= 1350 and trainer.global_step % 100 == 50:
                accuracies.append(trainer.callback_metrics["val/accuracy"].item())
            if trainer.global_step == 1350 and seed == 0:
                figures.append(decision_surface(model.predict, *(part[:300] for part in data.splits.val)))

    accuracies, figures, settings = [], [], config("moons_rotating")
    data = MoonsDataModule(**settings["data"]["init_args"], seed=seed)
    quiet_trainer(callbacks=[Record()], **settings["trainer"]).fit(
        ProgressiveNet(**settings["model"], seed=seed), datamodule=data
    )
    return {"accuracy": accuracies, "figures": figures}


def moons(runner: Runner) -> str:
    """Figure 3: the moons, still and rotating"""
    (still,) = runner.map(moons_run, {("default", 1350): runner.repeats(30)}).values()
    (turning,) = runner.map(rotating_run, {(): runner.repeats(5)}).values()
    accuracy, figure = values(turning, "accuracy"), Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    draw_curve(axes, 20 * np.arange(11), accuracy.T, None)
    axes.set(xlabel="Rotation in degrees", ylabel="Accuracy after 100 rows")
    rows = [[f"{len(still)} runs of 1,350 rows", mean(still, "accuracy", ".2%")],
            [f"{len(turning)} runs of ten rotations: mean", f"{accuracy[:, 1:].mean():.2%}"],
            ["Worst single rotation of any run", f"{accuracy[:, 1:].min():.2%}"]]  # fmt: skip
    return "\n".join(
        [
            runner.figure("fig3", turning[0]["figures"][0]),
            runner.figure("fig3_rotations", figure),
            table(["", "Accuracy"], rows),
        ]
    )


def scarce_moons(runner: Runner) -> str:
    """Figure 5: the moons' accuracy against the number of rows"""
    sizes, methods = [25, 50, 100, 200, 400], ["default", "passes", "kbnn"]
    results = runner.map(moons_run, {(method, size): runner.repeats(10) for method in methods for size in sizes})
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for method in methods:
        draw_curve(
            axes,
            sizes,
            [values(results[method, size], "accuracy") for size in sizes],
            LABELS[method],
        )
    _log_axis(axes, sizes, "Training rows", "Accuracy")
    rows = [[LABELS[method], *(mean(results[method, size], "accuracy", ".1%") for size in sizes)] for method in methods]
    return runner.figure("fig5", figure) + "\n" + table(["Rows", *sizes], rows)


def samples_run(sampler: str, count: int, seed: int) -> dict[str, float]:
    """The same rows every time, in another order."""
    size = 3 * 20 + 1
    if redraws := sampler == "Random":  # One raw set, used again at every step, compounds its errors and diverges.
        torch.manual_seed(seed)
        samples = torch.randn(count, size)
    else:
        half = cached_lcd_samples(size, count) if sampler == "LCD" else random_samples(size, count, seed)
        samples = torch.cat([half, -half], dim=1).T.float()
    splits = CubicDataModule(num_train=200, num_test=300).splits
    rows = splits.train.take(np.random.RandomState(seed).permutation(200))
    return score(
        Algorithm1(hidden=[20], samples=samples, redraws=redraws, noise=9 / rows.y.var().item()).fit_rows(rows),
        *splits.test,
    )


def sample_sets(runner: Runner) -> str:
    """Figure 6: LCD against random samples"""
    counts, samplers = [128, 256, 512, 1024, 2048, 4096], ["Random", "Whitened random", "LCD"]
    results = runner.map(
        samples_run, {(sampler, count): runner.repeats(30) for count in counts for sampler in samplers}
    )
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for sampler in samplers:
        draw_curve(axes, counts, [values(results[sampler, count], "rmse") for count in counts], sampler)
    _log_axis(axes, counts, "Samples", "RMSE")
    rows = [[sampler, *(spread(results[sampler, count], "rmse") for count in counts)] for sampler in samplers]
    return runner.figure("fig6", figure) + "\n" + table(["RMSE by samples", *counts], rows)


def draw_curve(axes: Axes, x: Any, runs: Any, label: str | None) -> None:
    """The mean of each row of `runs`, within one standard deviation."""
    center, deviation = np.mean(runs, axis=1), np.std(runs, axis=1)
    axes.plot(x, center, marker="o", markersize=3, label=label)
    axes.fill_between(x, center - deviation, center + deviation, alpha=0.2, linewidth=0)


def _log_axis(axes: Axes, ticks: list[int], xlabel: str, ylabel: str) -> None:
    axes.set(xscale="log", xlabel=xlabel, ylabel=ylabel)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend(frameon=False)
