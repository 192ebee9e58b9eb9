"""What the filter carries from row to row, and what it reports about each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.judging import Noise
from pgf_lightning.filter.progression import Progress
from pgf_lightning.likelihoods import Likelihood, Summary, Units
from pgf_lightning.mixtures import mix_members
from pgf_lightning.predictions import Prediction


class FilterState(NamedTuple):
    belief: Belief
    prior: Prior
    noise: tuple[Noise, ...]
    surprises: tuple[int, ...]  # How many of the latest rows were surprising, without a break.
    updates: int = 0  # So far, replay included.


class UpdateInfo(NamedTuple):
    """Diagnostics of one update, with the forecast that was made before the target was seen."""

    forecast: Summary  # With one row for each member.
    y: Tensor
    units: Units
    noise: tuple[Noise, ...]
    progress: tuple[Progress, ...]
    gated: bool  # By any member.
    replayed: bool


def forecasts(likelihood: Likelihood, infos: Sequence[UpdateInfo]) -> Prediction:
    """What was predicted for each of these rows, each under the units and the noise of its time."""
    members = len(infos[0].noise)
    summary = tuple(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*(i.forecast for i in infos), strict=True))
    offsets, scales, spreads, _ = zip(*(info.units for info in infos), strict=True)
    scale = torch.stack(scales * members)
    levels = [[level.expected for level in info.noise[member]] or [1.0] for member in range(members) for info in infos]
    noise = scale.new_tensor(levels) * scale.new_tensor(spreads * members).square()
    units = Units(torch.stack(offsets * members), scale, spreads[-1], noise)
    return mix_members(likelihood.predictive(summary, units), members)
