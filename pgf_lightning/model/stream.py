"""Known rows as a stream. Slicing tensors is several times cheaper than a DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from pgf_lightning._utils.order import shuffled
from pgf_lightning._utils.rows import Rows

_BLOCK_ROWS = 4096
_SCALE_ROWS = 20_000


class RowStore(Protocol):
    """Rows in memory, or in a file."""

    @property
    def size(self) -> int: ...

    def take(self, index: np.ndarray) -> Rows: ...

    def digest(self) -> int: ...


class RowStream:
    """Training rows in a seeded order, from wherever the model has got to.

    `name_row` says what the user calls row i of `rows`, whose labels stand for at least so many `classes`. The driver
    sets `cursor`, which gives the epoch and the position within it.
    """

    def __init__(
        self, rows: RowStore, shuffle: bool, seed: int, name_row: Callable[[int], str], classes: int = 0
    ) -> None:
        self.rows, self.shuffle, self.seed, self.name_row = rows, shuffle, seed, name_row
        self.classes, self.order_id = classes, 2 * seed + shuffle
        self.cursor: Callable[[], tuple[int, int]] = _at_the_start
        self._block: tuple[tuple[int, int], Rows] | None = None

    def __len__(self) -> int:
        return self.rows.size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        epoch, position = self.cursor()
        while position < len(self):
            yield self._take(epoch, position, 1)
            # The model may have gone on to further rows by itself.
            reached, ahead = self.cursor()
            position = len(self) if reached > epoch else max(position + 1, ahead)

    def blocks(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One whole pass, many rows at a time."""
        return (self._take(epoch, start, _BLOCK_ROWS) for start in range(0, len(self), _BLOCK_ROWS))

    def upcoming(self, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` rows of this pass, from the cursor on."""
        return self._take(*self.cursor(), count)

    def known_rows(self) -> Rows:
        """The rows to take scales from."""
        return self.rows.take(np.sort(shuffled(np.arange(min(len(self), _SCALE_ROWS)), len(self), 0, 0)))

    def name_position(self, position: int) -> str:
        """What the user calls the row at this position of the first pass."""
        return self.name_row(self.order(0, np.array([position]))[0])

    def order(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Which rows stand at these positions of a pass. Replay is always shuffled: it needs blocks that are alike."""
        return shuffled(positions, len(self), self.seed, epoch + 1) if self.shuffle or epoch else positions

    def _take(self, epoch: int, position: int, count: int) -> tuple[Tensor, Tensor]:
        block, start = divmod(position, _BLOCK_ROWS)
        if self._block is None or self._block[0] != (epoch, block):
            positions = np.arange(position - start, min(position - start + _BLOCK_ROWS, len(self)))
            self._block = (epoch, block), self.rows.take(self.order(epoch, positions))
        x, y = self._block[1]
        return x[start : start + count], y[start : start + count]

    # Lightning warns about resuming a loader without these. The model's checkpoint holds the position.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class HeldOutBatches:
    """Rows to score, in large batches. `rows()` is asked anew each time, and gives equally many."""

    def __init__(self, rows: Callable[[], RowStore]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return -(-self.rows().size // _BLOCK_ROWS)

    def __iter__(self) -> Iterator[Rows]:
        rows = self.rows()
        for start in range(0, rows.size, _BLOCK_ROWS):
            yield rows.take(np.arange(start, min(start + _BLOCK_ROWS, rows.size)))


def _at_the_start() -> tuple[int, int]:
    return 0, 0
