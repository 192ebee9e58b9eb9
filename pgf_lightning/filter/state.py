"""What the filter carries from row to row, and what it reports about them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.distributions import Prediction
from pgf_lightning.distributions.outputs import GaussianOutputs
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.drift_tuning import DriftTuning
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.progression import Progress
from pgf_lightning.likelihoods import Likelihood, Summary, Units


class FilterState(NamedTuple):
    """All that a filter has learnt. It is never changed: `_replace` makes a new one.

    Attributes:
        belief: The Gaussian over the weights: `mean` (M, D), `variance` (M, D) and `covariance` (M, D, D).
        prior: The independent Gaussians that forgetting returns to, and whose variances bound the process noise.
        noise: For each member and target, the Gaussian over the log of the noise variance.
        updates: The rows so far, replay included.
        replayed: How many of those were replayed.
        tuning: What `process_noise="auto"` has found, once it has seen a row.
        anchor: The linearisation point, if a replay has fixed it. Otherwise it follows the mean, block by block.
        block: The block of rows that is under way, if any.
    """

    belief: Belief
    prior: Prior
    noise: NoiseBelief
    updates: int = 0
    replayed: int = 0
    tuning: DriftTuning | None = None
    anchor: Anchor | None = None
    block: OpenBlock | None = None

    @property
    def block_start(self) -> FilterState:
        return self.block.start if self.block else self

    def without_replay(self) -> FilterState:
        """For when the rows behind the anchor are gone. Its block must be closed."""
        return self._replace(anchor=self.anchor and Anchor(self.anchor.point))

    @property
    def point(self) -> Tensor:
        """Of the linearisation."""
        return self.anchor.point if self.anchor else self.block_start.belief.mean


class Anchor(NamedTuple):
    """A linearisation point that stays. The model is then linear, and rows in any order give the same belief.

    While it has a `precision`, the rows are at hand to replay, and Gaussian noise is taken from them too.
    """

    point: Tensor  # (M, D)
    precision: Tensor | None = None  # (M, D, D): replay's running one, with which it goes on from there.
    noise: NoiseBelief | None = None  # A fit's replay keeps its own too, so that looking at it changes no later pass.


class OpenBlock(NamedTuple):
    start: FilterState
    rows: Rows  # Since then: the network's inputs, and targets in the data's units.


class StepInfo(NamedTuple):
    """What the filter did with n rows in a run.

    Attributes:
        forecast: What each member predicted for each row before it saw the target. For real targets, the output's
            mean and variance, each (M, n, T). It is empty in replay.
        y: The targets, (n, T).
        units: How the network's units related to the data's.
        noise: The noise before these rows.
        progress: Each member's progression on the first row, then on the second. It is empty for a closed form.
    """

    forecast: Summary
    y: Tensor
    units: Units
    noise: NoiseBelief
    progress: tuple[Progress, ...] = ()

    @property
    def size(self) -> int:
        return self.y.shape[0]

    def part(self, start: int, stop: int) -> StepInfo:
        if stop - start == self.size:
            return self
        members = len(self.noise.mean)
        forecast = _like(self.forecast, [values[:, start:stop] for values in self.forecast])
        progress = self.progress[members * start : members * stop]
        return StepInfo(forecast, self.y[start:stop], self.units.part(start, stop), self.noise, progress)


def forecasts(likelihood: Likelihood, infos: Sequence[StepInfo]) -> Prediction:
    """What was predicted for each of these rows, each under the scale and the noise of its time, and one warp."""
    members = len(infos[0].noise.mean)

    def by_row(values: Sequence[Tensor]) -> Tensor:
        pairs = zip(values, infos, strict=True)
        return torch.cat([value.expand(members, info.size, -1) for value, info in pairs], 1).flatten(0, 1)

    summary = join_forecasts([info.forecast for info in infos])
    summary = _like(summary, [values.flatten(0, 1) for values in summary])
    if isinstance(summary, GaussianOutputs):  # The filter itself had no need to sum these up.
        summary = likelihood.summarize(summary)
    each = [info.units.with_noise(info.noise.expected) for info in infos]
    offset, scale, noise = (by_row([getattr(units, name) for units in each]) for name in ("offset", "scale", "noise"))
    units = each[-1]._replace(offset=offset, scale=scale, noise=noise)
    return units.pooled(likelihood.predictive(summary, units), members)


def join_forecasts(parts: Sequence[Summary], axis: int = 1) -> Summary:
    """By default, along their rows."""
    return (
        parts[0] if len(parts) == 1 else _like(parts[0], [torch.cat(each, axis) for each in zip(*parts, strict=True)])
    )


def _like(forecast: Summary, values: list[Tensor]) -> Summary:
    return GaussianOutputs(*values) if isinstance(forecast, GaussianOutputs) else tuple(values)
