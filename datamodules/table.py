"""A user's own table."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from pgf_lightning._utils.checks import check_choice
from pgf_lightning._utils.rows import Rows, as_rows
from pgf_lightning.model.scaling import WARMUP_ROWS
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.inference import Hints, infer_schema, sample_rows
from pgf_lightning.tables.reading import Table
from pgf_lightning.tables.schema import Encoder, Labelled, Schema
from pgf_lightning.tables.spelling import Spelling
from pgf_lightning.tables.spool import Spool

from .base import Splits, StreamDataModule, check_fractions, split_of

Names = str | int | Sequence[str | int] | None


class TableDataModule(StreamDataModule):
    """Streams a table of numbers, categories, dates and missing cells, in constant memory.

    Args:
        path: A CSV, TSV, whitespace-separated, Excel or Parquet file. In Python also a DataFrame, or an
            iterable of DataFrames or dicts, which may be endless.
        target: One column or several, by name or by position from 0. By default the last.
        task: regression or classification. By default it is inferred and printed.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories, such as numeric codes.
        numeric: Columns to treat as numbers, even if they look like identifiers.
        na_values: Further cells that mean "missing", such as -200.
        decimal: "." or ",". Needed only where the cells leave it open, as 3,750 does.
        dayfirst: Needed only where the cells leave it open, as 01/02/2024 does.
        delimiter: By default it is detected. A space stands for any whitespace.
        encoding: Of a text file. By default UTF-8.
        sheet: Of a spreadsheet. By default the first.
        val_fraction: The share of rows held out for validation.
        test_fraction: The share held out for testing. The model never learns these rows.
        shuffle: Set it to false for a time series. Then the order is kept, and the last rows are held out.
        seed: Sets the split and the order.
    """

    def __init__(
        self,
        path: Any = None,
        target: Names = None,
        *,
        task: str | None = None,
        ignore: Names = None,
        categorical: Names = None,
        numeric: Names = None,
        na_values: str | float | Sequence[str | float] | None = None,
        decimal: str | None = None,
        dayfirst: bool | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        val_fraction: float = 0.0,
        test_fraction: float = 0.1,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(shuffle, seed)
        if path is None:
            raise ValueError("there is no table. Pass its path, as in --data.path houses.csv")
        check_choice("task", task, ["regression", "classification", None])
        check_fractions(val_fraction, test_fraction)
        self.table = Table(path, encoding, delimiter, sheet)
        self.hints = Hints.of(target, task, categorical, numeric, ignore)
        self.spelling = Spelling.of(decimal, dayfirst, na_values)
        self.val_fraction: float = val_fraction
        self.test_fraction = test_fraction
        self.schema: Schema | None = None
        self._splits: Splits | None = None
        self._fingerprint: tuple[int, int] | None = None
        self._live: _LiveRows | None = None

    @property
    def splits(self) -> Splits:
        known = self._model_schema()
        if self._splits is None or (known and known != self.schema):
            self._splits = self.make_splits()
        return self._splits

    def make_splits(self) -> Splits:
        if not self.table.is_finite:
            nothing = as_rows([], [])
            return Splits(nothing, nothing, nothing)
        encoder = self._encoder(sample_rows(self.table))
        rows, skipped = Spool.of(encoder, self.table)
        self._fingerprint = rows.size, rows.digest()
        splits, start = Splits(*(Spool(rows.num_inputs, len(encoder.schema.targets)) for _ in range(3))), 0
        for block in rows.blocks():
            index, start = np.arange(start, start + len(block.x)), start + len(block.x)
            parts = split_of(
                index, rows.size, self.val_fraction, self.test_fraction, self.seed if self.shuffle else None
            )
            for part, spool in enumerate(splits):
                spool.append(Labelled(*(values[parts == part] for values in block)))
        counts = [f"{spool.size:,} {name}" for name, spool in splits._asdict().items() if spool.size]
        print(f"Rows: {', '.join(counts)}" + (f", and {skipped:,} skipped for want of a target" if skipped else ""))
        return splits

    def name_row(self, index: int) -> str:
        return f"{self.table.unit} {self.splits.train.place(index)}"

    def train_dataloader(self) -> Any:
        if self.table.is_finite:
            stream = super().train_dataloader()
            stream.schema, stream.table = self.schema, self._fingerprint
            return stream
        if self._live is None:
            chunks, first = iter(self.table), list[Chunk]()
            for chunk in chunks:
                first.append(chunk)
                if self._model_schema() or sum(part.size for part in first) >= WARMUP_ROWS:
                    break
            self._live = _LiveRows(self._encoder(Chunk.join(first).take(slice(WARMUP_ROWS))), chain(first, chunks))
        return self._live

    def _model(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    def _model_schema(self) -> Schema | None:
        return self._model().tables.schema if self._model() is not None else None

    def _encoder(self, sample: Chunk) -> Encoder:
        """A model that already knows a table's columns keeps them."""
        self.schema = self._model_schema()
        if self.schema:
            self.hints.check_targets(sample, self.schema)
        else:
            hints = self.hints.with_task(self._model().task if self._model() is not None else None)
            self.schema = infer_schema(sample, hints, self.spelling, self.table.delimiter)
            print(self.schema.describe())
        return Encoder(self.schema, self.spelling).look_at(sample, self.table.delimiter)


class _LiveRows:
    """Rows from an iterable, each given out once. A later fit goes on with the next one."""

    repeats = False

    def __init__(self, encoder: Encoder, chunks: Iterator[Chunk]) -> None:
        self.schema = encoder.schema
        blocks = (as_rows(rows.x, rows.y) for rows in map(encoder.labelled, chunks))
        self._rows = (Rows(x[row : row + 1], y[row : row + 1]) for x, y in blocks for row in range(len(x)))

    def __len__(self) -> int:
        return sys.maxsize  # Without a length Lightning reads ahead, and drops that row when it stops.

    def __iter__(self) -> Iterator[Rows]:
        return self._rows
