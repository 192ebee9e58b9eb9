"""The extended Kalman filter over all weights, with a full covariance and a fixed noise."""

from dataclasses import dataclass

from torch import Tensor

from baselines.base import Baseline
from pgf_lightning.model.priors import fan_in_prior
from pgf_lightning.networks import MLP


@dataclass(kw_only=True)
class EKF(Baseline):
    noise: float = 0.05  # A variance, on standardised targets.
    prior_gain: float = 1.0  # The prior variance is this over the fan-in.
    activation: str = "relu"

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.network = MLP(x.shape[1], self.hidden, 1, self.activation)
        prior = fan_in_prior(self.network, (1.0, 1.0, self.prior_gain), self.seed)
        self.mean, self.covariance = prior.mean, prior.variance[0].diag()
        for row, target in zip(x, y, strict=True):
            output, jacobian = (part.flatten() for part in self.network.linearize(self.mean, row[None]))
            cross = self.covariance @ jacobian
            gain = cross / (cross @ jacobian + self.noise)
            self.mean += gain * (target - output)
            self.covariance.addr_(gain, cross, alpha=-1)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, float]:
        outputs, jacobians = (part[0] for part in self.network.linearize(self.mean, x))
        return outputs, (jacobians @ self.covariance * jacobians).sum(1), self.noise
