"""The loaders that all DataModules share. Slicing tensors is several times cheaper than a DataLoader."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pgf_lightning.replay import epoch_order, fingerprint

_HELD_OUT_BATCH = 4096


class Rows(NamedTuple):
    x: Tensor
    y: Tensor

    def take(self, index: Any) -> "Rows":
        return Rows(self.x[index], self.y[index])


class RowStream:
    """Training rows one at a time, in a seeded order. `name_row` says what the user calls row i of `rows`."""

    def __init__(
        self, rows: Rows, shuffle: bool, seed: int, name_row: Callable[[int], str] = "row {}".format
    ) -> None:
        self.rows, self.shuffle, self.seed, self.name_row = rows, shuffle, seed, name_row
        self.rows_id, self.order_id = fingerprint(*rows), 2 * seed + shuffle
        self.cursor: Callable[[], tuple[int, int]] = _at_the_start

    def __len__(self) -> int:
        return len(self.rows.x)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        (x, y), (epoch, position) = self.rows, self.cursor()
        for row in epoch_order(len(self), epoch, self.seed, self.shuffle)[position:]:
            yield x[row : row + 1], y[row : row + 1]

    def known_rows(self) -> Rows:
        return self.rows

    def name_rows(self, positions: Sequence[int]) -> list[str]:
        order = epoch_order(len(self), 0, self.seed, self.shuffle)
        return [self.name_row(order[position]) for position in positions]

    # Lightning warns about resuming a loader without these. The model's checkpoint holds the position.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class HeldOutBatches:
    """Rows to score, in large batches. `rows()` is asked anew each time, and gives equally many."""

    def __init__(self, rows: Callable[[], Rows]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return -(-len(self.rows().x) // _HELD_OUT_BATCH)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        x, y = self.rows()
        for start in range(0, len(x), _HELD_OUT_BATCH):
            yield x[start : start + _HELD_OUT_BATCH], y[start : start + _HELD_OUT_BATCH]


def _at_the_start() -> tuple[int, int]:
    return 0, 0
