"""What every likelihood provides. K is the number of network outputs, and T the number of targets."""

from typing import NamedTuple

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from pgf_lightning.distributions import CategoricalPrediction, Prediction
from pgf_lightning.distributions.ensemble import mix_members
from pgf_lightning.distributions.mixture import MixturePrediction
from pgf_lightning.distributions.outputs import GaussianOutputs, Outputs, SampledOutputs
from pgf_lightning.distributions.warped import WarpedPrediction
from pgf_lightning.likelihoods.response import Response

SAME_READING = 1e-3  # Values closer than this many standard deviations are one and the same.

Summary = tuple[Tensor, ...]
"""The few numbers that a prediction keeps for each row. Summaries of chunks concatenate along dim 0."""


class Units(NamedTuple):
    """How the network's units relate to the data's: y = offset + scale · output. Tensors are (..., T).

    Under a `response`, that y is the warped target.
    """

    offset: Tensor
    scale: Tensor
    target_std: Tensor  # In the network's units: 1 if the targets are standardised.
    target_variance: Tensor
    noise: Tensor  # The noise variance in the network's units.
    stuck: Tensor | None = None  # (k, T): targets that a stuck source keeps sending.
    response: Response | None = None
    relative_noise: Tensor | None = None  # (n, T): of the rows that these units are `at`.
    member_weights: Tensor | None = None  # Only for classes, or under a `response`. By default they are equal.

    @classmethod
    def of(cls, offset: Tensor, scale: Tensor, target_std: Tensor) -> Units:
        return cls(offset, scale, target_std, target_std.square(), torch.ones_like(scale))

    def standardize(self, y: Tensor) -> Tensor:
        return ((self.response.warp(y) if self.response else y) - self.offset).div_(self.scale)

    def at(self, x: Tensor) -> Units:
        """For rows with these inputs to the network."""
        return self._replace(relative_noise=self.response.profile(x)) if self.response else self

    def part(self, start: int, stop: int) -> Units:
        return self if self.relative_noise is None else self._replace(relative_noise=self.relative_noise[start:stop])

    def is_fresh(self, y: Tensor) -> Tensor:
        """Which of the targets y (n, T) say something about the noise, as (1, n, 1)."""
        assert self.stuck is not None
        same = (self.standardize(y)[:, None] - self.standardize(self.stuck)).abs() <= SAME_READING * self.target_std
        return ~same.all(2).any(1).view(1, -1, 1)

    def with_noise(self, shares: Tensor) -> Units:
        """Take each member's variances (M, T), as shares of the targets' variance. The noise becomes (M, 1 or n, T)."""
        return Units(*self[:4], self.noise_of(shares), *self[5:]) if shares.shape[1] else self

    def noise_of(self, shares: Tensor) -> Tensor:
        noise = (shares * self.target_variance).unsqueeze(1)
        return noise if self.relative_noise is None else noise * self.relative_noise

    def pooled(self, parts: Prediction, members: int) -> Prediction:
        """The members' predictions as one, in the data's units."""
        mixed = mix_members(parts, members, self.member_weights)
        return WarpedPrediction(mixed, self.response.warp, self.response.shape) if self.response else mixed


class Likelihood:
    """How targets arise from the network's K outputs. For one of your own, subclass it and write `distribution`.

    Attributes:
        outputs_per_target: How many outputs each target needs.
        standardizes_targets: Whether `distribution` describes targets scaled to mean 0 and standard deviation 1.

    Examples:
        >>> class WaitingTime(Likelihood):
        ...     def distribution(self, outputs):
        ...         return torch.distributions.Exponential(rate=torch.exp(-outputs))
    """

    outputs_per_target = 1
    classifies = False
    standardizes_targets = False
    has_noise_level = False  # Whether each target has one noise variance, which is known or learnt.

    def distribution(self, outputs: Tensor) -> Distribution:
        """The distribution of the targets, of batch shape (..., T), given network outputs (..., K)."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution(outputs)")

    def num_outputs(self, y: Tensor) -> int:
        """K, for targets like y (n, T)."""
        return self.outputs_per_target * y.shape[1]

    def accepts(self, num_outputs: int, y: Tensor) -> bool:
        """Whether a user's network with this many outputs can model targets like y."""
        return num_outputs == self.num_outputs(y)

    def check(self, y: Tensor, num_outputs: int | None) -> None:
        """Raise a ValueError if y (n, T) holds impossible targets. K is None while it can still grow."""

    def check_methods(self, y: Tensor, num_outputs: int, units: Units) -> None:
        """Raise a ValueError unless a user's class works as the filter will call it, here on the targets y (1, T)."""
        name = type(self).__name__
        for value in vars(self).values():
            if isinstance(value, nn.Parameter | nn.Module) or (isinstance(value, Tensor) and value.requires_grad):
                raise ValueError(
                    f"{name} holds a parameter, which would never be learnt. Make it a further output of the network, "
                    "by raising outputs_per_target, or hold a plain number"
                )
        if type(self).log_prob.__module__.startswith("pgf_lightning."):
            return
        rule = f"{name}.log_prob(outputs, y, units) must map outputs (M, N, K) and targets (1, T) or (M, T) to (M, N)"
        outputs = y.new_full((2, 3, num_outputs), 0.5)
        try:
            shapes = {tuple(self.log_prob(outputs, each, units).shape) for each in (y, y.expand(2, -1))}
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(f"{rule}, but it fails: {error}") from error
        if shapes != {(2, 3)}:
            raise ValueError(f"{rule}, but for M = 2 and N = 3 it gives {sorted(shapes)}")

    def offset_and_scale(self, center: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """The network's units, given the targets' statistics."""
        return (center, std) if self.standardizes_targets else (torch.zeros_like(center), torch.ones_like(center))

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        """log p(y | outputs) up to a constant, as (M, N), for outputs (M, N, K) and raw targets (1, T) or (M, T)."""
        distribution = self.distribution(outputs.flatten(0, 1))
        if distribution.batch_shape != (expected := (outputs.shape[:2].numel(), y.shape[1])):
            raise ValueError(
                f"{type(self).__name__}.distribution must keep the targets' axis: expected batch shape "
                f"{expected}, received {tuple(distribution.batch_shape)}"
            )
        targets = units.standardize(y)[:, None].expand(*outputs.shape[:2], -1).flatten(0, 1)
        return distribution.log_prob(targets).sum(1).view(outputs.shape[:2])

    def mean(self, outputs: Tensor, units: Units) -> Tensor:
        """E[y | outputs] in raw units, as (..., T). For classes, their probabilities."""
        if isinstance(distribution := self.distribution(outputs), distributions.Categorical):
            return distribution.probs.squeeze(-2)
        return units.offset + units.scale * distribution.mean

    def latent(self, units: Units) -> tuple[Tensor, Tensor]:
        """The offset and scale, (K,) or scalars, that give the network's outputs their meaning in raw units."""
        return units.scale.new_zeros(()), units.scale.new_ones(())

    def summarize(self, outputs: Outputs) -> Summary:
        return outputs.mean, outputs.covariance

    def predictive(self, summary: Summary, units: Units) -> Prediction:
        if isinstance(self.distribution(summary[0][:1]), distributions.Categorical):
            probs = SampledOutputs(self.mean(GaussianOutputs(*summary).samples, units))
            return CategoricalPrediction(probs.mean, probs.variance)
        return MixturePrediction(summary[0], summary[1], self.distribution, units.offset, units.scale)


class LocationLikelihood(Likelihood):
    """y = output + noise. The summary starts with that output's mean and variance, each (n, T)."""

    standardizes_targets = True
    has_noise_level = True

    def log_evidence(self, residual: Tensor, output_variance: Tensor, noise_variance: Tensor) -> Tensor:
        """log p(residual) up to a constant, with the output integrated out."""
        variance = output_variance + noise_variance
        return variance.log().addcdiv_(residual.square(), variance).mul_(-0.5)

    def mean(self, outputs: Tensor, units: Units) -> Tensor:
        return units.offset + units.scale * outputs[..., : len(units.target_std)]

    def latent(self, units: Units) -> tuple[Tensor, Tensor]:
        return units.offset, units.scale

    def summarize(self, outputs: Outputs) -> Summary:
        return outputs.mean, outputs.variance

    def raw_moments(self, summary: Summary, units: Units) -> tuple[Tensor, Tensor]:
        """The mean and the epistemic variance in raw units."""
        return torch.addcmul(units.offset, units.scale, summary[0]), units.scale.square() * summary[1].clamp(min=0)
