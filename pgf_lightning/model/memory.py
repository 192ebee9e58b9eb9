"""A bounded memory of raw rows: the latest ones, and a uniform sample of the rest."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from pgf_lightning._utils.order import mix
from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter.belief import Belief

MAX_BYTES = 2**25
LATEST_ROWS = 256
NEVER = 2**62


class Schedule(NamedTuple):
    """Each count is one of the model's rows so far, so that batching changes nothing."""

    review_at: int  # `NEVER` once a model without a memory has its scales.
    rescale_at: int
    reviewed_at: int
    revised_at: int
    routine_at: int  # When the rows will have grown enough for a routine revision.
    disputes: int = 0  # The reviews in a run at which the latest rows were at odds with the earlier ones.


class Memory(NamedTuple):
    rows: Rows  # In the order in which they came.
    numbers: np.ndarray  # Which of the model's rows each was.
    errors: np.ndarray  # How well each was fitted when it came, or after the last revision. NaN until that is known.
    schedule: Schedule
    first: int = 0  # The number of the first row that it was offered.
    base: Belief | None = None  # What the model knew until then, if anything.
    arrivals: tuple[Rows, ...] = ()  # Rows that `gathered` has yet to append. Doing so for each would copy them all.

    @classmethod
    def empty(cls, shapes: tuple[torch.Size, torch.Size], like: torch.Tensor, seen: int, base: Belief | None) -> Memory:
        rows = Rows(*(like.new_empty(0, *shape) for shape in shapes))
        return cls(rows, np.zeros(0, np.int64), np.zeros(0), Schedule(seen + 1, seen + 1, seen, seen, seen), seen, base)

    def offered(self, rows: Rows) -> Memory:
        if self.schedule.review_at == NEVER:
            return self
        return self._replace(arrivals=(*self.arrivals, Rows(rows.x.clone(), rows.y.clone())))

    def gathered(self, seen: int) -> Memory:
        if not self.arrivals:
            return self
        rows = Rows.join([self.rows, *self.arrivals])
        count = rows.size - self.rows.size
        numbers, errors = np.r_[self.numbers, seen - count : seen], np.r_[self.errors, np.full(count, np.nan)]
        return self._replace(rows=rows, numbers=numbers, errors=errors, arrivals=())

    def revised(self, seen: int) -> Memory:
        """After the belief has changed so much that the errors no longer hold."""
        schedule = self.schedule._replace(revised_at=seen)
        return self._replace(errors=np.full_like(self.errors, np.nan), schedule=schedule)

    def is_whole(self, seen: int) -> bool:
        """Whether it holds every row that it was offered."""
        return self.rows.size == seen - self.first

    def take(self, index: np.ndarray) -> Memory:
        return self._replace(rows=self.rows.take(index), numbers=self.numbers[index], errors=self.errors[index])

    @property
    def sampled(self) -> int:
        """How many of its rows come before the latest, and are a fair sample of those that did."""
        return self.rows.size - min(LATEST_ROWS, self.rows.size // 2)

    def lots(self, seed: int) -> np.ndarray:
        """A random number in [0, 1) for each row, which never changes. The rows with the lowest are a fair sample."""
        return mix(self.numbers.astype(np.uint64) + np.uint64((seed + 1) << 31)) / 2.0**64

    def trimmed(self, size: int, lots: np.ndarray) -> Memory:
        """The latest rows stay, and then those with the lowest `lots`."""
        if self.rows.size <= size:
            return self
        lots = np.where(np.arange(len(lots)) < len(lots) - min(LATEST_ROWS, size // 2), lots, -np.inf)
        return self.take(np.sort(np.argpartition(lots, size)[:size]))

    def widened(self, columns: int) -> Memory:
        """With cells that are missing in a table's new columns."""
        x = pad(self.rows.x, (0, columns - self.rows.x.shape[1]), value=torch.nan)
        return self._replace(rows=Rows(x, self.rows.y))


def capacity(wanted: int, rows: Rows) -> int:
    """How many rows like these a memory holds."""
    return min(wanted, MAX_BYTES // (8 * (rows.x.shape[1:].numel() + rows.y.shape[1])))
