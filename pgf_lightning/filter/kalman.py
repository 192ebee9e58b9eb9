"""The closed form of the progression for Gaussian noise on linearised outputs: an extended Kalman filter.

It is exact, faster, and still right for a target 30 standard deviations away, where samples are not.
"""

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief, project


def kalman_update(
    belief: Belief, covariance: Tensor, cross_covariance: Tensor, errors: Tensor, noise: Tensor
) -> Belief:
    """For the outputs' covariance (M, K, K), theirs with the weights (M, K, D), and errors and noise (M, 1, K)."""
    if covariance.shape[1] == 1:  # Needs no whitening.
        change = covariance.clamp(min=0).add_(noise).reciprocal_()
        return belief.lift(cross_covariance, errors * change, change.neg_())
    total = covariance + noise[:, 0].diag_embed()
    whitened = project(errors[:, 0], total, torch.cat([cross_covariance, errors.mT], 2)).gain
    return belief.lift(whitened[..., :-1], whitened[..., -1:].mT, -torch.ones_like(noise[:, 0]).diag_embed())
