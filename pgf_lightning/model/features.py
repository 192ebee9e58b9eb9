"""From a table's cells to the network's inputs.

A cell is one number: a value, a date in days, a time as a share of a day, or a category's code. NaN is missing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

Kind = Literal["number", "date", "time", "category", "text", "empty"]
"""Text is taken for categories, unless it proves to be an identifier."""

MAX_CATEGORIES = 30  # In a plain MLP, where each costs as many weights as there are units. Rarer ones count as missing.
_WITHOUT_INPUT = ("baseline", "identifier")


class Feature(NamedTuple):
    """One input, or a note on why there is none.

    Of two categories, the `baseline` needs no input. A `gap` marks a column's missing and unknown cells. The
    `surprise` marks those of all columns that have had none, and so widens the prediction. Where a column has an
    `unseen` feature, that takes its unknown categories.
    """

    column: int
    role: Literal["value", "sine", "cosine", "category", "baseline", "identifier", "gap", "unseen", "surprise"]
    key: float = 0.0  # A category's code, or a cycle's period in days.
    fill: float = 0.0  # For a missing or unknown cell.

    @property
    def name(self) -> tuple[int, str, float]:
        return self.column, self.role, self.key


@dataclass(frozen=True)
class Features:
    kinds: tuple[Kind, ...]
    items: tuple[Feature, ...]
    all_levels: int | None = None  # How many categories all columns may have together. None caps each column instead.
    _plans: dict[torch.device, _Plan] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, kinds: tuple[Kind, ...], x: Tensor, y: Tensor | None = None, all_levels: int | None = None) -> Features:
        """Those that the cells x (n, columns) call for. Among too many levels, the targets y decide."""
        columns, items = x.T.cpu().numpy(), list[Feature]()
        levels = _chosen_levels(kinds, columns, y, all_levels)
        for index, (kind, cells) in enumerate(zip(kinds, columns, strict=True)):
            items += _of_column(index, kind, cells, levels.get(index), is_additive=all_levels is not None)
        return cls(kinds, (*items, Feature(0, "surprise")), all_levels)

    @cached_property
    def inputs(self) -> list[Feature]:
        return [feature for feature in self.items if feature.role not in _WITHOUT_INPUT]

    def __call__(self, x: Tensor, filled: bool = True) -> Tensor:
        """The inputs (n, features). Unless `filled`, missing values stay NaN."""
        plan = self._plan(x.device)
        unknown = plan.unknown(x)
        gaps = plan.gaps(x, unknown)
        flags = torch.cat([gaps, unknown & ~gaps, (gaps & plan.lacks_gap).any(1, keepdim=True)], 1)
        values = torch.cat([x, flags], 1).index_select(1, plan.sources)
        if len(plan.categories):
            values = (values == plan.keys).where(plan.is_category, values)
        for wave, places in plan.waves:
            angles = 2 * math.pi * (values[:, places] / plan.keys[places] % 1).round(decimals=7)
            values[:, places] = wave(angles).round(decimals=12)
        fills = plan.fills if filled else plan.fills.masked_fill(plan.is_value, math.nan)
        return fills.where(unknown.index_select(1, plan.columns) & plan.takes_fill, values)

    def unseen(self, x: Tensor) -> Tensor:
        """Which cells hold a category that has no feature."""
        return self._plan(x.device).unknown(x) & ~x.isnan()

    def lacks(self, x: Tensor) -> Tensor:
        """Which rows hold something that deserves a new feature."""
        plan = self._plan(x.device)
        unknown = plan.unknown(x)
        gaps = plan.gaps(x, unknown) & plan.lacks_gap
        return (gaps | (~x.isnan() & (plan.is_unused | (unknown & plan.has_room)))).any(1)

    def extended(self, fresh: Features, x: Tensor) -> Features:
        """With what is new in `fresh`, which was taken from x, at the end. Earlier rows keep their inputs."""
        items, known = list(self.items), {feature.name for feature in self.items}
        closed = {feature.column for feature in self.items if feature.role == "identifier"}
        taken = defaultdict[int, set[float]](set)
        for feature in _categories(items):
            taken[feature.column].add(feature.key)
        for feature in (feature for feature in fresh.items if feature.column not in closed):
            if feature.role in ("category", "baseline"):
                own, count = taken[feature.column], sum(map(len, taken.values()))
                has_room = count < self.all_levels or not own if self.all_levels else len(own) < MAX_CATEGORIES
                if feature.key not in own and has_room:
                    own.add(feature.key)
                    items.append(feature._replace(role="category", fill=0.0))
            elif feature.name not in known:
                items.append(feature)
        plan = replace(self, items=tuple(items))._plan(x.device)  # noqa: SLF001
        # The rows before a column's first cell all lacked it, whether or not any of them is in x.
        gaps = (plan.gaps(x, plan.unknown(x)).any(0) | self._plan(x.device).is_unused) & plan.lacks_gap
        return replace(self, items=(*items, *(Feature(column, "gap") for column in gaps.nonzero()[:, 0].tolist())))

    def _plan(self, device: torch.device) -> _Plan:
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
        # The cells are followed by a flag for each column's gaps, one for its unseen categories, and the surprise.
        blocks = marks("gap") + 2 * marks("unseen") + 3 * marks("surprise")
        self.sources, self.takes_fill = self.columns + blocks * len(features.kinds), blocks == 0
        waves = (torch.sin, marks("sine")), (torch.cos, marks("cosine"))
        self.waves = [(wave, marked.nonzero()[:, 0]) for wave, marked in waves if marked.any()]

        categories, levels = _categories(features.items), count("category", "baseline")
        self.categories = tensor([feature.column for feature in categories], torch.int64)
        self.codes, self.has_categories = tensor([feature.key for feature in categories]), levels > 0
        used, open_ = count("value", "sine") + levels > 0, count("identifier") == 0
        self.is_unused, self.lacks_gap = open_ & ~used, used & (count("gap") == 0)
        has_room = len(categories) < features.all_levels if features.all_levels else levels < MAX_CATEGORIES
        self.has_room, self.has_unseen = open_ & self.has_categories & has_room, count("unseen") > 0

    def gaps(self, x: Tensor, unknown: Tensor) -> Tensor:
        """The `unknown` cells that no `unseen` feature takes."""
        return x.isnan().where(self.has_unseen, unknown)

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


def _chosen_levels(
    kinds: tuple[Kind, ...], columns: np.ndarray, y: Tensor | None, all_levels: int | None
) -> dict[int, np.ndarray]:
    """The codes that get a feature, for each column of categories."""
    codes, scores = dict[int, np.ndarray](), dict[int, np.ndarray]()
    targets = None if y is None or all_levels is None else _centred_ranks(y[:, 0].cpu().numpy())
    for index, (kind, cells) in enumerate(zip(kinds, columns, strict=True)):
        if kind in ("category", "text") and (is_known := ~np.isnan(cells)).any():
            own, places, counts = np.unique(cells[is_known], return_inverse=True, return_counts=True)
            if kind == "category" or not is_identifier(len(own), len(places)):
                # How far the level's targets stand out.
                sums = counts if targets is None else np.bincount(places, targets[is_known])
                codes[index], scores[index] = own, sums**2 / counts + 1e-9 * counts
    if all_levels is None:
        return {at: own[np.sort(np.argsort(-scores[at], kind="stable")[:MAX_CATEGORIES])] for at, own in codes.items()}
    pooled = np.sort(np.concatenate([[-np.inf] * (all_levels + 1), *scores.values()]))
    return {
        at: own[(scores[at] > pooled[-all_levels - 1]) | (own == own[scores[at].argmax()])] for at, own in codes.items()
    }


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")) / len(values) - 1


def _of_column(
    index: int, kind: Kind, cells: np.ndarray, levels: np.ndarray | None, is_additive: bool
) -> Iterator[Feature]:
    known = cells[~np.isnan(cells)]
    if not len(known):
        return
    if kind in ("category", "text"):
        if levels is None:
            yield Feature(index, "identifier")
            return
        codes, counts = np.unique(known, return_counts=True)
        counts, is_pair = counts[np.isin(codes, levels)], len(codes) == len(levels) == 2
        for position, (code, count) in enumerate(zip(levels.tolist(), counts, strict=True)):
            # A share in place of 0 or 1 would make the column look like a measurement.
            fill = float(2 * count > counts.sum() and not is_additive)
            yield Feature(index, "baseline" if is_pair and not position else "category", code, fill)
        if is_additive:
            yield Feature(index, "unseen")
        else:
            known = known[np.isin(known, levels)]
    elif kind != "time":
        yield Feature(index, "value", fill=float(np.median(known)))
    if kind in ("date", "time"):
        span, has_times = np.ptp(known), kind == "time" or np.ptp(known % 1) > 1e-6
        has_weeks = span >= (2 if is_additive else 14)  # A narrow layer can't stand in for the cycle until then.
        for period in [1.0, 0.5] * bool(has_times) + [7.0] * bool(has_weeks) + [365.2425] * bool(span >= 300):
            yield Feature(index, "sine", period, float(np.sin(2 * np.pi * known / period).mean()))
            yield Feature(index, "cosine", period, float(np.cos(2 * np.pi * known / period).mean()))
    if len(known) < len(cells):
        yield Feature(index, "gap")
