"""What surrounds a table's cells: its delimiter, a title above the header, and totals below."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import clevercsv
import numpy as np

from pgf_lightning.tables.chunks import Chunk, key
from pgf_lightning.tables.spelling import Spelling

Record = tuple[int, Sequence[Any]]
"""A line's number and its cells."""

_TOTAL = re.compile(r"((grand |sub ?)?totals?|sum|summe|gesamt|average|mean):?")
_UNREAD_QUOTES = re.compile(r"""\A'.*'\Z|\\"|\\[^"]*"\Z""", re.DOTALL)
_SNIFFED_CHARACTERS = 5_000  # Of a line.
_SPELLING = Spelling()


class Dialect(NamedTuple):
    delimiter: str  # A space stands for any run of spaces and tabs.
    quote: str = '"'
    escape: str | None = None


def split_lines(lines: Iterable[str], dialect: Dialect, strict: bool = True) -> Any:
    """A `csv.reader`."""
    delimiter, quote, escape = dialect
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(
        lines, delimiter=delimiter, quotechar=quote, escapechar=escape, skipinitialspace=True, strict=strict
    )


def count_notes(head: list[str]) -> int:
    """How many of the first lines are comments. A header may begin with # too, and is told by the rows below it."""
    count = next((index for index, line in enumerate(head) if line.strip() and not line.startswith("#")), 0)
    if not (count and head[count - 1].startswith("#")):
        return count
    lines = split_lines(head[count - 1 : count + 20], sniff(head[count : count + 20], None), strict=False)
    last, *rows = (cells for cells in lines if extent(cells))
    return count - bool(rows and len(last) == len(rows[0]) > 1 and _is_data(rows[0], list(enumerate(rows[1:]))))


def sniff(head: list[str], delimiter: str | None) -> Dialect:
    """The plainest dialect under which most lines have equally many cells."""
    lines = [line.strip("\r\n") for line in head if line.strip()]
    sample = "\n".join(line[:_SNIFFED_CHARACTERS] for line in lines)[: 10 * _SNIFFED_CHARACTERS]
    if "\0" in sample:
        raise UnicodeError("it holds zero bytes")
    marks = [delimiter] if delimiter else dict.fromkeys([_likeliest_delimiter(lines, sample), *",;\t| "])
    dialects = []
    for mark in marks:
        dialects.append(plain := Dialect(mark))
        dialects += [plain._replace(escape="\\")] * (f"\\{mark}" in sample or '\\"' in sample)
        dialects += [plain._replace(quote="'")] * ("'" in sample)
    return max(dialects, key=lambda dialect: _regularity(head, dialect))


def _regularity(head: list[str], dialect: Dialect) -> tuple[float, bool]:
    """The share of rows that have the usual width, and whether no cell is left inside quotes or with an escape."""
    rows = [cells for cells in split_lines(head, dialect, strict=False) if extent(cells)]
    widths = [len(cells) for cells in rows] or [1]
    usual = _usual(widths)
    share = (widths.count(usual) + (1 < widths[0] == usual - 1) / 2) / len(widths)  # Row names have no header.
    return share if usual > 1 else 0.5, not any(_UNREAD_QUOTES.search(cell) for cells in rows for cell in cells)


def _likeliest_delimiter(lines: list[str], sample: str) -> str:
    found = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"]) if sample else None
    if found and found.delimiter not in ("", "\t", None):
        return found.delimiter
    # Columns aligned by spaces may have a tab here or there.
    spaced, tabbed = ([len(cells) for cells in split_lines(lines, Dialect(mark), strict=False)] for mark in " \t")
    if found and found.delimiter:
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
    if _has_row_names(first, body):
        first = ["", *first]
    size = max(extent(cells) for _, cells in head[start:] if len(cells) <= len(first))
    labels = [cell.strip() if isinstance(cell, str) else key(cell) for cell in first[:size]]
    numbered = [str(index) for index in range(size)]
    if _is_data(first, body) and labels not in (numbered, ["", *numbered[:-1]]):
        return numbered, head[start:]
    return [label or f"Unnamed: {index}" for index, label in enumerate(labels)], body


def _has_row_names(header: Sequence[Any], body: list[Record]) -> bool:
    """As R writes them: a first column of distinct cells, for which the header has no place."""
    is_one_longer = all(len(cells) == len(header) + 1 for _, cells in body) and any(
        str(cells[-1]).strip() for _, cells in body
    )
    return (
        is_one_longer
        and len({cells[0] for _, cells in body}) == len(body) > 1 < len(header)
        and not _is_data(["", *header], body)
    )


def starts_with_units(rows: list[Record]) -> bool:
    """Whether the first row has only text, or nothing, in the several columns where the next ones have numbers."""
    (_, first), *later = rows
    typed = {
        at for _, cells in later[:5] for at, cell in enumerate(cells) if _SPELLING.kind_of(cell) in ("number", "date")
    }
    cells = _SPELLING.categories(np.array([cell for at, cell in enumerate(first) if at in typed], dtype=object))[1]
    kinds = {_SPELLING.kind_of(cell) for cell in cells} - {None}
    return len(typed) > 1 and kinds == {"text"}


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
