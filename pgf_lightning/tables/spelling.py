"""How numbers, dates and missing cells are spelt. What could be read in two ways is never guessed."""

import datetime
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pgf_lightning.tables.chunks import Chunk, key, listed

_MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat"])
_BLANK_NUMBERS = frozenset(["none", "-", "–", "—", "."])  # Among categories these could be real values.
_SIGNS = str.maketrans({"−": "-", "–": "-", "’": "'", **dict.fromkeys("$€£¥₹")})
_NUMBER = {
    mark: re.compile(
        rf"[+-]? ?(\d*|[1-9]\d{{0,2}}(([{other} '])\d{{2,3}})*[{other} ']\d{{3}})(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_CLOCK = r"(\d\d?)[:.](\d\d)(?:[:.](\d\d)([.,]\d+)?)? ?([ap]m)?"
_TIME = re.compile(rf"(?=.*:|.*\..*\.){_CLOCK}")
_DATE = re.compile(
    r"(?P<iso>\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d$)|(?P<digits>\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d))(?!\d)"
    r"|(?P<words>([a-z]+,? )?(\d\d?[- .]+[a-z]{3,9}[- .,]+|[a-z]{3,9}\.? \d\d?,? )(\d{4}|\d\d))(?!\d)"
)
_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)


@dataclass(frozen=True)
class Spelling:
    """One table's conventions. None means that it is still open."""

    decimal: str | None = None
    dayfirst: bool | None = None
    na_values: Sequence[str | float] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")

    @classmethod
    def of(cls, decimal: str | None, dayfirst: bool | None, na_values: Any) -> Spelling:
        return cls(decimal, dayfirst, listed(na_values))

    @cached_property
    def _sentinels(self) -> list[float]:
        return [number for value in self.na_values if (number := _number(value, ".")) is not None]

    @cached_property
    def _missing(self) -> frozenset[str]:
        return _MISSING | {key(value) for value in self.na_values}

    def resolved_by(self, chunk: Chunk, columns: Sequence[int], otherwise: Spelling) -> Spelling:
        """Fill in what these columns of numbers or dates prove, and take the rest from `otherwise`."""
        texts = [pd.unique(chunk.columns[column]) for column in columns if chunk.columns[column].dtype == object]
        # One proof for each column is enough. Its other cells must then agree, or are refused.
        marks = {next(filter(None, map(_proven_decimal, cells)), None) for cells in texts} - {None}
        orders = {next((o for o in map(_proven_order, cells) if o is not None), None) for cells in texts} - {None}

        def choose(given: Any, proven: set[Any], fallback: Any) -> Any:
            if given is not None or len(proven) > 1:
                return given
            return proven.pop() if proven else fallback

        return Spelling(
            choose(self.decimal, marks, otherwise.decimal),
            choose(self.dayfirst, orders, otherwise.dayfirst),
            [*dict.fromkeys([*self.na_values, *otherwise.na_values])],
        )

    def categories(self, column: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """For each cell an index into the distinct cells, or −1 if it is missing."""
        codes, cells = pd.factorize(column)
        present = np.array([key(cell) not in self._missing for cell in cells] + [False])
        return np.where(present[codes], np.cumsum(present)[codes] - 1, -1), list(cells[present[:-1]])

    def kind_of(self, cell: Any) -> str | None:
        """What a cell looks like: a number, date, time or text. None if it could be several of those."""
        if isinstance(cell, datetime.date | np.datetime64):
            return "date"
        if _number(cell, ".") is not None or _number(cell, ",") is not None:
            return "number"
        is_date, is_time = (_date(cell, True) is not None or _date(cell, False) is not None, _time(cell) is not None)
        if is_date or is_time:
            return None if is_date and is_time else "date" if is_date else "time"
        return None if key(cell) in _BLANK_NUMBERS else "text"

    def read(self, chunk: Chunk, column: int, kind: str) -> np.ndarray:
        """A column of numbers, of dates as days since 1970, or of times as shares of a day. NaN is missing."""
        cells = chunk.columns[column]
        if kind == "date" and cells.dtype.kind == "M":
            return (cells - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        values = self._plain_numbers(cells) if kind == "number" else None
        if values is None:
            codes, distinct = self.categories(cells)
            parsed = np.full(len(distinct) + 1, np.nan)
            for index, cell in enumerate(distinct):
                try:
                    parsed[index] = self._read_cell(cell, kind)
                except ValueError as error:
                    raise chunk.refuse(column, int(np.argmax(codes == index)), str(error)) from None
            values = parsed[codes]
        if (infinite := np.isinf(values)).any():
            raise chunk.refuse(column, int(infinite.argmax()), "is not finite. Correct it, or list it in na_values")
        return np.where(np.isin(values, self._sentinels), np.nan, values) if self._sentinels else values

    def _plain_numbers(self, cells: np.ndarray) -> np.ndarray | None:
        """The fast way, where every cell is a number as Python spells it."""
        if cells.dtype.kind in "fiu" or (cells.dtype == object and self.decimal == "."):
            try:
                return cells.astype(np.float64)
            except TypeError, ValueError:
                pass
        return None

    def _read_cell(self, cell: Any, kind: str) -> float:
        readings: dict[Any, float | None]
        if kind == "number":
            readings = {mark: _number(cell, mark) for mark in self.decimal or ".,"}
            doubt = "could have a decimal mark or a thousands separator. Set decimal to '.' or ','"
        elif kind == "date":
            readings = {first: _date(cell, first) for first in (True, False) if self.dayfirst in (None, first)}
            doubt = "could have the day or the month first. Set dayfirst to true or false"
        else:
            readings = {None: _time(cell)}
        values = {value for value in readings.values() if value is not None}
        if len(values) > 1:
            raise ValueError(doubt)
        if values:
            return values.pop()
        if key(cell) in _BLANK_NUMBERS:
            return math.nan
        raise ValueError(
            f"is not a {kind} like the rest. "
            "Correct it, list it in na_values, or list the column in categorical or ignore"
        )


def _proven_decimal(cell: Any) -> str | None:
    if not isinstance(cell, str) or ("." not in cell and "," not in cell):
        return None
    marks = [mark for mark in ".," if _number(cell, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def _proven_order(cell: Any) -> bool | None:
    if not (isinstance(cell, str) and (match := _DATE.match(cell.strip())) and match["digits"]):
        return None
    orders = [first for first in (True, False) if _date(cell, first) is not None]
    return orders[0] if len(orders) == 1 else None


def _number(cell: Any, decimal: str) -> float | None:
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, numbers.Number) and not isinstance(cell, bool | complex) else None  # type: ignore[arg-type]
    text = key(cell).translate(_SIGNS).strip()
    if re.fullmatch(r"[+-]?inf(inity)?", text):
        return float(text)
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):  # As SAP writes it.
        text = "-" + text[:-1].rstrip()
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER[decimal].fullmatch(digits):
        return None
    try:
        value = float(re.sub(rf"[^\de+\-{decimal}]", "", digits).replace(",", "."))
    except ValueError:
        return None
    return value / 100 if digits != text else value


def _time(cell: Any) -> float | None:
    if not (match := _TIME.fullmatch(key(cell))):
        return None
    hour, minute, second = (int(part or 0) for part in match.group(1, 2, 3))
    hour = hour % 12 + 12 * (match[5] == "pm") if match[5] else hour
    return (hour + minute / 60 + second / 3600) / 24 if hour <= 24 and minute < 60 and second <= 60 else None


def _date(cell: Any, dayfirst: bool) -> float | None:
    """Days since 1970. A date with a time zone is converted to UTC."""
    text = key(cell)
    if not (match := _DATE.match(text)):
        return None
    try:
        if match["digits"]:
            first, second, year = re.split(r"[-/.]", match["digits"])
            if not dayfirst and "." in match["digits"]:  # Nobody puts the month first between dots.
                return None
            form = ("%d %m " if dayfirst else "%m %d ") + ("%Y" if len(year) == 4 else "%y")
            day = datetime.datetime.strptime(f"{first} {second} {year}", form)
            clock = text[match.end() :].lstrip(" ,t")
            share = _time(clock) if clock else 0.0
            return None if share is None else (day - _EPOCH) / _DAY + share
        moment = pd.Timestamp(text.upper())
    except ValueError, OverflowError:
        return None
    return (moment.to_datetime64() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
