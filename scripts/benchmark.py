"""Time and peak memory of each interface, beside its peers and against the targets. See docs/speed.md.

Each case runs in a process of its own. Run it on an idle machine. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.targets import CASES, CLOSE, RELEASE, TARGETS
from tqdm import tqdm

ROUNDS = 3


def unpack_release(folder: Path) -> Path | None:
    """The package as it was at `RELEASE`, if this is a git checkout."""
    if not shutil.which("git"):
        return None
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True, check=False
    )
    if archive.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for name in ("datamodules", "configs"):
        (folder / name).rename(folder / "pgf_lightning" / name)
    return folder


def measure(name: str, release: Path | None) -> tuple[float, float]:
    """Seconds, and gigabytes of main memory."""
    _, function, *arguments = CASES[name]
    if RELEASE in name:
        if release is None:
            raise ModuleNotFoundError(f"No commit {RELEASE} in this checkout")
        sys.path.insert(0, str(release))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        seconds = function(*arguments)
    # Of a command, it is the command's own memory that counts.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if "`pgf" in name else resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1e-9 if sys.platform == "darwin" else 1024e-9)


def rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--data_dir", type=os.path.abspath, help="holds the UCI files. By default they are downloaded")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    os.environ.update(PGF_BENCHMARK_DEVICE=options.device, PGF_BENCHMARK_DATA=options.data_dir or "")

    names = [name for name in CASES if not options.only or any(word in name for word in options.only)]
    seconds, memory, absent, missed = {}, {}, {}, False
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(Path(folder))
        # Other work on a machine only ever slows a case. So those with close ratios take turns, and their best counts.
        for name in tqdm([name for name in names if name in CLOSE] * (ROUNDS - 1) + names, leave=False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    elapsed, memory[name] = pool.submit(measure, name, release).result()
                    seconds[name] = min(elapsed, seconds.get(name, elapsed))
                except ModuleNotFoundError as error:
                    absent[name] = error.msg
    print("| Case | Milliseconds | For each | Peak GB |\n| --- | --- | --- | --- |")
    for name in names:
        if name in absent:
            print(f"| {name} | {absent[name]} | | |")
        else:
            print(f"| {name} | {rounded(1000 * seconds[name])} | {CASES[name][0]} | {memory[name]:.2f} |")
    print("\n| Target | Measured | Bound | Met |\n| --- | --- | --- | --- |")
    for name, figure, sign, bound in TARGETS:
        with contextlib.suppress(KeyError):  # Its cases were not run.
            value = figure(seconds, memory)
            met = value >= bound if sign == "≥" else value <= bound
            missed |= not met
            print(f"| {name} | {rounded(value)} | {sign} {bound:,} | {'yes' if met else '**no**'} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
