"""The predict step, by which the filter follows a world that changes.

Under process noise q, a weight of prior variance v follows  θ ← θ₀ + a (θ − θ₀) + N(0, q),  with a² = 1 − q / v.
That adds q to a small variance, but can never take it past v. θ₀ is the mean at the start of the block. The prior's
mean in its place would hold back a stream whose level travels far.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.projection import Projection

_MOST_LOST = 0.5  # 1 − a², at most. A block divides by a power of a.


class Drift(NamedTuple):
    center: Tensor  # θ₀
    variance: Tensor  # v
    loss: Tensor  # 1 − a², (M, D).

    @classmethod
    def of(cls, center: Tensor, prior: Prior, process_noise: Tensor | float) -> Drift:
        loss = (process_noise / prior.variance).clamp_(max=_MOST_LOST)
        return cls(center, prior.variance, loss)

    @property
    def log_decay(self) -> Tensor:
        """log a"""
        return (-self.loss).log1p_().div_(2)

    def predict(self, belief: Belief, rows: int) -> Belief:
        """Let the time of `rows` rows pass."""
        loss = self.loss if rows == 1 else self.log_decay.mul_(2 * rows).expm1_().neg_()
        decay, added = (1 - loss).sqrt_(), loss * self.variance
        return belief.rescaled(decay, added)._replace(mean=self.center.lerp(belief.mean, decay))

    def project(self, belief: Belief, center: Tensor, jacobian: Tensor, rows: int) -> Projection:
        """The outputs of `rows` rows, with a step after each. `center` is what they would be without the steps.

        In φ = θ₀ + a⁻ᵗ (θ − θ₀), the weights just wander: by row t they have gained the variance v (a⁻²ᵗ − 1), and the
        row's Jacobian is J aᵗ. So lift the result as usual, and then `predict` turns φ back into θ.
        """
        times = torch.arange(rows, dtype=center.dtype, device=center.device).view(-1, 1, 1)
        logs, by_row = times * self.log_decay[:, None, None], jacobian.unflatten(1, (rows, -1))
        decayed = (by_row * logs.exp()).flatten(1, 2)
        center = center.baddbmm(decayed - jacobian, (belief.mean - self.center)[..., None])
        # J aᵗ v (a⁻²ᵗ − 1) = −2 J v sinh(t log a)
        gained = (by_row * logs.sinh_().mul_(self.variance[:, None, None])).flatten(1, 2)
        cross_covariance = belief.times(decayed).add_(gained, alpha=-2)
        return Projection(center, cross_covariance.bmm(decayed.mT), cross_covariance, decayed.bmm)
