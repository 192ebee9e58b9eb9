"""Process noise that tunes itself, by asking of each row whether larger past steps would have predicted it better.

The trace h follows how the mean would move if log q rose. A row's score along h, and a term for the variance that q
adds, give the slope of its log predictive density in log q. That is scaled by its Fisher information, and climbed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.base import changed
from pgf_lightning.linalg import diagonal

_FIRST, _LEAST, _MOST = 1e-6, 1e-8, 0.1  # Of q. From 1e-8, a fast drift would be lost for thousands of rows.
_RATE, _CLIP = 0.1, 5.0  # A rate of 0.3 is unstable. Without the clip, heavy tails steer q.
_MOST_FALL = 0.5  # Of log q in one block, which damps the sawtooth after a burst.
_VARIANCE_WEIGHT = 0.7  # Below 1, because on stationary labels that term pushes q up.
_MEMORY = 1000  # Rows, of the trace and of the information.
_EARLY_DECAY = 5  # The trace also keeps only (rows before / rows now) to this power, or learning would look like drift.


class Sensitivity(NamedTuple):
    """Of rows' whitened numbers u, each (M, n k, 1)."""

    lag: Tensor  # How their means would move with log q, given the rows before each.
    share: Tensor | float  # The share of their variance that comes from the weights.


class DriftTuning(NamedTuple):
    log_process_noise: Tensor  # (M, 1)
    information: Tensor  # (M, 1): a running mean over the rows.
    trace: Tensor  # (M, D)
    rows: int = 0
    evidence: Tensor | None = None  # (M, n, 2): the slope and information of each row so far in this block.

    @classmethod
    def of(cls, mean: Tensor) -> DriftTuning:
        return cls(
            torch.full_like(mean[:, :1], math.log(_FIRST)), torch.zeros_like(mean[:, :1]), torch.zeros_like(mean)
        )

    def observe(self, gain: Tensor, shift: Tensor, change: Tensor | None, found: Sensitivity, rows: int) -> DriftTuning:
        """Take note of `rows` rows, given what `Belief.lift` gets for them."""
        lag, share = found
        change = torch.full_like(shift, -1) if change is None else change
        pulled, narrowed = changed(change, lag), change * share
        own = diagonal(narrowed.unflatten(1, (-1, change.shape[2]))).reshape(shift.shape)
        slope = shift * lag + _VARIANCE_WEIGHT / 2 * (share * shift.square() + own)
        information = _VARIANCE_WEIGHT**2 / 2 * narrowed.square().sum(2, keepdim=True) - lag * pulled
        evidence = torch.cat([slope, information], 2).unflatten(1, (rows, -1)).sum(2)
        trace = self.trace + ((shift + changed(narrowed, shift) + pulled).mT @ gain)[:, 0]
        return self._replace(
            trace=trace, evidence=evidence if self.evidence is None else torch.cat([self.evidence, evidence], 1)
        )

    def step(self, start: DriftTuning, updates: int) -> DriftTuning:
        """End a block that began with `start`, after `updates` earlier rows."""
        assert self.evidence is not None
        slopes, informations = self.evidence.unbind(2)
        size = slopes.shape[1]
        rows, total = self.rows + size, updates + size
        information = self.information.lerp(informations.mean(1, keepdim=True), size / min(rows, _MEMORY))
        steps = (slopes / information.clamp(min=1e-24).sqrt()).clamp_(-_CLIP, _CLIP)
        log = self.log_process_noise + (_RATE * steps.sum(1, keepdim=True)).clamp_(min=-_MOST_FALL)
        # The floor falls so that the variance it adds keeps pace with the posterior's, which falls as 1 / rows.
        log = log.clamp_(math.log(min(max(rows**-2, _LEAST), _FIRST)), math.log(_MOST))
        decay = min((1 - 1 / _MEMORY) ** size, (updates / total) ** _EARLY_DECAY)
        return DriftTuning(log, information, self.trace.add(start.trace, alpha=decay - 1), rows)
