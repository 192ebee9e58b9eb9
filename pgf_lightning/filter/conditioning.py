"""From the belief about rows' numbers z to what their targets say about the weights. Each row sees those before it.

closed_form.py and row_by_row.py both stop before the first row that is surprising, or whose numbers are not sound,
so that it can be looked at by itself. Once that has been `checked`, they take it as it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pgf_lightning.filter.drift_tuning import Sensitivity
from pgf_lightning.filter.progression import Progress
from pgf_lightning.likelihoods import Summary


class Terms(NamedTuple):
    """How to absorb rows."""

    powers: Sequence[float]  # Of the likelihood, for each member: below 1 for a surprise, and in damped replay.
    watches: bool  # Whether to stop at a surprising row.
    tunes: bool = False  # Whether to find the `Sensitivity` to the process noise.
    checked: bool = False


class Conditioning(NamedTuple):
    """The arguments of `Belief.lift` for the first `size` rows, and what happened."""

    gain: Tensor
    shift: Tensor
    change: Tensor | None
    size: int
    forecast: Summary
    progress: tuple[Progress, ...] = ()
    sensitivity: Sensitivity | None = None
