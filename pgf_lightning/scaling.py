"""The location and spread of each column, robust to a mistyped cell."""

from typing import NamedTuple

import torch
from torch import Tensor

SETTLING_ROWS = 128


class Scale(NamedTuple):
    """Each field has the shape of one row. A column that has never varied has spread 0."""

    center: Tensor
    spread: Tensor
    settling: Tensor  # How many more rows may widen the spread of a column that began to vary late.
    settled: bool  # Whether `settling` is all 0, which saves looking for every row.

    @classmethod
    def of(cls, rows: Tensor) -> "Scale":
        """The mean and standard deviation of rows (n, ...), after clipping wild values."""
        ordered = rows.sort(dim=0).values
        median = ordered[len(rows) // 2]
        trimmed = max(1, len(rows) // 100) if len(rows) >= 8 else 0
        low, high = ordered[trimmed], ordered[-1 - trimmed]
        # A column that is nearly always the same, such as a rare category, is judged by its exceptions.
        deviations = (rows - median).abs()
        exception = deviations.masked_fill(deviations == 0, torch.nan).nanmedian(dim=0).values.nan_to_num()
        reach = 2 * torch.maximum(high - low, exception)
        clipped = rows.clamp(low - reach, high + reach) - median
        spread = torch.maximum(clipped.std(dim=0, correction=0), exception / 4)
        return cls(
            median + clipped.mean(dim=0),
            spread,
            torch.where(spread == 0, SETTLING_ROWS, 0),
            bool(spread.all()),
        )

    @classmethod
    def of_inputs(cls, rows: Tensor) -> "Scale":
        """As `of`, but indicators are only centred, so that a rare 1 never looks like an outlier.

        An indicator holds 0 and 1, and at most one value between them, with which its gaps were filled.
        """
        (low, high), filler = rows.aminmax(dim=0), rows.where(rows < 1, 0).amax(0)
        indicator = (low == 0) & (high == 1) & ((rows == 0) | (rows == 1) | (rows == filler)).all(0)
        scale = cls.of(rows)
        return scale._replace(spread=scale.spread.masked_fill(indicator, 1))

    @classmethod
    def of_range(cls, rows: Tensor) -> "Scale":
        """Maps each column to [−1, 1]."""
        low, high = rows.aminmax(dim=0)
        return cls.of(rows)._replace(center=(low + high) / 2, spread=(high - low) / 2)

    def standardize(self, rows: Tensor) -> Tensor:
        # Where the spread is 0, any other value counts as one unit away, as it would once absorbed.
        scaled = (rows - self.center).div_(self.spread)
        return scaled if self.settled else scaled.nan_to_num_(nan=0.0, posinf=1.0, neginf=-1.0)

    def settle(self, row: Tensor) -> "Scale":
        """Let columns that were constant take their spread from the first rows (1, ...) in which they vary."""
        if self.settled:
            return self
        moving = (row[0] != self.center) & (self.settling > 0)
        if not moving.any():
            return self
        spread = torch.where(moving, torch.maximum(self.spread, (row[0] - self.center).abs()), self.spread)
        settling = self.settling - moving.long()
        return Scale(self.center, spread, settling, not settling.any())

    @property
    def unit(self) -> Tensor:
        """The spread, or the column's own size where it has none."""
        return torch.where(self.spread > 0, self.spread, torch.where(self.center != 0, self.center.abs(), 1.0))
