"""Algorithm 1 of Winheim & Hanebeck (2025), written plainly: every step samples all the weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baselines.base import Baseline
from pgf_lightning.linalg import matrix_root
from pgf_lightning.model.priors import fan_in_prior
from pgf_lightning.networks import MLP

_MAX_STEPS = 50


@dataclass(kw_only=True)
class Algorithm1(Baseline):
    """With a known noise. `samples` (N, D) stand for N(0, I), and are used just as they are."""

    samples: Tensor
    redraws: bool = False  # Whether each step replaces them with fresh random ones.
    noise: float = 0.05  # A variance, on standardised targets.

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.start(x.shape[1])
        for row, target in zip(x, y.tolist(), strict=True):
            remaining = 1.0
            for _ in range(_MAX_STEPS):
                remaining -= self.step(row, target, remaining)
                if remaining <= 0:
                    break

    def start(self, num_inputs: int) -> None:
        self.network = MLP(num_inputs, self.hidden, 1, "relu")
        prior = fan_in_prior(self.network, (1.0, 1.0, 1.0), self.seed)
        self.mean, self.covariance = prior.mean[0].to(self.samples), prior.variance[0].diag().to(self.samples)

    def step(self, x: Tensor, y: float, remaining: float) -> float:
        """Apply a part of one row's likelihood, and return its size."""
        weights = self._draw()
        log_likelihood = -0.5 * (self.network.evaluate(weights, x[None]).flatten() - y).square() / self.noise
        gap = (log_likelihood.max() - log_likelihood.min()).item()
        size = min(remaining, math.log(len(weights)) / gap) if gap else remaining
        importance = torch.softmax(size * log_likelihood, dim=0).to(weights)
        self.mean = importance @ weights
        deviations = weights - self.mean
        self.covariance = (importance[:, None] * deviations).T @ deviations
        return size

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, float]:
        weights = self._draw()
        outputs = torch.cat([self.network.evaluate(weights, rows)[..., 0] for rows in x.split(32)], dim=1)
        return outputs.mean(0), outputs.var(0), self.noise

    def _draw(self) -> Tensor:
        if self.redraws:
            self.samples = torch.randn_like(self.samples)
        return torch.addmm(self.mean, self.samples, matrix_root(self.covariance).T)
