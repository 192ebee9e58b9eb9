"""How real targets differ from a Gaussian with one noise level."""

from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.distributions.warped import ResidualShape, Warp

_FARTHEST = 3.0  # Standard deviations, beyond which the noise changes no further.
_RIDGE = 30.0  # The precision of each coefficient: a standard deviation of input changes the noise by about 20 %.
_SCORING_STEPS, _SCORING_RATE = 12, 0.8
_LARGEST_RATIO = 25.0  # A residual beyond five standard deviations counts as one of five.
_WIDEST_LOG = 7.0


class NoiseProfile(NamedTuple):
    """The log of the noise variance is linear in some of the network's inputs, and bends with the target's level."""

    inputs: Tensor  # (d,): their places.
    level: Tensor  # (inputs + 1, T): the additive model's weights and bias, for a prediction of variance 1.
    coefficients: Tensor  # (T, d + 5)

    @classmethod
    def flat(cls, inputs: Tensor, level: Tensor) -> NoiseProfile:
        return cls(inputs, level, level.new_zeros(level.shape[1], len(inputs) + 5))

    def __call__(self, x: Tensor) -> Tensor:
        """The noise variances (n, T) of the network's inputs x, relative to the model's noise level."""
        return (self._terms(x) @ self.coefficients[..., None])[..., 0].T.clamp(-_WIDEST_LOG, _WIDEST_LOG).exp()

    def fitted(self, x: Tensor, squares: Tensor) -> tuple[NoiseProfile, Tensor]:
        """To squared residuals (n, T), by Fisher scoring. Also returns the noise level (T,) that goes with it."""
        terms, scale = self._terms(x), squares.mean(0).clamp(min=1e-300)
        ridge = torch.full_like(terms[0, 0], _RIDGE).index_fill(0, self.inputs.new_tensor(-1), 0)
        inverse = torch.linalg.inv(terms.mT @ terms / 2 + ridge.diag())
        relative, weights = (squares / scale).T[..., None], torch.zeros_like(self.coefficients)[..., None]
        for _ in range(_SCORING_STEPS):
            ratios = (relative * (-terms @ weights).clamp(max=50).exp()).clamp(max=_LARGEST_RATIO)
            weights = weights + _SCORING_RATE * inverse @ (terms.mT @ (ratios - 1) / 2 - ridge[:, None] * weights)
        weights[:, -1] -= (terms @ weights).mean(1)
        profile = self._replace(coefficients=weights[..., 0])
        return profile, (squares / profile(x)).mean(0)

    def _terms(self, x: Tensor) -> Tensor:
        """(T, n, d + 5)"""
        level = self.level[-1].addmm(x[:, : len(self.level) - 1], self.level[:-1]).clamp(-_FARTHEST, _FARTHEST).T
        bends = [3 * level, 2 * level.abs(), 2 * (level - 1).relu(), 2 * (-level - 1).relu(), torch.ones_like(level)]
        inputs = x[:, self.inputs].clamp(-_FARTHEST, _FARTHEST).expand(len(level), -1, -1)
        return torch.cat([inputs, torch.stack(bends, 2)], 2)


class Response(NamedTuple):
    """The network learns (warp(y) − center) / std."""

    warp: Warp
    center: Tensor
    std: Tensor
    profile: NoiseProfile
    shape: ResidualShape
