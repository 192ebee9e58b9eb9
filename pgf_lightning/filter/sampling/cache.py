"""LCD sample sets, built once and kept on disk."""

import warnings
import zipfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from pgf_lightning._utils.files import atomic_write, cache_dir
from pgf_lightning.filter.sampling.lcd import evaluation_budget, lcd_samples

_VERSION = 1  # Raise it when sets that are already cached should no longer be used.


@lru_cache(maxsize=8)
def cached_lcd_samples(dimension: int, count: int) -> Tensor:
    """Runs that need the same set at once wait for one of them to build it."""
    path = cache_dir() / "samples" / f"lcd-v{_VERSION}-{dimension}x{count}.npz"
    if (half := _read(path)) is not None:
        return half
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (half := _read(path)) is not None:
                return half
            half = _build(dimension, count)
            with atomic_write(path) as file:
                np.savez(file, half=half.numpy())  # The archive's checksum catches a damaged file.
            return half
    except OSError as error:
        warnings.warn(
            f"Cannot cache sample sets ({error}). Set PGF_CACHE_DIR to a folder that you can write to.", stacklevel=1
        )
        return _build(dimension, count)


def _read(path: Path) -> Tensor | None:
    try:
        with path.open("rb") as file:
            return torch.from_numpy(np.load(file)["half"])
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return None


def _build(dimension: int, count: int) -> Tensor:
    title = f"Building {count:,} LCD samples in {dimension} dimensions"
    with tqdm(desc=title, total=evaluation_budget(dimension, count), delay=1, leave=False) as bar:
        return lcd_samples(dimension, count, bar.update)
