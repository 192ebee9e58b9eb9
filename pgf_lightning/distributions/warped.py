"""Predictions of targets that the model has learnt on another scale, with residuals of any shape."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from pgf_lightning._utils.chunking import in_chunks
from pgf_lightning._utils.interpolation import interpolate
from pgf_lightning.distributions.base import Prediction, Shape

NORMAL_KNOTS = (-3.3, -2.6, -2.1, -1.645, -0.8, 0.0, 0.8, 1.645, 2.1, 2.6, 3.3)
_NODES, _FARTHEST_NODE = 61, 4.5
_CHUNK_ROWS = 4096


class Warp(NamedTuple):
    """A Box–Cox transform of each target. Each field is (T,).

    Beyond the range that was seen it goes on as a straight line, since an exponential extrapolates badly.
    """

    power: Tensor
    shift: Tensor
    low: Tensor
    high: Tensor
    floor: Tensor  # 0 for a target that has never been negative, and otherwise −∞.

    def __call__(self, y: Tensor) -> Tensor:
        inside = y.clamp(self.low, self.high)
        return ((inside + self.shift).log() * self.power).expm1() / self.power + (y - inside) * self.slope(inside)

    def slope(self, y: Tensor) -> Tensor:
        return (y.clamp(self.low, self.high) + self.shift) ** (self.power - 1)

    def inverse(self, warped: Tensor) -> Tensor:
        inside = warped.clamp(*self(torch.stack([self.low, self.high])))
        y = ((inside * self.power).log1p() / self.power).exp() - self.shift
        return y + (warped - inside) / self.slope(y)


class ResidualShape(NamedTuple):
    """What rows that were left out say about predictions on the warped scale."""

    quantiles: Tensor  # (T, Q): of the standardised residuals, where a Gaussian has `NORMAL_KNOTS`.
    gain: Tensor  # (T,): the factor under which the predicted means average to the target's.

    @classmethod
    def gaussian(cls, like: Tensor) -> ResidualShape:
        return cls(like.new_tensor(NORMAL_KNOTS).repeat(len(like), 1), torch.ones_like(like))


class WarpedPrediction(Prediction):
    """A rising function of a standard normal, which has its mean and variance on the warped scale from `latent`.

    What would fall below the warp's floor lies at it. `log_prob` is the density before that.
    """

    support = constraints.real

    def __init__(self, latent: Prediction, warp: Warp, shape: ResidualShape) -> None:
        super().__init__(latent.batch_shape, validate_args=False)
        self._warp, self._shape, columns = warp, shape, (len(latent.mean), len(warp.power))
        self._center, self._deviation = latent.mean.reshape(columns), latent.stddev.reshape(columns)
        self._epistemic_share = latent.epistemic_variance / latent.variance
        self._knots = ResidualShape.gaussian(shape.gain).quantiles

    @property
    def mean(self) -> Tensor:
        return self._moments[0].squeeze(1)

    @property
    def variance(self) -> Tensor:
        return self._moments[1].squeeze(1)

    @property
    def epistemic_variance(self) -> Tensor:  # type: ignore[override]
        return self.variance * self._epistemic_share

    @property
    def noise_variance(self) -> Tensor:  # type: ignore[override]
        return self.variance * (1 - self._epistemic_share)

    def icdf(self, value: Tensor) -> Tensor:
        return self._targets(self._by_column(torch.special.ndtri(value)), self._center, self._deviation).squeeze(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        normal = self._center.new_empty(*sample_shape, *self._center.shape).normal_()
        return self._targets(normal, self._center, self._deviation).squeeze(-1)

    def cdf(self, value: Any) -> Tensor:
        y = self._by_column(self.align(value))
        return torch.special.ndtr(self._normal(y)[0]).masked_fill(y < self._warp.floor, 0).squeeze(-1)

    def log_prob(self, value: Any) -> Tensor:
        normal, slope = self._normal(self._by_column(self.align(value)))
        return (slope.log() - (normal.square() + math.log(2 * math.pi)) / 2).squeeze(-1)

    @cached_property
    def _moments(self) -> list[Tensor]:
        nodes = torch.linspace(-_FARTHEST_NODE, _FARTHEST_NODE, _NODES).to(self._center).view(-1, 1, 1)
        weights, nodes = (-nodes.square() / 2).softmax(0), nodes.expand(-1, 1, self._center.shape[1])

        def moments(rows: Tensor) -> list[Tensor]:
            values = self._targets(nodes, *rows.unbind(1))
            mean = (weights * values).sum(0)
            return [mean, (weights * (values - mean).square()).sum(0)]

        return in_chunks(moments, torch.stack([self._center, self._deviation], 1), _CHUNK_ROWS)

    def _by_column(self, values: Tensor) -> Tensor:
        values = values.to(self._center) + self._center.new_zeros(self.batch_shape)
        return values.unsqueeze(-1) if len(self.batch_shape) == 1 else values

    def _targets(self, normal: Tensor, center: Tensor, deviation: Tensor) -> Tensor:
        residuals, _ = interpolate(normal, self._knots, self._shape.quantiles)
        return (self._shape.gain * self._warp.inverse(center + deviation * residuals)).maximum(self._warp.floor)

    def _normal(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `_targets`, and its slope."""
        y = y / self._shape.gain
        residuals = (self._warp(y) - self._center) / self._deviation
        normal, slope = interpolate(residuals, self._shape.quantiles, self._knots)
        return normal, slope * self._warp.slope(y) / (self._deviation * self._shape.gain)
