"""Running many seeds in parallel, each at most once."""

import hashlib
import importlib.util
import logging
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from pgf_lightning._utils.files import atomic_write


class Runner:
    def __init__(self, folder: Path, data_dir: Path | None, workers: int, quick: bool, full: bool) -> None:
        self.folder, self.data_dir, self.quick, self.full = (
            folder / "quick" if quick else folder,
            data_dir,
            quick,
            full,
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        self.uci_dir = data_dir / "uci" if data_dir and (data_dir / "uci").is_dir() else data_dir
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"):
            os.environ[name] = "1"
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), quieten)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def repeats(self, count: int) -> range:
        return range(min(count, 2) if self.quick else count)

    def has(self, package: str) -> bool:
        if not (found := importlib.util.find_spec(package) is not None):
            print(f"Leaving out what needs {package}. Install the `compare` extra to have it.")
        return found

    def map(self, function: Callable[..., Any], cases: dict[tuple, Iterable[int]]) -> dict[tuple, list[Any]]:
        """`function(*case, seed)` for each case and each of its seeds."""
        paths = {case: [(self._path(function, (*case, seed)), seed) for seed in seeds] for case, seeds in cases.items()}
        jobs = [
            self._pool.submit(_run_and_keep, path, function, (*case, seed))
            for case, runs in paths.items()
            for path, seed in runs
            if not path.exists()
        ]
        for job in tqdm(as_completed(jobs), function.__name__, len(jobs), leave=False, disable=not jobs):
            job.result()
        return {case: [pickle.loads(path.read_bytes()) for path, _ in runs] for case, runs in paths.items()}

    def figure(self, name: str, figure: Figure) -> str:
        figure.savefig(self.folder / f"{name}.png", dpi=80)
        return f"![{name}]({name}.png)\n"

    def _path(self, function: Callable[..., Any], arguments: tuple) -> Path:
        digest = hashlib.sha256(repr([a for a in arguments if not isinstance(a, Path)]).encode()).hexdigest()
        return self.folder / "runs" / f"{function.__name__}-{digest[:16]}.pickle"


def quieten() -> None:
    import lightning  # noqa: F401 (it sets its loggers' levels as it loads)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def _run_and_keep(path: Path, function: Callable[..., Any], arguments: tuple) -> None:
    result = function(*arguments)
    with atomic_write(path) as file:
        pickle.dump(result, file)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def values(runs: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([run[name] for run in runs])


def mean(runs: list[dict[str, Any]], name: str, form: str = "#.3g") -> str:
    return format(values(runs, name).mean(), form).rstrip(".")


def spread(runs: list[dict[str, Any]], name: str) -> str:
    """The mean and the standard deviation over runs."""
    return mean(runs, name) + (f" ± {values(runs, name).std(ddof=1):.2g}" if len(runs) > 1 else "")
