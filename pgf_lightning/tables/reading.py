"""Finding the table in a file, and reading it a chunk at a time."""

import csv
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pgf_lightning.tables.chunks import Chunk, check_names, frame_chunk
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.layout import (
    Record,
    count_notes,
    ends_in_totals,
    extent,
    find_header,
    sniff,
    split_lines,
    starts_with_units,
)
from pgf_lightning.tables.schema import Schema
from pgf_lightning.tables.spelling import Spelling

MAX_COLUMNS = 2_000
_CHUNK_CELLS = 200_000
_HEAD_ROWS, _NOTE_LINES = 100, 1_000
_LONGEST_CELL = 2**24
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Table:
    """A file, a DataFrame, or an iterable of DataFrames or of dicts. Iterating over it gives chunks."""

    def __init__(
        self, source: Any, encoding: str | None = None, delimiter: str | None = None, sheet: str | None = None
    ) -> None:
        if delimiter is not None and len(delimiter) != 1:
            raise ValueError(f"delimiter must be one character, not {delimiter!r}")
        self.source = Path(source).expanduser() if isinstance(source, str | os.PathLike) else source
        if not isinstance(self.source, Path | Iterable):
            raise ValueError(f"a table is a path, a DataFrame or an iterable of rows, not {source!r}")
        if isinstance(source, Mapping | list | tuple) and not any(isinstance(part, pd.DataFrame) for part in source):
            self.source = pd.DataFrame(source)
        self.encoding, self.delimiter, self.sheet = encoding, delimiter, sheet
        self.name = str(source) if isinstance(self.source, Path) else "the table"

    @property
    def is_finite(self) -> bool:
        """Whether it can be read twice."""
        return isinstance(self.source, Path | pd.DataFrame | np.ndarray | list | tuple)

    @property
    def unit(self) -> str:
        """What the numbers in messages count."""
        is_text = isinstance(self.source, Path) and self.source.suffix.lower() not in (*_EXCEL, *_PARQUET)
        return "line" if is_text else "row"

    def __iter__(self) -> Iterator[Chunk]:
        empty = True
        for chunk in self._file_chunks() if isinstance(self.source, Path) else _frame_chunks(self._frames()):
            if len(chunk.names) > MAX_COLUMNS:
                raise ValueError(f"{self.name} has {len(chunk.names):,} columns, and the limit is {MAX_COLUMNS:,}")
            if chunk.size:
                empty = False
                yield chunk
        if empty:
            raise ValueError(f"{self.name} has no rows")

    def _frames(self) -> Iterator[Any]:
        source: Any = self.source
        for part in [source] if isinstance(source, pd.DataFrame | np.ndarray) else source:
            frame = pd.DataFrame([part]) if isinstance(part, Mapping | pd.Series) else part
            if not isinstance(frame, pd.DataFrame | np.ndarray) or frame.ndim != 2:
                raise ValueError(f"a stream must yield DataFrames or dicts of cells, not {type(part).__name__}")
            yield frame

    def _file_chunks(self) -> Iterator[Chunk]:
        if not self.source.is_file():
            raise FileNotFoundError(f"{self.source} is not a file")
        suffix = self.source.suffix.lower()
        if suffix in _PARQUET:
            return _frame_chunks(self._parquet_frames())
        return self._chunks(self._sheet_records() if suffix in _EXCEL else self._text_records())

    def _parquet_frames(self) -> Iterator[pd.DataFrame]:
        try:
            from pyarrow import parquet
        except ImportError as error:
            raise ValueError("reading Parquet needs pyarrow: install the `parquet` extra") from error
        with parquet.ParquetFile(self.source) as file:
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            yield from (batch.to_pandas(ignore_metadata=True) for batch in file.iter_batches(columns=names))

    def _sheet_records(self) -> Iterator[Record]:
        from python_calamine import CalamineError, SheetVisibleEnum

        try:
            with pd.ExcelFile(self.source, engine="calamine") as book:
                shown = [each.name for each in book.book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
                name = self.sheet or next((name for name in shown if name in book.sheet_names), 0)
                sheet = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
        except (CalamineError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self.source} is not a readable spreadsheet: {error}") from error
        return enumerate(sheet.to_numpy().tolist(), start=1)

    def _text_records(self) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        notes, reader = 0, None
        try:
            with self.source.open(encoding=self.encoding or "utf-8-sig", newline="") as file:
                head = list(islice(file, _NOTE_LINES))
                notes = count_notes(head)
                dialect = sniff(head[notes : notes + _HEAD_ROWS], self.delimiter)
                self.delimiter, reader = dialect.delimiter, split_lines(chain(head[notes:], file), dialect)
                for cells in reader:
                    yield notes + reader.line_num, cells
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.source} cannot be read as {self.encoding or 'UTF-8'} text ({error}). "
                "Save it as UTF-8, or set encoding, such as cp1252 or utf-16"
            ) from error
        except csv.Error as error:
            raise ValueError(
                f"{self.source}, line {notes + (reader.line_num if reader else 1)}: {error}. Is a quote left open?"
            ) from error

    def _chunks(self, records: Iterator[Record]) -> Iterator[Chunk]:
        unit = self.unit
        records = (record for record in records if extent(record[1]))
        head = list(islice(records, _HEAD_ROWS))
        if not head:
            return
        names, head = find_header(head)
        check_names(names, f"the header of {self.name}")
        if head and starts_with_units(head):
            raise ValueError(f"{self.name}, {unit} {head[0][0]}: this looks like a row of units. Remove it")
        records = chain(head, records)
        pending = list(islice(records, _CHUNK_CELLS // len(names) + 1))
        while rows := pending:
            pending = list(islice(records, _CHUNK_CELLS // len(names) + 1))
            if not pending and ends_in_totals(rows, len(names)):
                raise ValueError(f"{self.name}, {unit} {rows[-1][0]}: this looks like a row of totals. Remove it")
            grid = np.empty((len(rows), len(names)), dtype=object)
            for row, (place, cells) in enumerate(rows):
                if len(cells) != len(names) and (len(cells) < len(names) or extent(cells) > len(names)):
                    raise ValueError(f"{self.name}, {unit} {place}: expected {len(names)} cells, found {len(cells)}")
                grid[row] = cells[: len(names)]
            yield Chunk(names, list(grid.T), np.array([place for place, _ in rows]), unit)


def open_table(
    table: Table, schema_for: Callable[[Chunk], Schema], spelling: Spelling | None = None
) -> tuple[Encoder, Iterator[Chunk]]:
    """An encoder that has seen how the table's first chunk is spelt, and all the chunks."""
    first = next(chunks := iter(table))
    return Encoder(schema_for(first), spelling).look_at(first, table.delimiter), chain([first], chunks)


def _frame_chunks(frames: Iterable[Any]) -> Iterator[Chunk]:
    first_row = 0
    for frame in frames:
        size = _CHUNK_CELLS // max(frame.shape[1], 1) + 1
        for start in range(0, len(frame), size):
            part = frame[start : start + size] if isinstance(frame, np.ndarray) else frame.iloc[start : start + size]
            yield frame_chunk(part, first_row + start)
        first_row += len(frame)
