"""One fit's passes over its rows. Later passes are replay, by stochastic expectation propagation.

Filtering a row twice would count it twice. So before a block of b of the n rows is absorbed again, the
share b / n of what this fit has learnt is forgotten. The rows' total weight stays n.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Structure

_BLOCKS = 4
_UNDAMPED_PASSES = 5


class Fit(NamedTuple):
    first_row: int  # How many rows the model had seen before this fit.
    base: Belief | None  # Its belief at that point. None stands for the prior.
    size: int = 0  # Rows in one pass, or 0 while that is unknown.
    absorbed: int = 0  # Rows so far, over all passes.
    rows_id: int = 0  # Fingerprints of the rows and of their order, or 0 if the loader has none.
    order_id: int = 0
    gated: frozenset[int] = frozenset()  # Replay gates only the rows that the first pass did.

    @property
    def replaying(self) -> bool:
        return 0 < self.size <= self.absorbed

    @property
    def epoch_and_position(self) -> tuple[int, int]:
        return divmod(self.absorbed, self.size) if self.size else (0, self.absorbed)

    def advanced(self) -> "Fit":
        return Fit(*self[:3], self.absorbed + 1, *self[4:])  # Several times faster than _replace.

    @property
    def power(self) -> float:
        """Late passes replace only a part of each row's effect, so that the belief settles."""
        return min(1.0, _UNDAMPED_PASSES / (self.absorbed // self.size))

    def share_to_forget(self) -> float:
        """Before the next replayed row: the share of the block that it opens, or else 0."""
        position, block = self.absorbed % self.size, math.ceil(self.size / _BLOCKS)
        return self.power * min(block, self.size - position) / self.size if position % block == 0 else 0.0


def affordable_passes(rows: int, structure: Structure, seconds: float) -> int:
    """From a fixed model of two cores' speed, and not from the clock, so that a fit is reproducible."""
    one_row = 2.5e-4 + (4e-10 if structure.dense_sizes else 2e-9) * structure.num_values
    one_pass = rows * one_row + _BLOCKS * 3e-11 * sum(size**3 for size in structure.dense_sizes)
    return max(int(seconds / one_pass), 1)


@runtime_checkable
class ResumableRows(Protocol):
    """A training loader that knows its rows, and starts wherever the model has got to."""

    rows_id: int
    order_id: int
    cursor: Callable[[], tuple[int, int]]  # Set by the model. Gives the epoch and the position within it.

    def __len__(self) -> int: ...

    def upcoming(self, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` rows of this pass, from the cursor on."""

    def known_rows(self) -> tuple[Tensor, Tensor]:
        """The rows to take scales from."""

    def name_position(self, position: int) -> str:
        """What the user calls the row at this position of the first pass."""
