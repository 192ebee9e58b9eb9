"""Telling a mistyped target from a real change. Units are the target's spread.

One gross outlier would ruin a Gaussian belief, so it is gated: absorbed with almost no weight.
A run of surprising rows is a real shift, so the belief is loosened until it can follow.
"""

import math
from collections.abc import Sequence

from pgf_lightning.filter.belief import Belief, Prior
from pgf_lightning.filter.noise import NoiseBelief

SURPRISING = 5.0  # Predictive standard deviations.
GROSS = 6.0  # Gating on surprise alone makes fits to noise-free data twelve times worse.
_ABSURD = 20.0  # Standard deviations of the noise.
SHIFT_RUN = 8  # This many suspect rows in a row are no accident.


def loosen_weights(belief: Belief, prior: Prior, biases: Sequence[int], jumps: Sequence[float]) -> Belief:
    """Free the output biases to follow `jumps`, and the rest in proportion. The mean stays."""
    added = prior.variance * 0.25 * min(1.0, max(jump**2 for jump in jumps))
    for index, jump in zip(biases, jumps, strict=False):
        added[index] += jump**2
    return Belief.of(belief.mean, belief.covariance + added.diag())


def loosen_noise(noise: NoiseBelief, residual: float) -> NoiseBelief:
    """Start again, from a level at which `residual` is believable."""
    fresh = NoiseBelief()
    level = fresh.mean + 2 * math.log(min(1.0, abs(residual))) if residual else noise.mean
    return fresh._replace(mean=max(noise.mean, level))


def revive_noise(noise: NoiseBelief, residual: float) -> NoiseBelief:
    """Repeated or noise-free rows drive the noise so low that the next real one would tear the belief apart."""
    level = 2 * math.log(residual / _ABSURD)
    return NoiseBelief(mean=level) if level > noise.mean else noise
