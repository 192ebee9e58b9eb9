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
        self._order: tuple[int, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.rows.x)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        epoch, position = self.cursor()
        while position < len(self):
            yield self._take(epoch, position, 1)
            # The model may have gone on to further rows by itself.
            reached, ahead = self.cursor()
            position = len(self) if reached > epoch else max(position + 1, ahead)

    def upcoming(self, count: int) -> tuple[Tensor, Tensor]:
        return self._take(*self.cursor(), count)

    def _take(self, epoch: int, position: int, count: int) -> tuple[Tensor, Tensor]:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, epoch_order(len(self), epoch, self.seed, self.shuffle)
        index = self._order[1][position : position + count].to(self.rows.x.device)
        return self.rows.x.index_select(0, index), self.rows.y.index_select(0, index)

    def known_rows(self) -> Rows:
        return self.rows

    def name_rows(self, positions: Sequence[int]) -> list[str]:
        order = epoch_order(len(self), 0, self.seed, self.shuffle)
        return [self.name_row(int(order[position])) for position in positions]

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
