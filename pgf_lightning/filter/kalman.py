"""The closed form of the progression for Gaussian noise on linearised outputs: an extended Kalman filter.

It is exact, faster, and still right for a target 30 standard deviations away, where samples are not.
"""

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief


def kalman_update(
    belief: Belief, covariance: Tensor, cross_covariance: Tensor, residuals: list[float], noise: list[float]
) -> Belief:
    """`covariance` (K, K) is that of the outputs, and `cross_covariance` (K, D) theirs with the weights."""
    if len(residuals) == 1:  # Scalars halve the number of tensor operations.
        total = max(covariance.item(), 0.0) + noise[0]
        mean = belief.mean.add(cross_covariance[0], alpha=residuals[0] / total)
        return belief.moved(mean, cross_covariance, cross_covariance.mul(-1 / total))
    residual, variances = covariance.new_tensor([residuals, noise])
    gain = torch.linalg.solve(covariance + variances.diag(), cross_covariance)
    return belief.moved(belief.mean.addmv(gain.T, residual), cross_covariance, -gain)
