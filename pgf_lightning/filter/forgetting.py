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
