"""Some rows of a table, with their cells as they were given."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


def key(text: object) -> str:
    """Names and categories match whatever their case, spacing and Unicode form."""
    if isinstance(text, float) and text.is_integer():
        text = int(text)
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def name_key(name: object) -> str:
    """Names also match whether their words are joined by spaces, by underscores or not at all."""
    return key(name).replace(" ", "").replace("_", "")


def listed(values: Any) -> list[Any]:
    """None, one value or several, as a list of plain values."""
    several = [] if values is None else [values] if np.ndim(values) == 0 else values
    return [value.item() if isinstance(value, np.generic) else value for value in several]


class Chunk(NamedTuple):
    names: list[str]
    columns: list[np.ndarray]  # Each holds numbers, datetime64 values or objects such as text.
    places: np.ndarray  # Each row's number, for messages.
    unit: str = "row"  # What those numbers count: lines of a file, or rows.
    categorical: frozenset[str] = frozenset()  # The columns that a DataFrame has declared to hold categories.

    @property
    def size(self) -> int:
        return len(self.places)

    def take(self, index: Any) -> Chunk:
        return self._replace(columns=[column[index] for column in self.columns], places=self.places[index])

    def in_order_of(self, names: list[str]) -> Chunk:
        """With these columns. A chunk without a header is taken to have them in that order."""
        if self.is_unnamed and len(self.names) == len(names) and set(self.names) != set(names):
            return self._replace(names=names)
        return self._replace(names=names, columns=[self.columns[index] for index in find_columns(self.names, names)])

    @property
    def is_unnamed(self) -> bool:
        return self.names == [str(index) for index in range(len(self.names))]

    def refuse(self, column: int, row: int, problem: str) -> ValueError:
        cell = self.columns[column][row]
        return ValueError(f"column {self.names[column]!r}, {self.unit} {self.places[row]}: {str(cell)!r} {problem}")

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> Chunk:
        columns = [
            np.concatenate(parts if len({p.dtype.kind for p in parts}) == 1 else [_objects(p) for p in parts])
            for parts in zip(*(chunk.in_order_of(chunks[0].names).columns for chunk in chunks), strict=True)
        ]
        return chunks[0]._replace(columns=columns, places=np.concatenate([chunk.places for chunk in chunks]))


def match_columns(names: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Where `names` has those of the `wanted` that it has. Other spellings count where they can mean only one."""
    exact = {name: index for index, name in enumerate(names)}
    found = {name: exact[name] for name in wanted if name in exact}
    if len(found) < len(wanted):
        rest, spare = Counter(name_key(name) for name in wanted if name not in found), defaultdict(list)
        for name in exact.keys() - found.keys():
            spare[name_key(name)].append(exact[name])
        for name in wanted:
            if name not in found and rest[name_key(name)] == 1 == len(spare[name_key(name)]):
                found[name] = spare[name_key(name)][0]
    return found


def find_columns(names: list[str], wanted: list[str]) -> list[int]:
    return places_of(match_columns(names, wanted), wanted, names)


def places_of(found: dict[str, int], wanted: list[str], names: list[str]) -> list[int]:
    if missing := [name for name in wanted if name not in found]:
        raise ValueError(f"the table lacks the columns {missing}. It has {names}")
    return [found[name] for name in wanted]


def check_names(names: Sequence[str], where: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{where} has two columns named {twice[0]!r}. Rename one")


def frame_chunk(frame: Any, first_row: int = 0) -> Chunk:
    """From a DataFrame, or a 2-D array whose columns are then named 0, 1, 2, …"""
    if isinstance(frame, np.ndarray):
        names = [str(index) for index in range(frame.shape[1])]
        columns = list(frame.T if frame.dtype.kind in "fiu" else frame.T.astype(object))
        declared = frozenset[str]()
    else:
        declared = frozenset(str(name) for name in frame.select_dtypes("category"))
        names, columns = ([str(name) for name in frame.columns], [_cells(series) for _, series in frame.items()])
        check_names(names, "the table")
    return Chunk(names, columns, np.arange(first_row, first_row + len(frame)), categorical=declared)


def _cells(series: pd.Series) -> np.ndarray:
    if series.dtype.kind == "M":
        series = pd.to_datetime(series.astype(object)) if isinstance(series.dtype, pd.ArrowDtype) else series
        return (series.dt.tz_convert(None) if series.dt.tz else series).to_numpy("datetime64[us]")
    if series.dtype.kind == "m":
        return (series / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    if series.dtype.kind in "fiu":
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.to_numpy(float, na_value=np.nan)
    return series.to_numpy(object)


def _objects(column: np.ndarray) -> np.ndarray:
    return pd.Series(column).to_numpy(object)
