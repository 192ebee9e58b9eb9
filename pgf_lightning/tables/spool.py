"""Encoded rows, kept in memory while they are few and in a temporary file beyond that."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from pgf_lightning._utils.rows import Rows, fingerprint
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.schema import Encoder, Labelled

_IN_MEMORY_BYTES = 2**24
_BLOCK_ROWS = 4096


class Spool:
    """Append rows, then take any of them. Each is stored as its place in the table, its inputs and its targets."""

    def __init__(self, num_inputs: int, num_targets: int) -> None:
        self.num_inputs, self._width, self.size = num_inputs, 1 + num_inputs + num_targets, 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (closed just below)
        weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, encoder: Encoder, chunks: Iterable[Chunk]) -> "tuple[Spool, int]":
        """All rows that have their targets, and the number that have not."""
        spool, total = cls(encoder.schema.num_features, len(encoder.schema.targets)), 0
        for chunk in chunks:
            spool.append(encoder.labelled(chunk))
            total += chunk.size
        if not spool.size:
            raise ValueError("no row has a target")
        return spool, total - spool.size

    def append(self, rows: Labelled) -> None:
        self._file.seek(0, 2)
        self._file.write(np.column_stack([rows.places, rows.x, rows.y]).astype(np.float64).tobytes())
        self.size += len(rows.places)

    def take(self, index: np.ndarray) -> Rows:
        records = torch.from_numpy(self._gather(index))
        return Rows(records[:, 1 : 1 + self.num_inputs].contiguous(), records[:, 1 + self.num_inputs :].contiguous())

    def place(self, row: int) -> int:
        return int(self._gather(np.array([row]))[0, 0])

    def blocks(self, stop: int | None = None) -> Iterator[Labelled]:
        """The first `stop` rows, in order."""
        stop = self.size if stop is None else stop
        for start in range(0, stop, _BLOCK_ROWS):
            records = np.frombuffer(self._read(start, min(_BLOCK_ROWS, stop - start))).reshape(-1, self._width)
            yield Labelled(records[:, 1 : 1 + self.num_inputs], records[:, 1 + self.num_inputs :], records[:, 0])

    def digest(self, stop: int | None = None) -> int:
        """A positive 63-bit fingerprint of the first `stop` rows' values."""
        return fingerprint((block.x, block.y) for block in self.blocks(stop))

    def longest_prefix(self, tables: Iterable[tuple[int, int]]) -> int:
        """How many of the first rows make up one of these tables, given by size and fingerprint."""
        tables = set(tables)
        sizes = sorted({size for size, _ in tables if size <= self.size}, reverse=True)
        return next((size for size in sizes if (size, self.digest(size)) in tables), 0)

    def _gather(self, index: np.ndarray) -> np.ndarray:
        content = bytearray().join(self._read(row, 1) for row in index.tolist())
        return np.frombuffer(content).reshape(-1, self._width)

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(start * self._width * 8)
        return self._file.read(count * self._width * 8)
