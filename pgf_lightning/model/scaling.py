"""The centre and standard deviation of each column."""

from typing import NamedTuple

import torch
from torch import Tensor

_FARTHEST = 20.0  # Standard deviations that an admitted value may lie from the centre.
_ROUND_OFF = 1e-14  # A column that varies by no more than this share of its size is measured by that size.


class Scale(NamedTuple):
    """Each field has the shape of one row. A column that has never varied has std 0."""

    center: Tensor
    std: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Scale:
        """The mean and standard deviation of rows (n, ...), after clipping wild values. NaN is left out."""
        ordered, count = rows.sort(dim=0).values, (~rows.isnan()).sum(0).clamp(min=1)
        trimmed = (count // 100).clamp(min=1) * (count >= 8)
        low, median, high = ordered.gather(0, torch.stack([trimmed, count // 2, count - 1 - trimmed])).nan_to_num()
        # A column that is nearly always the same takes its scale from its exceptions.
        deviations = (rows - median).abs()
        exception = column_medians(deviations.masked_fill(deviations == 0, torch.nan))
        reach = 2 * torch.maximum(high - low, exception)
        clipped = rows.clamp(low - reach, high + reach) - median
        shift = clipped.nansum(0) / count
        std = ((clipped - shift).square().nansum(0) / count).sqrt().maximum(exception / 4)
        return cls(median + shift, std.where((std == 0) | (std > _ROUND_OFF * median.abs()), median.abs()))

    @classmethod
    def of_inputs(cls, rows: Tensor) -> Scale:
        """Of rows without typos. No value ends far out, and indicators are only centred, however rare their ones."""
        center, std = cls.of(rows)
        std = std.maximum((rows - center).abs().nan_to_num().amax(0) / _FARTHEST)
        return cls(center, std.masked_fill(is_indicator(rows), 1))

    @classmethod
    def of_range(cls, rows: Tensor) -> Scale:
        """Maps each column to [−1, 1]."""
        low, high = rows.where(~rows.isnan(), column_medians(rows)).aminmax(dim=0)
        return cls((low + high) / 2, (high - low) / 2)

    def standardize(self, rows: Tensor) -> Tensor:
        """Where the std is 0, any other value counts as one unit away."""
        return (rows - self.center).div_(self.std).nan_to_num_(nan=0.0, posinf=1.0, neginf=-1.0)

    def differs_from(self, other: Scale, factor: float) -> Tensor:
        """Where the stds are that far apart, or the centres by as many stds less one."""
        smaller, larger = self.std.minimum(other.std), self.std.maximum(other.std)
        return (larger > factor * smaller) | ((self.center - other.center).abs() > (factor - 1) * larger)

    def example(self, standardized: bool | str) -> Tensor:
        """A row (1, ...) to try a network on. It is off the centre, where many a gradient is 0."""
        row = (self.center + 0.1 * self.std).unsqueeze(0)
        return self.standardize(row) if standardized else row

    @property
    def unit(self) -> Tensor:
        """The std, or the column's own size where it has none."""
        return torch.where(self.std > 0, self.std, torch.where(self.center != 0, self.center.abs(), 1.0))


def column_medians(rows: Tensor) -> Tensor:
    """The lower medians of what is not NaN, or else 0. On a GPU, torch's own is refused by `deterministic=True`."""
    if rows.device.type == "cpu":
        return rows.nanmedian(dim=0).values.nan_to_num()
    middle = ((~rows.isnan()).sum(0, keepdim=True) - 1).clamp(min=0) // 2
    return rows.sort(dim=0).values.gather(0, middle)[0].nan_to_num()


def is_indicator(rows: Tensor) -> Tensor:
    """Which columns hold 0 and 1, and at most one value between them, with which their gaps were filled."""
    (low, high), filler = rows.aminmax(dim=0), rows.where(rows < 1, 0).amax(0)
    return (low == 0) & (high == 1) & ((rows == 0) | (rows == 1) | (rows == filler)).all(0)
