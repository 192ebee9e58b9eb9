"""From a table's cells to the network's inputs.

A cell is one number: a value, a date in days, a time as a share of a day, or a category's code. NaN is missing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

Kind = Literal["number", "date", "time", "category", "text", "empty"]
"""Text is taken for categories, unless it proves to be an identifier."""

MAX_CATEGORIES = 30  # Rarer ones count as missing. Each costs as many weights as there are units.
_WITHOUT_INPUT = ("baseline", "identifier")


class Feature(NamedTuple):
    """One input, or a note on why there is none.

    Of two categories, the `baseline` needs no input. A `gap` marks a column's missing and unknown cells. The
    `surprise` marks those of all columns that have had none, and so widens the prediction.
    """

    column: int
    role: Literal["value", "sine", "cosine", "category", "baseline", "identifier", "gap", "surprise"]
    key: float = 0.0  # A category's code, or a cycle's period in days.
    fill: float = 0.0  # For a missing or unknown cell.

    @property
    def name(self) -> tuple[int, str, float]:
        return self.column, self.role, self.key


@dataclass(frozen=True)
class Features:
    kinds: tuple[Kind, ...]
    items: tuple[Feature, ...]
    _plans: dict[torch.device, "_Plan"] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, kinds: tuple[Kind, ...], x: Tensor) -> "Features":
        """Those that the cells x (n, columns) call for."""
        columns = enumerate(zip(kinds, x.T.cpu().numpy(), strict=True))
        items = (feature for index, (kind, cells) in columns for feature in _of_column(index, kind, cells))
        return cls(kinds, (*items, Feature(0, "surprise")))

    @cached_property
    def inputs(self) -> list[Feature]:
        return [feature for feature in self.items if feature.role not in _WITHOUT_INPUT]

    def __call__(self, x: Tensor, filled: bool = True) -> Tensor:
        """The inputs (n, features). Unless `filled`, missing values stay NaN."""
        plan = self._plan(x.device)
        unknown, values = plan.unknown(x), x[:, plan.columns]
        if len(plan.categories):
            values = (values == plan.keys).where(plan.is_category, values)
        for wave, places in plan.waves:
            angles = 2 * math.pi * (values[:, places] / plan.keys[places] % 1).round(decimals=7)
            values[:, places] = wave(angles).round(decimals=12)
        gaps = unknown[:, plan.columns]
        values = (plan.fills if filled else plan.fills.masked_fill(plan.is_value, math.nan)).where(gaps, values)
        values = gaps.where(plan.is_gap, values)
        return (unknown & plan.lacks_gap).any(1, keepdim=True).where(plan.is_surprise, values)

    def lacks(self, x: Tensor) -> Tensor:
        """Which rows hold something that deserves a new feature."""
        plan = self._plan(x.device)
        unknown = plan.unknown(x)
        return ((unknown & plan.lacks_gap) | (~x.isnan() & (plan.is_unused | (unknown & plan.has_room)))).any(1)

    def extended(self, fresh: "Features", x: Tensor) -> "Features":
        """With what is new in `fresh`, which was taken from x, at the end. Earlier rows keep their inputs."""
        items, known = list(self.items), {feature.name for feature in self.items}
        closed = {feature.column for feature in self.items if feature.role == "identifier"}
        for feature in (feature for feature in fresh.items if feature.column not in closed):
            if feature.role in ("category", "baseline"):
                taken = [other.key for other in _categories(items) if other.column == feature.column]
                if feature.key not in taken and len(taken) < MAX_CATEGORIES:
                    items.append(feature._replace(role="category", fill=0.0))
            elif feature.name not in known:
                items.append(feature)
        plan = Features(self.kinds, tuple(items))._plan(x.device)  # noqa: SLF001
        # The rows before a column's first cell all lacked it, whether or not any of them is in x.
        gaps = (plan.unknown(x).any(0) | self._plan(x.device).is_unused) & plan.lacks_gap
        return Features(self.kinds, (*items, *(Feature(column, "gap") for column in gaps.nonzero()[:, 0].tolist())))

    def _plan(self, device: torch.device) -> "_Plan":
        if device not in self._plans:
            self._plans[device] = _Plan(self, device)
        return self._plans[device]


class _Plan:
    """The features as tensors, so that all columns are expanded at once."""

    def __init__(self, features: Features, device: torch.device) -> None:
        def tensor(values: Sequence[float], dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        def count(*roles: str) -> Tensor:
            own = [feature.column for feature in features.items if feature.role in roles]
            return tensor(own, torch.int64).bincount(minlength=len(features.kinds))

        def marks(role: str) -> Tensor:
            return tensor([feature.role == role for feature in features.inputs], torch.bool)

        columns, _, keys, fills = zip(*features.inputs, strict=True)
        self.columns, self.keys, self.fills = tensor(columns, torch.int64), tensor(keys), tensor(fills)
        self.is_value, self.is_category = marks("value"), marks("category")
        self.is_gap, self.is_surprise = marks("gap"), marks("surprise")
        waves = (torch.sin, marks("sine")), (torch.cos, marks("cosine"))
        self.waves = [(wave, marked.nonzero()[:, 0]) for wave, marked in waves if marked.any()]

        categories, levels = _categories(features.items), count("category", "baseline")
        self.categories = tensor([feature.column for feature in categories], torch.int64)
        self.codes, self.has_categories = tensor([feature.key for feature in categories]), levels > 0
        used, open_ = count("value", "sine") + levels > 0, count("identifier") == 0
        self.is_unused, self.lacks_gap = open_ & ~used, used & (count("gap") == 0)
        self.has_room = open_ & self.has_categories & (levels < MAX_CATEGORIES)

    def unknown(self, x: Tensor) -> Tensor:
        """The cells that are missing, or of a category that has no feature."""
        if not len(self.categories):
            return x.isnan()
        matches = torch.zeros_like(x).index_add_(1, self.categories, (x[:, self.categories] == self.codes).double())
        return (matches == 0).where(self.has_categories, x.isnan())


def is_identifier(distinct: int, cells: int) -> bool:
    """Or free text: too few of a column's cells agree for it to hold categories."""
    return distinct > max(20, cells / 2)


def _categories(features: Sequence[Feature]) -> list[Feature]:
    return [feature for feature in features if feature.role in ("category", "baseline")]


def _of_column(index: int, kind: Kind, cells: np.ndarray) -> Iterator[Feature]:
    known = cells[~np.isnan(cells)]
    if not len(known):
        return
    if kind in ("category", "text"):
        codes, counts = np.unique(known, return_counts=True)
        if kind == "text" and is_identifier(len(codes), len(known)):
            yield Feature(index, "identifier")
            return
        common = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
        known = known[np.isin(known, codes[common])]
        for position in common.tolist():
            # A share in place of 0 or 1 would make the column look like a measurement.
            fill, is_baseline = float(2 * counts[position] > len(known)), len(codes) == 2 and not position
            yield Feature(index, "baseline" if is_baseline else "category", float(codes[position]), fill)
    elif kind != "time":
        yield Feature(index, "value", fill=float(np.median(known)))
    if kind in ("date", "time"):
        span, has_times = np.ptp(known), kind == "time" or np.ptp(known % 1) > 1e-6
        for period in [1.0, 0.5] * bool(has_times) + [7.0] * bool(span >= 14) + [365.2425] * bool(span >= 300):
            yield Feature(index, "sine", period, float(np.sin(2 * np.pi * known / period).mean()))
            yield Feature(index, "cosine", period, float(np.cos(2 * np.pi * known / period).mean()))
    if len(known) < len(cells):
        yield Feature(index, "gap")
