"""Finding out whether an iterable starts again with each pass, or moves on to other rows."""

from collections import Counter

import torch

from pgf_lightning._utils.rows import Rows, row_digests

_MOST_COINCIDING = 0.01  # The share of rows with a twin, up to which a row that comes again is the same row.


class MovingSource:
    """It has moved on once a later pass brings a row that the first had not, or more copies of one."""

    def __init__(self) -> None:
        self.has_moved_on = False
        self._counts, self._again = Counter[int](), Counter[int]()
        self._is_first_pass, self._coincide = True, False
        self._matched: list[Rows] = []  # In this pass. Where rows coincide, they may yet prove new.

    def end_pass(self) -> None:
        if self._is_first_pass:
            self._coincide = len(self._counts) < (1 - _MOST_COINCIDING) * self._counts.total()
        self._is_first_pass, self._again, self._matched = False, Counter(), []

    def sift(self, rows: Rows) -> Rows:
        """The rows to absorb. As it moves on, those include any that had only seemed to be replay."""
        digests = row_digests(torch.cat([rows.x.flatten(1), rows.y], 1).cpu().numpy()).tolist()
        if self._is_first_pass:
            self._counts.update(digests)
            return rows
        if not self.has_moved_on:
            self._again.update(digests)
            self._matched += [Rows.join([rows])] * self._coincide
            self.has_moved_on = any(self._again[digest] > self._counts[digest] for digest in digests)
            if not self.has_moved_on or self._coincide:
                return Rows.join(self._matched) if self.has_moved_on else rows
        if self._coincide:
            return rows
        known = torch.tensor([digest in self._counts for digest in digests], device=rows.x.device)
        self._counts.update(digests)
        return rows.without(known)
