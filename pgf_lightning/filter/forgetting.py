"""Forgetting a share of what the data has said. Both replay and drift use it."""

import torch

from pgf_lightning.filter.belief import Belief, Prior


def forget(belief: Belief, base: Belief | Prior, share: float) -> Belief:
    """Blend the natural parameters P = C⁻¹ and η = P m:  (P, η) ← (1 − share) (P, η) + share (P₀, η₀).

    That is a Kalman update of N(m, C / (1 − share)) by an observation m₀ of covariance C₀ / share,
    which never inverts C, however small it has become.
    """
    base = base.belief() if isinstance(base, Prior) else base
    if share >= 1:
        return base
    covariance = belief.covariance
    covariance = (covariance + covariance.T).div_(2 * (1 - share))
    root = torch.linalg.cholesky(covariance.add(base.covariance, alpha=1 / share))
    gain = torch.linalg.solve_triangular(root, covariance, upper=False)
    residual = torch.linalg.solve_triangular(root, (base.mean - belief.mean).unsqueeze(1), upper=False)
    return Belief.of(belief.mean.addmv(gain.T, residual[:, 0]), covariance.addmm_(gain.T, gain, alpha=-1))


def swap_prior(belief: Belief, old: Prior, new: Prior, share: float = 0.0) -> Belief | None:
    """Forget `share` of the data's part of the belief, and put the rest on another prior.

    None if that is no Gaussian, which happens only where rows have widened the belief beyond its prior.
    """
    root, failed = torch.linalg.cholesky_ex(belief.covariance)
    if failed:
        return None
    precision = torch.cholesky_inverse(root).mul_(1 - share)
    # The gradient of the new log density at the old mean, which a Newton step takes to the new one.
    slope = (new.mean - belief.mean) / new.variance - (1 - share) * (old.mean - belief.mean) / old.variance
    precision.diagonal().add_(1 / new.variance - (1 - share) / old.variance)
    root, failed = torch.linalg.cholesky_ex(precision)
    if failed:
        return None
    covariance = torch.cholesky_inverse(root).contiguous()
    return Belief.of(belief.mean.addmv(covariance, slope), covariance)
