"""The centre and standard deviation of each column, robust to a mistyped cell."""

from typing import NamedTuple

import torch
from torch import Tensor

WARMUP_ROWS = 128


class Scale(NamedTuple):
    """Each field has the shape of one row. A column that has never varied has std 0."""

    center: Tensor
    std: Tensor
    warmup_left: Tensor  # How many more rows may widen the std of a column that began to vary late.
    final: bool  # Whether `warmup_left` is all 0, which saves looking for every row.

    @classmethod
    def of(cls, rows: Tensor) -> "Scale":
        """The mean and standard deviation of rows (n, ...), after clipping wild values."""
        ordered = rows.sort(dim=0).values
        median = ordered[len(rows) // 2]
        trimmed = max(1, len(rows) // 100) if len(rows) >= 8 else 0
        low, high = ordered[trimmed], ordered[-1 - trimmed]
        # A column that is nearly always the same takes its scale from its exceptions.
        deviations = (rows - median).abs()
        exception = deviations.masked_fill(deviations == 0, torch.nan).nanmedian(dim=0).values.nan_to_num()
        reach = 2 * torch.maximum(high - low, exception)
        clipped = rows.clamp(low - reach, high + reach) - median
        std = torch.maximum(clipped.std(dim=0, correction=0), exception / 4)
        return cls(median + clipped.mean(dim=0), std, torch.where(std == 0, WARMUP_ROWS, 0), bool(std.all()))

    @classmethod
    def of_inputs(cls, rows: Tensor) -> "Scale":
        """As `of`, but indicators are only centred, so that a rare 1 never looks like an outlier.

        An indicator holds 0 and 1, and at most one value between them, with which its gaps were filled.
        """
        (low, high), filler = rows.aminmax(dim=0), rows.where(rows < 1, 0).amax(0)
        indicator = (low == 0) & (high == 1) & ((rows == 0) | (rows == 1) | (rows == filler)).all(0)
        scale = cls.of(rows)
        return scale._replace(std=scale.std.masked_fill(indicator, 1))

    @classmethod
    def of_range(cls, rows: Tensor) -> "Scale":
        """Maps each column to [−1, 1]."""
        low, high = rows.aminmax(dim=0)
        return cls.of(rows)._replace(center=(low + high) / 2, std=(high - low) / 2)

    def standardize(self, rows: Tensor) -> Tensor:
        # Where the std is 0, any other value counts as one unit away, as it would once absorbed.
        scaled = (rows - self.center).div_(self.std)
        return scaled if self.final else scaled.nan_to_num_(nan=0.0, posinf=1.0, neginf=-1.0)

    def moving(self, rows: Tensor) -> Tensor:
        """Where rows (n, ...) depart from a column that was constant, and that may still widen."""
        return (rows != self.center) & (self.warmup_left > 0)

    def widened(self, rows: Tensor) -> tuple["Scale", "Scale"]:
        """Let such columns take their std from the first rows in which they vary.

        Returns the scale after these rows, and one whose std (n, ...) is that of each row's time.
        """
        if not (moving := self.moving(rows)).any():
            return self, self
        moving &= moving.cumsum(0) <= self.warmup_left
        stds = ((rows - self.center).abs() * moving).cummax(0).values.maximum(self.std)
        warmup_left = self.warmup_left - moving.sum(0)
        return Scale(self.center, stds[-1].clone(), warmup_left, not warmup_left.any()), self._replace(std=stds)

    def example(self, standardized: bool | str) -> Tensor:
        """A row (1, ...) to try a network on. It is off the centre, where many a gradient is 0."""
        row = (self.center + 0.1 * self.std).unsqueeze(0)
        return self.standardize(row) if standardized else row

    @property
    def unit(self) -> Tensor:
        """The std, or the column's own size where it has none."""
        return torch.where(self.std > 0, self.std, torch.where(self.center != 0, self.center.abs(), 1.0))
