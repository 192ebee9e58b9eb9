"""Fetching and reading the UCI regression sets that uci.toml lists."""

import hashlib
import io
import tomllib
import urllib.request
import zipfile
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pgf_lightning._utils.files import atomic_write, cache_dir


class Source(NamedTuple):
    filename: str
    url: str
    sha256: str
    member: str | None = None
    delimiter: str = ","
    inputs: Sequence[int] = (0, -1)
    target: int = -1
    sheet: str | int = 0
    splits: int = 20  # That have been published.


_LISTED = tomllib.loads(Path(__file__).with_name("uci.toml").read_text(encoding="utf-8"))
SOURCES = {name: Source(**fields) for name, fields in _LISTED.items()}
SOURCES["energy_cooling"] = SOURCES["energy"]._replace(target=9)


def load(source: Source, data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and target. With a `data_dir` nothing is downloaded."""
    file = io.BytesIO(_from_cache(source) if data_dir is None else _from_folder(source, data_dir))
    if source.filename.endswith(".csv"):
        table = pd.read_csv(file, sep=source.delimiter)
    elif ".xls" in source.filename:
        table = pd.read_excel(file, source.sheet, engine="calamine")
    else:
        table = pd.DataFrame(np.loadtxt(file))
    values = table.dropna(axis=1, how="all").dropna().to_numpy(np.float64)
    return values[:, slice(*source.inputs)], values[:, source.target]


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
