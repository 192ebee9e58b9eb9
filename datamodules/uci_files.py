"""The eight UCI regression sets: where they come from, and how each is read."""

import hashlib
import io
import urllib.request
import zipfile
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgf_lightning._utils.files import atomic_write, cache_dir

_ARCHIVE = "https://archive.ics.uci.edu/static/public/"


def _read(reader: str, content: io.BytesIO, **options: Any) -> np.ndarray:
    import pandas as pd  # Slow to load, and most runs never need it.

    return getattr(pd, reader)(content, **options).dropna(axis=1, how="all").dropna().to_numpy(np.float64)


_excel = partial(_read, "read_excel", engine="calamine")
_csv = partial(_read, "read_csv")


class Source(NamedTuple):
    filename: str
    url: str
    member: str | None  # The file's name inside the zip archive, if it comes in one.
    sha256: str  # Of the file. Archives get repacked, so theirs would not last.
    read: Callable[[io.BytesIO], np.ndarray]
    inputs: slice = slice(-1)
    target: int = -1


SOURCES = {
    "concrete": Source(
        "Concrete_Data.xls",
        _ARCHIVE + "165/concrete+compressive+strength.zip",
        "Concrete_Data.xls",
        "710076c66b9ca3f8050e7942f3dcbdbe04013534daeb0077ffd3079a52d8e0c4",
        _excel,
    ),
    "energy": Source(
        "ENB2012_data.xlsx",
        _ARCHIVE + "242/energy+efficiency.zip",
        "ENB2012_data.xlsx",
        "0089fcffc1415e41e2ff63730cca5280efe54fc43d722dfde1b0aaa808e35dc4",
        _excel,
        inputs=slice(8),
        target=8,
    ),
    "kin8nm": Source(
        "dataset_2175_kin8nm.csv",
        "https://www.openml.org/data/get_csv/3626/dataset_2175_kin8nm.arff",
        None,
        "7b9bf0301ac936d88122557a151e1ba8f1ebc278fcf46d9f3c6d462debdbc8ad",
        _csv,
    ),
    "naval": Source(
        "naval_data.txt",
        _ARCHIVE + "316/condition+based+maintenance+of+naval+propulsion+plants.zip",
        "UCI CBM Dataset/data.txt",
        "de0ea69da1efaab8b9655ffed828547d10dd68c1fb8c6e0163e6a988def393a6",
        np.loadtxt,
        inputs=slice(16),
        target=16,
    ),
    "power": Source(
        "Folds5x2_pp.xlsx",
        _ARCHIVE + "294/combined+cycle+power+plant.zip",
        "CCPP/Folds5x2_pp.xlsx",
        "ccd490981db2a2f079963b3d9f0aea30d9d338900a0285428dfc6385396f4651",
        _excel,
    ),
    "protein": Source(
        "CASP.csv",
        _ARCHIVE + "265/physicochemical+properties+of+protein+tertiary+structure.zip",
        "CASP.csv",
        "4277cfcb4e91a181746cbc654f001b57951c9e6a80f4f795fdb5c807e0848f40",
        _csv,
        inputs=slice(1, None),
        target=0,
    ),
    "wine": Source(
        "winequality-red.csv",
        _ARCHIVE + "186/wine+quality.zip",
        "winequality-red.csv",
        "4a402cf041b025d4566d954c3b9ba8635a3a8a01e039005d97d6a710278cf05e",
        partial(_csv, sep=";"),
    ),
    "yacht": Source(
        "yacht_hydrodynamics.data",
        _ARCHIVE + "243/yacht+hydrodynamics.zip",
        "yacht_hydrodynamics.data",
        "00dfecc0fc01ddd4c90b558a3ac11b246df8ebcfea130724223475a9a67f0ea1",
        np.loadtxt,
    ),
}
SOURCES["energy_cooling"] = SOURCES["energy"]._replace(target=9)


def load(source: Source, data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and target. With a `data_dir` nothing is downloaded."""
    content = _from_cache(source) if data_dir is None else _from_folder(source, data_dir)
    table = source.read(io.BytesIO(content))
    return table[:, source.inputs], table[:, source.target]


def _from_folder(source: Source, folder: Path) -> bytes:
    path = folder / source.filename
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Leave data_dir unset to download it")
    return _verified(path.read_bytes(), source, str(path))


def _from_cache(source: Source) -> bytes:
    path = cache_dir() / "uci" / source.filename
    if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == source.sha256:
        return content
    try:
        with urllib.request.urlopen(source.url, timeout=30) as response:
            content = response.read()
        if source.member:
            content = zipfile.ZipFile(io.BytesIO(content)).read(source.member)
    except (OSError, HTTPException, KeyError, zipfile.BadZipFile) as error:
        raise OSError(
            f"cannot download {source.url} ({error}). "
            f"Save {source.member or 'it'} as {source.filename} in a folder, and pass that as data_dir"
        ) from error
    _verified(content, source, source.url)
    with atomic_write(path) as file:
        file.write(content)
    return content


def _verified(content: bytes, source: Source, origin: str) -> bytes:
    if hashlib.sha256(content).hexdigest() != source.sha256:
        raise ValueError(f"{origin} is not the original {source.filename}: its SHA-256 should be {source.sha256}")
    return content
