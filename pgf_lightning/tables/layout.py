"""What surrounds a table's cells: its delimiter, a title above the header, and totals below."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import clevercsv
import numpy as np

from pgf_lightning.tables.chunks import Chunk, key
from pgf_lightning.tables.spelling import Spelling

Record = tuple[int, Sequence[Any]]
"""A line's number and its cells."""

_TOTAL = re.compile(r"((grand |sub ?)?totals?|sum|summe|gesamt|average|mean):?")
_SPELLING = Spelling()


def split_lines(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    """A `csv.reader`. A space as the delimiter stands for any run of spaces and tabs."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def sniff_delimiter(head: list[str]) -> str:
    lines = [line.strip("\r\n") for line in head if line.strip()]
    sample = "\n".join(lines)[:50_000]
    if "\0" in sample:
        raise UnicodeError("it holds zero bytes")
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"]) if sample else None
    if dialect and dialect.delimiter not in ("", "\t", None):
        return dialect.delimiter
    # Columns aligned by spaces may have a tab here or there.
    spaced, tabbed = ([len(cells) for cells in split_lines(lines, mark, strict=False)] for mark in " \t")
    if dialect and dialect.delimiter:
        return " " if len(set(spaced)) == 1 and spaced[0] > max(tabbed) else "\t"
    return " " if spaced and _usual(spaced) > 1 and spaced.count(1) != 1 else ","


def extent(cells: Sequence[Any]) -> int:
    """How many cells there are, without the empty ones at the end."""
    count = len(cells)
    while count and isinstance(cell := cells[count - 1], str) and not cell.strip():
        count -= 1
    return count


def find_header(head: list[Record]) -> tuple[list[str], list[Record]]:
    """From the first rows that are not empty: the columns' names, and the rows of data."""
    width, filled = _usual([len(cells) for _, cells in head]), _usual([_filled(cells) for _, cells in head])

    def is_title(cells: Sequence[Any]) -> bool:
        narrow = _filled(cells) <= filled // 2 or (len(cells) != width and _filled(cells) != filled)
        return narrow and _SPELLING.kind_of(next(cell for cell in cells if str(cell).strip())) == "text"

    start = next((index for index, (_, cells) in enumerate(head[:20]) if not is_title(cells)), 0)
    if start and _is_data(head[start][1], head[start + 1 :]) and _filled(head[start - 1][1]) > max(1, filled // 2):
        start -= 1  # That was a header of the wrong width, which the caller will refuse.
    first, body = head[start][1], head[start + 1 :]
    size = max(extent(cells) for _, cells in head[start:] if len(cells) <= len(first))
    labels = [cell.strip() if isinstance(cell, str) else key(cell) for cell in first[:size]]
    numbered = [str(index) for index in range(size)]
    if _is_data(first, body) and labels not in (numbered, ["", *numbered[:-1]]):
        return numbered, head[start:]
    return [label or f"Unnamed: {index}" for index, label in enumerate(labels)], body


def ends_in_totals(rows: list[Record], width: int) -> bool:
    """Whether the last row is labelled as a total, or holds the sums of the columns above it."""
    last, above = rows[-1][1][:width], [cells for _, cells in rows[:-1] if len(cells) >= width]
    sums = []
    for index, cell in enumerate(last if above else []):
        if _TOTAL.fullmatch(key(cell)) and all(key(cells[index]) != key(cell) for cells in above):
            return True
        if _SPELLING.kind_of(cell) == "number":
            sums.append(_is_sum(np.array([cells[index] for cells in (*above, last)], dtype=object)))
    return len(above) >= 5 and any(sums) and 2 * sum(sums) >= len(sums)


def _is_sum(cells: np.ndarray) -> bool:
    chunk = Chunk([""], [cells], np.arange(len(cells)))
    try:
        values = np.nan_to_num(_SPELLING.resolved_by(chunk, [0], Spelling(".")).read(chunk, 0, "number"))
    except ValueError:
        return False
    return abs(values[-1]) > 2 * np.abs(values[:-1]).max() and abs(values[:-1].sum() / values[-1] - 1) < 1e-3


def _is_data(first: Sequence[Any], body: list[Record]) -> bool:
    """A first row is data if it has no text where the next rows have numbers or dates."""
    typed = {
        i for _, cells in body[:5] for i, cell in enumerate(cells) if _SPELLING.kind_of(cell) in ("number", "date")
    }
    cells = np.array([cell for index, cell in enumerate(first) if index in typed or not body], dtype=object)
    kinds = [_SPELLING.kind_of(cell) for cell in _SPELLING.categories(cells)[1]]
    return bool(kinds) and (kinds.count("text") == 0 if body else "number" in kinds)


def _filled(cells: Sequence[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _usual(counts: list[int]) -> int:
    return Counter(reversed(counts)).most_common(1)[0][0]
