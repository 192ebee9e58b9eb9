"""All that stands between a user's rows and the network: features, scales, the gate, and any layout and warp."""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgf_lightning._utils.rows import Rows
from pgf_lightning.likelihoods.response import Response
from pgf_lightning.model.features import Features, Kind
from pgf_lightning.model.gate import Bounds, Gate, has_repeats, stuck_targets
from pgf_lightning.model.layout import Layout
from pgf_lightning.model.scaling import Scale


class Rules(NamedTuple):
    """What the settings and the kinds of a table's columns say about an encoding."""

    kinds: tuple[Kind, ...] | None  # None for arrays, whose columns are the inputs.
    standardize: bool | Literal["range"]
    gates_inputs: bool
    gates_targets: bool
    all_levels: int | None  # How many categories all columns may have together. None caps each column instead.

    def gate(self, start: Gate, rows: Rows, earlier: int = 0) -> Gate:
        """`start`, widened by these rows."""
        judged = [kind in ("number", "date") for kind in self.kinds] if self.kinds else True
        inputs = torch.tensor(judged, device=rows.x.device) & self.gates_inputs
        return start.widened(rows, inputs, self.gates_targets, earlier)


class Encoding(NamedTuple):
    features: Features | None
    inputs: Scale  # Of the features.
    targets: Scale
    gate: Gate
    rows: int  # How many it was taken from.
    layout: Layout | None = None  # Of an additive model.
    response: Response | None = None
    noise_correlation: Tensor | None = None  # (T, T), once several targets have shown one.
    member_weights: Tensor | None = None  # (M,), once an additive model has been anchored.

    @classmethod
    def of(cls, rows: Rows, rules: Rules, features: Features | None = None, gate: Gate | None = None) -> Encoding:
        """Features and a gate that are not given come from the rows too."""
        gate = gate or rules.gate(Gate.open(rows), rows)
        x, y = admitted if (admitted := rows.without(gate.excludes(rows))).size else rows
        features = features or (rules.kinds and Features.of(rules.kinds, x, y, rules.all_levels)) or None
        scale = Scale.of_range if rules.standardize == "range" else Scale.of_inputs
        return cls(features, scale(features(x, filled=False) if features else x), Scale.of(y), gate, rows.size)

    @property
    def shapes(self) -> tuple[torch.Size, torch.Size]:
        """Of one row's x and y."""
        return self.gate.inputs.center.shape, self.targets.center.shape

    def expanded(self, x: Tensor) -> Tensor:
        return self.features(x) if self.features else x

    def is_unusual(self, rows: Rows, grows: bool) -> Tensor:
        """Which rows this encoding was not made for. Only one that `grows` can take new features."""
        outside = self.gate.excludes(rows)
        if self.response:
            outside |= (rows.y < self.response.warp.floor).any(1)
        return outside | self.features.lacks(rows.x) if grows and self.features else outside

    def readings(self, x: Tensor) -> Tensor:
        """The standardised inputs without those of dates and times, which move on whatever else happens."""
        inputs = self.inputs.standardize(self.expanded(x))
        if not self.features:
            return inputs.flatten(1)
        return inputs[:, [self.features.kinds[each.column] not in ("date", "time") for each in self.features.inputs]]

    def with_stuck_targets(self, rows: Rows, latest: int) -> Encoding:
        """Look for them in `rows`, if the `latest` of these hint at any."""
        if not has_repeats(rows.y[-latest:], self.targets.unit):
            return self
        stuck = stuck_targets(self.readings(rows.x), rows.y, self.targets.unit)
        return self._replace(gate=self.gate._replace(stuck=stuck))

    def with_kinds(self, kinds: tuple[Kind, ...]) -> Encoding:
        """For a table with further columns, or whose empty ones have got a kind."""
        assert self.features
        added = 0, len(kinds) - len(self.features.kinds)
        center, reach, limit = self.gate.inputs
        bounds = Bounds(pad(center, added), pad(reach, added), pad(limit, added, value=torch.inf))
        return self._replace(features=replace(self.features, kinds=kinds), gate=self.gate._replace(inputs=bounds))
