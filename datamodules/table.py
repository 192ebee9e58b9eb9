"""A user's own table."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from pgf_lightning._utils.checks import check_choice
from pgf_lightning._utils.rows import Rows, as_rows
from pgf_lightning.model.state import ModelState
from pgf_lightning.model.stream import HeldOutBatches, RowStream
from pgf_lightning.tables import updating
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.inference import Hints, infer_schema, sample_rows
from pgf_lightning.tables.known import KnownTables
from pgf_lightning.tables.ledger import UNLEARNT
from pgf_lightning.tables.reading import Table
from pgf_lightning.tables.schema import Schema
from pgf_lightning.tables.spelling import Spelling
from pgf_lightning.tables.spool import Selection, Spool

from .base import Splits, StreamDataModule, check_fractions, split_of

_TARGET_ROWS = 128  # Of an endless stream, from which to tell whether its target holds classes.

Names = str | int | Sequence[str | int] | None


class TableDataModule(StreamDataModule):
    """Streams a table of numbers, categories, dates and missing cells. A row that the model has learnt is left out.

    Args:
        path: A CSV, TSV, whitespace-separated, Excel or Parquet file. In Python also a DataFrame, or an
            iterable of DataFrames or dicts, which may be endless.
        target: One column or several, by name or by position from 0. By default the last.
        task: regression or classification. By default it is inferred and printed.
        id: A column that tells the rows apart, so that each is known when it comes again. It is no input.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories, such as numeric codes.
        numeric: Columns to treat as numbers, even if they look like identifiers.
        na_values: Further cells that mean "missing", such as -200.
        decimal: "." or ",". Needed only where the cells leave it open, as 3,750 does.
        dayfirst: Needed only where the cells leave it open, as 01/02/2024 does.
        delimiter: By default it is detected. A space stands for any whitespace.
        encoding: Of a text file. By default UTF-8.
        sheet: Of a spreadsheet. By default the first that is visible.
        val_fraction: The share of rows held out for validation.
        test_fraction: The share held out for testing.
        keep_held_out: Whether `pgf fit` leaves the held-out rows unlearnt. By default it learns them once it has
            scored them. `Trainer.fit` never does: see `learn_held_out`.
        shuffle: Set it to false for a time series. Then the order is kept, the last rows are held out, and the
            model follows drift unless its `process_noise` or `forgetting` is set.
        seed: Sets the split and the order.
    """

    def __init__(
        self,
        path: Any = None,
        target: Names = None,
        *,
        task: str | None = None,
        id: str | int | None = None,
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
        keep_held_out: bool = False,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(shuffle, seed)
        if path is None:
            raise ValueError("there is no table. Pass its path, as in --data.path houses.csv")
        check_choice("task", task, ["regression", "classification", None])
        check_fractions(val_fraction, test_fraction)
        self.table = Table(path, encoding, delimiter, sheet)
        self.path = self.table.name
        self.hints = Hints.of(target, task, categorical, numeric, ignore, id)
        self.spelling = Spelling.of(decimal, dayfirst, na_values)
        self.val_fraction: float = val_fraction
        self.test_fraction, self.keep_held_out = test_fraction, keep_held_out
        self.schema: Schema | None = None
        self._spool: Spool | None = None
        self._splits: tuple[object, Splits] | None = None
        self._live: _LiveRows | None = None

    @property
    def splits(self) -> Splits:
        model = self._model()
        if model is not None and model.tables.schema and model.tables.schema != self.schema:
            self._spool = self._splits = None
        # Rows that a fit has entered in the ledger are not among the held-out ones, so its progress changes nothing.
        ledger = None if model is None else model.tables.ledger
        if self._splits is None or self._splits[0] is not ledger:
            self._splits = ledger, self.make_splits()
        return self._splits[1]

    def make_splits(self) -> Splits:
        if not self.table.is_finite:
            nothing = as_rows([], [])
            return Splits(nothing, nothing, nothing)
        is_first, spool, model = self._splits is None, self._read(), self._model()
        seed = self.seed if self.shuffle else None
        parts = split_of(np.arange(spool.size), spool.size, self.val_fraction, self.test_fraction, seed)
        parts = np.where(spool.is_first_with_key, parts, -1)
        if model is None or model.learner.state is None:
            splits = Splits(*(spool.select(parts == part) for part in range(3)))
        else:
            learnt_at = model.tables.ledger.learnt_at(self._places(model.tables))
            val, test = (spool.select((parts == part) & (learnt_at >= model.rows_seen)) for part in (1, 2))
            splits = Splits(
                _training_rows(spool, parts == 0, learnt_at, model.tables, model.learner.current), val, test
            )
        if is_first:
            counts = {name: rows.size for name, rows in splits._asdict().items()}
            counts |= {
                "learnt before": spool.size - sum(counts.values()),
                "skipped for want of a target": spool.unlabelled,
            }
            print(f"Rows: {', '.join(f'{count:,} {name}' for name, count in counts.items() if count)}")
        return splits

    def learn_held_out(self, model: Any) -> int:
        """Teach a `ProgressiveNet` that was fitted on this table its other rows, in order. Returns how many."""
        if self._spool is None or self.schema is None:
            return 0
        model.tables, count = updating.absorb(model.learner, model.tables, self.schema, self._spool, skips_known=True)
        return count

    def train_dataloader(self) -> Any:
        if self.table.is_finite:
            if not self.splits.train.size:
                raise ValueError(f"the model has already learnt all the training rows of {self.table.name}")
            return _TableRows(self)
        if self._live is None:
            chunks, first, model = iter(self.table), list[Chunk](), self._model()
            for chunk in chunks:
                first.append(chunk)
                if (model is not None and model.tables.schema) or sum(part.size for part in first) >= _TARGET_ROWS:
                    break
            shared = [part.in_order_of(first[0].names) for part in first]
            encoder = self._encoder(Chunk.join(shared).take(slice(_TARGET_ROWS)))
            self._live = _LiveRows(encoder, chain(first, chunks), not self.shuffle)
        return self._live

    def _held_out(self, split: str) -> HeldOutBatches:
        is_wanted = self.table.is_finite and round(getattr(self, f"{split}_fraction") * self._read().size)
        if is_wanted and not getattr(self.splits, split).size:
            raise ValueError(
                f"the model has learnt the {split} rows of {self.table.name}, so they cannot score it. "
                "Use other rows, or fit with --data.keep_held_out true"
            )
        return super()._held_out(split)

    def _read(self) -> Spool:
        if self._spool is None:
            encoder, model = self._encoder(sample_rows(self.table)), self._model()
            is_fitting = (
                model is None or model.tables.schema is None or (self.trainer and self.trainer.state.fn == "fit")
            )
            self._spool = Spool.of(encoder, self.table, grows=bool(is_fitting)).with_rows()
            self.schema = encoder.schema
            if model is not None and model.tables.schema and is_fitting:  # Before a sanity check meets a new column.
                model.adopt(self.schema, not self.shuffle)
        return self._spool

    def _places(self, tables: KnownTables) -> np.ndarray:
        return tables.ledger.find(self._read().digests, bool(self.schema and self.schema.key))

    def _model(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    def _encoder(self, sample: Chunk) -> Encoder:
        """A model that already knows a table's columns keeps them."""
        model, is_start = self._model(), not self.table.is_finite
        self.schema = None if model is None else model.tables.schema
        if self.schema:
            self.hints.check_targets(sample, self.schema)
        else:
            hints = self.hints.with_task(None if model is None else model.task)
            self.schema = infer_schema(sample, hints, self.spelling, self.table.delimiter, is_start)
            print((Encoder(self.schema, self.spelling).grow(sample).schema if is_start else self.schema).describe())
        return Encoder(self.schema, self.spelling).look_at(sample, self.table.delimiter)


def _training_rows(
    spool: Spool, marked: np.ndarray, learnt_at: np.ndarray, tables: KnownTables, state: ModelState
) -> Selection:
    """Those of the model's last fit, if this table has them. Otherwise those that it has not learnt."""
    if fit := state.fit:
        rows = spool.select(marked & (learnt_at >= fit.first_row))
        for same in (rows, *([replace(rows, features=tables.earlier.features)] if tables.earlier else [])):
            if same.size == fit.size and same.digest() == fit.rows_id:
                return same
    new, whole = spool.select(marked & (learnt_at >= state.counters.rows)), spool.select(marked)
    is_done = not new.size and any(
        past.absorbed >= whole.size and past.rows_id == whole.digest() for past in state.past_fits
    )
    return whole if is_done else new


class _TableRows(RowStream):
    """The model calls `hand_over` before its fit begins, and `enter` once it has."""

    rows: Selection

    def __init__(self, data: TableDataModule) -> None:
        assert data.schema is not None
        rows, self.data, self.schema = data.splits.train, data, data.schema
        super().__init__(rows, data.shuffle, data.seed, rows.name, len(data.schema.targets[0].categories))

    def hand_over(self, model: Any) -> None:
        model.adopt(self.schema, not self.shuffle)

    def enter(self, tables: KnownTables, state: ModelState) -> KnownTables:
        assert state.fit is not None
        spool, seen = self.rows.spool, state.counters.rows
        places = tables.ledger.find(spool.digests, self.schema.key is not None)
        learnt_at, positions = tables.ledger.learnt_at(places), np.arange(len(self))
        learnt_at[learnt_at >= seen] = UNLEARNT
        learnt_at[self.rows.index[self.order(0, positions)]] = state.fit.first_row + positions
        return replace(tables, ledger=tables.ledger.entered(spool.digests, learnt_at, seen, places))


class _LiveRows:
    """Rows from an iterable, each given out once. A later fit goes on with the next one."""

    repeats = False

    def __init__(self, encoder: Encoder, chunks: Iterator[Chunk], in_time_order: bool) -> None:
        self.encoder, self.in_time_order, self._rows = encoder, in_time_order, self._read(chunks)
        self._model: Any = None

    def hand_over(self, model: Any) -> None:
        self._model = model
        model.adopt(self.encoder.schema, self.in_time_order)

    def _read(self, chunks: Iterator[Chunk]) -> Iterator[Rows]:
        for chunk in chunks:
            before, (x, y, _, digests) = self.encoder.schema, self.encoder.grow(chunk).labelled(chunk)
            if self.encoder.schema is not before:
                self.hand_over(self._model)
            rows = as_rows(x, y, gaps=True)
            for row in range(rows.size):
                tables, seen, digest = self._model.tables, self._model.rows_seen, digests[row : row + 1]
                if not (self.encoder.schema.key and tables.ledger.has_learnt(int(digest[0]), seen)):
                    self._model.tables = replace(tables, ledger=tables.ledger.entered(digest, np.array([seen]), seen))
                    yield rows.part(row, row + 1)

    def __len__(self) -> int:
        return sys.maxsize  # Without a length Lightning reads ahead, and drops that row when it stops.

    def __iter__(self) -> Iterator[Rows]:
        return self._rows
