"""Which values are taken for typos, and which targets for the repeats of a stuck source.

One gross error would ruin a Gaussian belief. But a typo is alone, where a heavy tail has company: so a value is set
aside only while a wide gap parts it, and few others, from the rest of its column.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.likelihoods.base import SAME_READING
from pgf_lightning.model.scaling import column_medians, is_indicator

# Setting a row aside for its input costs only that row. Doing so for its target biases the mean.
_INPUT_COMPANY_SHARE, _TARGET_COMPANY = 0.005, 3
_BURST, _BURST_ROWS = 8, 256  # So many values among the latest rows are company, however long the stream.
_INPUT_GAP, _TARGET_GAP = 10.0, 2.5  # For Gaussian columns, about 35 and 9 standard deviations.
_FEW_ROWS = 32  # Among so few values gaps arise by chance, and must be twice as wide.
_LEAST_ROWS = 8
_REPEATS, _MOST_STUCK = 8, 16


class Bounds(NamedTuple):
    """Each field has the shape of one row. The limit is infinite for a column that is not judged."""

    center: Tensor
    reach: Tensor  # How far the admitted values have lain from it.
    limit: Tensor  # How far a value may.

    @classmethod
    def open(cls, row: Tensor) -> Bounds:
        return cls(torch.zeros_like(row), torch.zeros_like(row), torch.full_like(row, math.inf))

    def excludes(self, values: Tensor) -> Tensor:
        return ((values - self.center).abs_() > self.limit).flatten(1).any(1)

    def widened(self, values: Tensor, judged: Tensor | bool, company: int, gap: float, earlier: int) -> Bounds:
        """To admit whatever has company among `values` (n, ...). These bounds came from `earlier` rows."""
        is_new, count = self.limit.isinf(), (~values.isnan()).sum(0)
        center = column_medians(values).where(is_new, self.center)
        sizes = (values - center).abs().nan_to_num()
        sizes = torch.cat([sizes.new_zeros(max(company, _BURST), *center.shape), sizes])
        floor = sizes[-_BURST_ROWS:].topk(_BURST, dim=0).values[-1].maximum(self.reach)
        largest = sizes.topk(company, dim=0).values.maximum(floor.masked_fill(is_indicator(values), 1))
        count = count + earlier * ~is_new
        gaps = gap * (1 + _FEW_ROWS / count.double())
        apart = (largest[:-1] > gaps * largest[1:]) & (largest[1:] > 0) & (count >= _LEAST_ROWS)
        reach = largest[1:].where(apart, largest[0]).amin(0)
        limit = (gaps * reach).maximum(self.limit.masked_fill(is_new, 0))
        return Bounds(center, reach, limit.where((count > 0) & judged, math.inf))


class Gate(NamedTuple):
    inputs: Bounds
    targets: Bounds
    stuck: Tensor | None = None  # (k, T)

    @classmethod
    def open(cls, rows: Rows) -> Gate:
        return cls(Bounds.open(rows.x[0]), Bounds.open(rows.y[0]))

    def excludes(self, rows: Rows) -> Tensor:
        return self.inputs.excludes(rows.x) | self.targets.excludes(rows.y)

    def widened(self, rows: Rows, inputs: Tensor | bool, targets: bool, earlier: int = 0) -> Gate:
        """`inputs` and `targets` say which columns are judged."""
        company = max(_TARGET_COMPANY, round(_INPUT_COMPANY_SHARE * rows.size))
        return self._replace(
            inputs=self.inputs.widened(rows.x, inputs, company, _INPUT_GAP, earlier),
            targets=self.targets.widened(rows.y, targets, _TARGET_COMPANY, _TARGET_GAP, earlier),
        )


def has_repeats(y: Tensor, unit: Tensor) -> bool:
    """A quick test, without which `stuck_targets` would find nothing."""
    readings = (y[:, 0] / (SAME_READING * unit[0])).round().sort().values
    return bool((readings[_REPEATS - 1 :] == readings[: 1 - _REPEATS]).any())


def stuck_targets(inputs: Tensor, y: Tensor, unit: Tensor) -> Tensor | None:
    """The targets (k, T) that keep coming with the same standardised inputs, among rows that otherwise differ.

    They would make the noise look small. A target that is just common, as 0 is among claims, has varied inputs.
    """
    _, groups, counts = (y[:, 0] / (SAME_READING * unit[0])).round().unique(return_inverse=True, return_counts=True)
    common, stuck = counts.topk(min(_MOST_STUCK, len(counts))), []
    for group in common.indices[common.values >= _REPEATS].tolist():
        own = inputs[groups == group].flatten(1)
        same = (own - column_medians(own)).abs() <= 10 * SAME_READING
        if same.all(1).double().mean() >= 0.9:
            stuck.append(column_medians(y[groups == group]))
    return torch.stack(stuck) if stuck and (counts < _REPEATS).sum() >= 2 * _REPEATS else None
