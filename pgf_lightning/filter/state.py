"""What the filter carries from row to row, and what it reports about each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.distributions import Prediction
from pgf_lightning.distributions.ensemble import mix_members
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.noise import Noise
from pgf_lightning.filter.progression import Progress
from pgf_lightning.likelihoods import Likelihood, Summary, Units


class FilterState(NamedTuple):
    """All that a filter has learnt. It is never changed: `_replace` makes a new one.

    Attributes:
        belief: The Gaussian over the weights: `mean` (M, D), `variance` (M, D) and `covariance` (M, D, D).
        prior: The independent Gaussians towards which forgetting moves the belief.
        noise: For each member and target, the Gaussian over the log of the noise variance.
        surprise_runs: For each member, how many of the latest rows in a run had a large innovation.
        updates: The steps so far, replay included.
    """

    belief: Belief
    prior: Prior
    noise: tuple[Noise, ...]
    surprise_runs: tuple[int, ...]
    updates: int = 0

    @property
    def expected_noise(self) -> list[list[float]]:
        """The noise variance that predictions use, for each member and target."""
        return [[level.expected for level in member] for member in self.noise]


class StepInfo(NamedTuple):
    """What one step did.

    Attributes:
        forecast: What each member predicted before it saw the target. For real targets, the output's mean and
            variance, each (M, T).
        y: The targets, (1, T).
        units: How the network's units related to the data's.
        noise: The noise before the step.
        progress: Each member's progression.
        gated: Whether any member took the row for an outlier.
        replayed: Whether the filter had seen the row before.
    """

    forecast: Summary
    y: Tensor
    units: Units
    noise: tuple[Noise, ...]
    progress: tuple[Progress, ...]
    gated: bool
    replayed: bool


def forecasts(likelihood: Likelihood, infos: Sequence[StepInfo]) -> Prediction:
    """What was predicted for each of these rows, each under the units and the noise of its time."""
    members = len(infos[0].noise)
    summary = tuple(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*(i.forecast for i in infos), strict=True))
    offsets, scales, stds, _ = zip(*(info.units for info in infos), strict=True)
    scale = torch.stack(scales * members)
    levels = [[level.expected for level in info.noise[member]] or [1.0] for member in range(members) for info in infos]
    noise = scale.new_tensor(levels) * scale.new_tensor(stds * members).square()
    units = Units(torch.stack(offsets * members), scale, stds[-1], noise)
    return mix_members(likelihood.predictive(summary, units), members)
