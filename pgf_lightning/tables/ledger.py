"""Which rows of its tables a model has learnt, so that one which comes again is not counted twice."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgf_lightning._utils.order import mix

UNLEARNT = 2**62
MAX_ROWS = 2**24  # The earliest are forgotten beyond it.
_CHANCE = 1e-4  # That two unrelated tables share a run which is taken for proof.
_LONGEST_RUN = 200

_Part = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Ledger:
    """For each row, in its table's order: a digest, and the model's count of rows at which it is learnt.

    A fit enters its rows ahead of time. However it ends, the model's count then says which it has reached.
    """

    parts: tuple[_Part, ...] = ()

    @cached_property
    def entries(self) -> _Part:
        return _joined(self.parts)

    def find(self, digests: np.ndarray, are_keys: bool) -> np.ndarray:
        """Where each of a table's rows stands in the ledger, or −1."""
        known = self.entries[0]
        places = _places(digests, known)
        if are_keys or (places < 0).all():
            return places
        counts = np.unique(known, return_counts=True)[1]
        by_chance = len(digests) * counts[counts > 1].sum() / len(known)  # Good and Turing's estimate.
        if (places >= 0).sum() > 2 * by_chance + 4 * math.sqrt(by_chance):
            return places
        # Rows often coincide here, so only a long run of matches proves anything. In a sorted table, a very long one.
        alike = max((counts * (counts - 1)).sum() / len(known) ** 2, np.mean(known[1:] == known[:-1]))
        run = min(
            math.ceil(math.log(_CHANCE / len(known) / len(digests)) / math.log(min(alike, 0.99))),
            _LONGEST_RUN,
            len(known),
        )
        both_ways = _runs(digests, known, run), _runs(digests[::-1], known, run)[::-1]
        return max(both_ways, key=lambda places: (places >= 0).sum())

    def has_learnt(self, digest: int, seen: int) -> bool:
        return any((learnt_at[digests == digest] < seen).any() for digests, learnt_at in self.parts)

    def learnt_at(self, places: np.ndarray) -> np.ndarray:
        return np.append(self.entries[1], UNLEARNT)[places]

    def entered(
        self, digests: np.ndarray, learnt_at: np.ndarray, seen: int, places: np.ndarray | None = None
    ) -> Ledger:
        """With a table's rows in place of those at `places`. Rows entered beyond the `seen` were never reached."""
        parts = list(self.parts)
        if places is not None:
            others = np.setdiff1d(np.arange(len(self.entries[0])), places)
            parts = [(self.entries[0][others], self.entries[1][others])]
        if parts:  # Only the latest table can have been entered ahead of time.
            parts[-1] = parts[-1][0], np.where(parts[-1][1] < seen, parts[-1][1], UNLEARNT)
        parts.append((digests, learnt_at))
        # Joining parts of like size keeps them few, at a cost for each row that hardly grows.
        while len(parts) > 2 and len(parts[-3][0]) <= len(parts[-2][0]):
            parts[-3:-1] = [_joined(tuple(parts[-3:-1]))]
        while sum(len(part[0]) for part in parts[1:]) > MAX_ROWS:
            del parts[0]
        return Ledger(tuple(parts))


def _joined(parts: tuple[_Part, ...]) -> _Part:
    digests, learnt_at = (np.concatenate([np.zeros(0, np.int64), *(part[side] for part in parts)]) for side in (0, 1))
    return digests[-MAX_ROWS:], learnt_at[-MAX_ROWS:]


def _places(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The k-th copy of a value is matched with its k-th copy among the `known`."""
    own, theirs = np.argsort(values, kind="stable"), np.argsort(known, kind="stable")
    values, known, places = values[own], known[theirs], np.empty(len(values), np.int64)
    wanted = np.searchsorted(known, values) + np.arange(len(values)) - np.searchsorted(values, values)
    places[own] = np.append(theirs, -1)[np.where(wanted < np.searchsorted(known, values, side="right"), wanted, -1)]
    return places


def _runs(values: np.ndarray, known: np.ndarray, length: int) -> np.ndarray:
    def windows(digests: np.ndarray) -> np.ndarray:
        hashes = np.zeros(max(len(digests) - length + 1, 0), np.uint64)
        for offset in range(length):
            hashes = mix(hashes + digests[offset : offset + len(hashes)].astype(np.uint64))
        return hashes

    starts, places = _places(windows(values), windows(known)), np.full(len(values), -1)
    found = np.flatnonzero(starts >= 0)
    for offset in range(length):
        places[found + offset] = starts[found] + offset
    return places
