"""Counts over first passes, so that replay changes none of them."""

from collections.abc import Sequence
from typing import NamedTuple

KEPT_OUTLIERS = 100


class Tally(NamedTuple):
    rows: int = 0
    capped: int = 0
    gated: int = 0
    outliers: tuple[int, ...] = ()  # The numbers of the latest gated rows.
    remote_run: int = 0  # How many of the latest rows had a remote input, without a break.

    def joined(self, others: Sequence["Tally"]) -> "Tally":
        """With the tallies of other members on the same rows."""
        outliers = sorted(set(self.outliers).union(*(other.outliers for other in others)))[-KEPT_OUTLIERS:]
        gated = self.gated + len(set(outliers) - set(self.outliers))
        capped = max(tally.capped for tally in (self, *others))
        return self._replace(capped=capped, gated=gated, outliers=tuple(outliers))
