"""A table's rows as numbers, kept in memory while they are few and in a temporary file beyond that."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pgf_lightning._utils.rows import Rows, fingerprint
from pgf_lightning.model.features import Features
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.schema import Labelled

_IN_MEMORY_BYTES = 2**24
_BLOCK_ROWS = 4096


class Spool:
    """Append rows, then take any of them. Each is stored as its place in the table, its cells and its targets."""

    def __init__(self, num_inputs: int, num_targets: int, unit: str, has_keys: bool) -> None:
        self.num_inputs, self._width, self.unit, self._has_keys = (
            num_inputs,
            1 + num_inputs + num_targets,
            unit,
            has_keys,
        )
        self.size = self.unlabelled = 0
        self._digests: list[np.ndarray] = []
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (closed just below)
        weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, encoder: Encoder, chunks: Iterable[Chunk], grows: bool) -> Spool:
        """All rows that have their targets. If the encoder `grows`, it takes up new columns and classes."""
        spool = None
        for chunk in chunks:
            rows = (encoder.grow(chunk) if grows else encoder).labelled(chunk)
            if spool is None or spool.num_inputs < rows.x.shape[1]:
                spool = cls(rows.x.shape[1], rows.y.shape[1], chunk.unit, bool(encoder.schema.key)).continuing(spool)
            spool.append(rows)
            spool.unlabelled += chunk.size - len(rows.places)
        assert spool is not None
        return spool

    @cached_property
    def digests(self) -> np.ndarray:
        return np.concatenate(self._digests)

    @property
    def is_first_with_key(self) -> np.ndarray:
        """Without a key column, that is every row."""
        marks = np.full(self.size, not self._has_keys)
        if self._has_keys:
            marks[np.unique(self.digests, return_index=True)[1]] = True
        return marks

    def with_rows(self) -> Spool:
        if not self.size:
            raise ValueError("no row has a target")
        return self

    def select(self, marked: np.ndarray) -> Selection:
        return Selection(self, np.flatnonzero(marked))

    def records(self, index: np.ndarray) -> np.ndarray:
        if len(index) and 0 <= index.max() - (first := index.min()) < 4 * len(index):  # One read beats many.
            return self.read(first, index.max() - first + 1)[index - first]
        content = bytearray().join(self._bytes(row, 1) for row in index.tolist())
        return np.frombuffer(content).reshape(-1, self._width)

    def append(self, rows: Labelled) -> None:
        self._file.seek(0, 2)
        self._file.write(np.column_stack([rows.places, rows.x, rows.y]).astype(np.float64).tobytes())
        self._digests.append(rows.digests)
        self.size += len(rows.places)

    def continuing(self, narrower: Spool | None) -> Spool:
        """Begin with its rows, whose further cells are missing."""
        for start in range(0, narrower.size, _BLOCK_ROWS) if narrower else ():
            assert narrower is not None
            places, x, y = np.hsplit(narrower.read(start, _BLOCK_ROWS), [1, 1 + narrower.num_inputs])
            x = np.pad(x, [(0, 0), (0, self.num_inputs - x.shape[1])], constant_values=np.nan)
            self.append(Labelled(x, y, places, narrower.digests[start : start + _BLOCK_ROWS]))
        self.unlabelled = narrower.unlabelled if narrower else 0
        return self

    def read(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(self._bytes(start, count)).reshape(-1, self._width)

    def _bytes(self, start: int, count: int) -> bytes:
        self._file.seek(start * self._width * 8)
        return self._file.read(count * self._width * 8)


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a spool's rows, as a `RowStore`. Format 1 took their fingerprint from their `features`."""

    spool: Spool
    index: np.ndarray
    features: Features | None = None

    @property
    def size(self) -> int:
        return len(self.index)

    def take(self, index: np.ndarray) -> Rows:
        records, split = torch.from_numpy(self.spool.records(self.index[index])), 1 + self.spool.num_inputs
        return Rows(records[:, 1:split].contiguous(), records[:, split:].contiguous())

    def name(self, row: int) -> str:
        """What the user calls it."""
        return f"{self.spool.unit} {int(self.spool.records(self.index[row : row + 1])[0, 0])}"

    def digest(self) -> int:
        return self.fingerprint(self.features)

    def fingerprint(self, features: Features | None) -> int:
        blocks = ((features(x[:, : len(features.kinds)]) if features else x, y) for x, y in self._blocks())
        return fingerprint((x.numpy(), y.numpy()) for x, y in blocks)

    def _blocks(self) -> Iterator[Rows]:
        return (
            self.take(np.arange(start, min(start + _BLOCK_ROWS, self.size)))
            for start in range(0, self.size, _BLOCK_ROWS)
        )
