"""One fit's passes over its rows. Later passes are replay, by stochastic expectation propagation.

Filtering a row twice would count it twice. So before a block of b of the n rows is absorbed again, the
share b / n of what this fit has learnt is forgotten. The rows' total weight stays n.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief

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


def fingerprint(*tensors: Tensor) -> int:
    """A positive 63-bit digest of the tensors' shapes and values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return int.from_bytes(digest.digest()[:8]) >> 1 | 1


def epoch_order(size: int, epoch: int, seed: int, shuffle: bool) -> Tensor:
    """The order of one pass. Replay is always shuffled: it needs blocks that are alike."""
    if epoch == 0 and not shuffle:
        return torch.arange(size)
    # NumPy promises never to change RandomState's stream, so a run resumes the same after an upgrade.
    return torch.from_numpy(np.random.RandomState([seed, epoch]).permutation(size))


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

    def name_rows(self, positions: Sequence[int]) -> list[str]:
        """What the user calls the rows at these positions of the first pass."""
