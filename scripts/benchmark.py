"""Time and peak memory of each interface, against the targets in docs/speed.md.

Each case runs in a process of its own. Run it on an idle machine. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

STEPS_PER_ROW = 1.7  # What the authors' code takes on concrete.


def timed(action: Callable[[], object], repeats: int = 1) -> float:
    """The median, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def concrete(data_dir: str | None) -> Any:
    from pgf_lightning.datamodules import UCIDataModule

    data = UCIDataModule("concrete", 0, data_dir)
    _ = data.splits
    return data


def trained(data: Any, epochs: int = 1, **settings: Any) -> Any:
    """With the default callbacks, progress bar and checkpoint, and TensorBoard."""
    from lightning import Trainer

    from pgf_lightning import ProgressiveNet

    model = ProgressiveNet(**settings)
    Trainer(max_epochs=epochs, accelerator=os.environ["PGF_ACCELERATOR"], devices=1).fit(model, datamodule=data)
    return model


def algorithm1(data_dir: str | None) -> float:
    import torch

    from pgf_lightning.baselines import Algorithm1

    plain, x = Algorithm1(samples=torch.randn(25_000, 501)), torch.randn(8)
    plain.start(8)
    plain.step(x, 0.5, 1.0)
    return STEPS_PER_ROW * timed(lambda: plain.step(x, 0.5, 1.0), 9)


def trainer_fit(data_dir: str | None, subspace: str, epochs: int = 1) -> float:
    data = concrete(data_dir)
    trained(data, subspace=subspace)  # Loads what is loaded once: the sample set, and TensorBoard's modules.
    return timed(lambda: trained(data, epochs, subspace=subspace), 3 if epochs == 1 else 1) / (927 * epochs)


def update(data_dir: str | None, subspace: str, rows: int) -> float:
    from pgf_lightning import ProgressiveNet

    (x, y), model = concrete(data_dir).splits.train, ProgressiveNet(subspace=subspace)
    model.prepare(x, y)
    return timed(lambda: [model.update(*batch) for batch in zip(x.split(rows), y.split(rows), strict=True)]) / len(x)


def regressor(data_dir: str | None) -> float:
    from pgf_lightning import PGFRegressor

    x, y = (part.numpy() for part in concrete(data_dir).splits.train)
    return timed(lambda: PGFRegressor().fit(x, y)) / (10 * len(x))


def predict(data_dir: str | None, subspace: str, rows: int) -> float:
    import torch

    data = concrete(data_dir)
    model, x = trained(data, subspace=subspace), data.splits.train.x[torch.randint(927, (rows,))]
    return timed(lambda: model.predict(x).interval(0.9), 51 if rows == 1 else 1) / rows


def table_fit(data_dir: str | None, rows: int) -> float:
    import numpy as np
    from pgf_lightning.datamodules import TableDataModule

    def fit(rows: int) -> float:
        random = np.random.default_rng(0)
        with open("table.csv", "w") as file:  # noqa: PTH123
            file.write("a,b,c,d,e,f,g,h,y\n")
            for _ in range(rows // 1000):
                x = random.normal(size=(1000, 8))
                np.savetxt(file, np.c_[x, np.sin(x[:, 0]) * x[:, 1] + 0.1 * random.normal(size=1000)], "%.5f", ",")
        return timed(lambda: trained(TableDataModule("table.csv", test_fraction=0), subspace="outputs")) / rows

    fit(1000)
    return fit(rows)


def look_ahead(data_dir: str | None, rows: int, by_conditioning: bool = False) -> float:
    from pgf_lightning.datamodules import MoonsDataModule

    data = MoonsDataModule(num_train=30, num_test=rows)
    model, context = trained(data, hidden=[10, 10], likelihood="bernoulli", subspace="outputs"), data.splits.test.x
    if not by_conditioning:
        return timed(lambda: model.query(context, 1 if rows <= 1000 else 5), 3 if rows <= 1000 else 1)
    # Some candidates are timed, each with both labels, and all are counted.
    return rows * timed(lambda: [model.condition(context[:1], [label]).predict(context) for label in (0, 1)], 25)


def lcd(data_dir: str | None) -> float:
    from pgf_lightning.filter.lcd import lcd_samples

    return timed(lambda: lcd_samples(101, 2048))


def command_help(data_dir: str | None) -> float:
    return timed(lambda: subprocess.run([sys.executable, "-m", "pgf_lightning.cli", "--help"], capture_output=True), 3)


PLAIN, DEFAULT, OUTPUTS = "Algorithm 1, written plainly", "`Trainer.fit`, default", "`Trainer.fit`, `outputs`"
SHORT, LONG = "A CSV file of 20,000 rows, one pass", "A CSV file of 200,000 rows, one pass"
MILLION, MILLION_OUTPUTS = "`predict`, 1,000,000 rows, default", "`predict`, 1,000,000 rows, `outputs`"
QUERY, BRUTE, WIDE = "`query`, 1,000 rows", "Conditioning on each of them", "`query`, 5 of 50,000 rows"
CASES: dict[str, tuple[Any, ...]] = {
    PLAIN: ("row", algorithm1),
    DEFAULT: ("row", trainer_fit, "auto"),
    OUTPUTS: ("row", trainer_fit, "outputs"),
    "`Trainer.fit`, `outputs`, 10 epochs": ("row and epoch", trainer_fit, "outputs", 10),
    "`update`, one row at a time, `outputs`": ("row", update, "outputs", 1),
    "`update`, all rows at once, `outputs`": ("row", update, "outputs", 927),
    "`PGFRegressor.fit`": ("row and epoch", regressor),
    SHORT: ("row", table_fit, 20_000),
    LONG: ("row", table_fit, 200_000),
    "`predict`, one row, default": ("call", predict, "auto", 1),
    "`predict`, one row, `outputs`": ("call", predict, "outputs", 1),
    MILLION: ("row", predict, "auto", 1_000_000),
    MILLION_OUTPUTS: ("row", predict, "outputs", 1_000_000),
    QUERY: ("call", look_ahead, 1000),
    BRUTE: ("call", look_ahead, 1000, True),
    WIDE: ("call", look_ahead, 50_000),
    "Building the default LCD set": ("call", lcd),
    "`pgf --help`": ("call", command_help),
}

# The name, the figure from seconds t and gigabytes m, and its bound.
TARGETS: list[tuple[str, Callable[[Any, Any], float], str, float]] = [
    ("Default, times faster than Algorithm 1", lambda t, m: t[PLAIN] / t[DEFAULT], "≥", 100),
    ("`outputs`, times faster than Algorithm 1", lambda t, m: t[PLAIN] / t[OUTPUTS], "≥", 600),
    ("Default fit, GB", lambda t, m: m[DEFAULT], "≤", 1),
    ("Time for a row, 200,000 rows over 20,000", lambda t, m: t[LONG] / t[SHORT], "≤", 1.2),
    ("Memory, 200,000 rows over 20,000", lambda t, m: m[LONG] / m[SHORT], "≤", 1.2),
    ("Predicting 1,000,000 rows, GB", lambda t, m: max(m[MILLION], m[MILLION_OUTPUTS]), "≤", 1.5),
    ("Scoring 1,000 rows, seconds", lambda t, m: t[QUERY], "≤", 1),
    ("Scoring, times faster than conditioning", lambda t, m: t[BRUTE] / t[QUERY], "≥", 100),
    ("A query of 50,000 rows, GB", lambda t, m: m[WIDE], "≤", 2),
]


def measure(name: str, data_dir: str | None) -> tuple[float, float]:
    _, function, *arguments = CASES[name]
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        seconds = function(data_dir, *arguments)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--data_dir", type=os.path.abspath, help="holds Concrete_Data.xls. By default it is downloaded")
    parser.add_argument("--accelerator", default="cpu", help="for the cases that use a Trainer")
    options = parser.parse_args()
    os.environ["PGF_ACCELERATOR"] = options.accelerator

    seconds, memory, missed = {}, {}, False
    print("| Case | Milliseconds | For each | Peak GB |\n| --- | --- | --- | --- |")
    for name in (name for name in CASES if not options.only or any(word in name for word in options.only)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[name], memory[name] = pool.submit(measure, name, options.data_dir).result()
        print(
            f"| {name} | {float(f'{1000 * seconds[name]:.3g}'):,g} | {CASES[name][0]} | {memory[name]:.2f} |",
            flush=True,
        )
    print("\n| Target | Measured | Bound | Met |\n| --- | --- | --- | --- |")
    for name, figure, sign, bound in TARGETS:
        with contextlib.suppress(KeyError):  # Its cases were not run.
            value = figure(seconds, memory)
            met = value >= bound if sign == "≥" else value <= bound
            missed |= not met
            print(f"| {name} | {value:.3g} | {sign} {bound} | {'yes' if met else 'NO'} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
