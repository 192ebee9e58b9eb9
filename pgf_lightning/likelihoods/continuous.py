"""Likelihoods for real-valued targets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pgf_lightning.distributions.continuous import GaussianPrediction, StudentTPrediction
from pgf_lightning.distributions.outputs import Outputs
from pgf_lightning.likelihoods.base import LocationLikelihood, Summary, Units


@dataclass(frozen=True)
class Gaussian(LocationLikelihood):
    """Gaussian noise with one variance for each target."""

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        return (outputs - units.standardize(y.unsqueeze(1))).square_().div_(-2 * units.noise).sum(2)

    def predictive(self, summary: Summary, units: Units) -> GaussianPrediction:
        return GaussianPrediction(*self.raw_moments(summary, units), units.scale.square() * units.noise)


@dataclass(frozen=True)
class StudentT(LocationLikelihood):
    """Heavy-tailed noise, for data with outliers. The model's noise variance is the t's squared scale.

    Args:
        df: Degrees of freedom, above 2 so that the variance exists. Smaller is more tolerant.
    """

    df: float = 4.0

    def __post_init__(self) -> None:
        if not 2 < self.df < math.inf:
            raise ValueError(f"df must be a finite number above 2, not {self.df}")

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        ratios = (outputs - units.standardize(y.unsqueeze(1))).square_() / (self.df * units.noise)
        return -0.5 * (self.df + 1) * ratios.log1p_().sum(2)

    def log_evidence(self, residual: Tensor, output_variance: Tensor, noise_variance: Tensor) -> Tensor:
        # The sum of a Gaussian and a t has no closed form. This t has its variance and its tails.
        variance = output_variance * (self.df - 2) / self.df + noise_variance
        return -0.5 * (variance.log() + (self.df + 1) * torch.log1p(residual.square() / (self.df * variance)))

    def predictive(self, summary: Summary, units: Units) -> StudentTPrediction:
        return StudentTPrediction(*self.raw_moments(summary, units), units.scale.square() * units.noise, self.df)


@dataclass(frozen=True)
class Heteroscedastic(LocationLikelihood):
    """Gaussian noise that varies with the input. The outputs are T means, then T log variances."""

    outputs_per_target = 2
    has_noise_level = False  # `units.noise` stays fixed, as the level that the log variances start from.

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        means, logs = outputs.chunk(2, dim=2)
        return -0.5 * (logs + (means - units.standardize(y.unsqueeze(1))).square() * (-logs).exp() / units.noise).sum(2)

    def latent(self, units: Units) -> tuple[Tensor, Tensor]:
        level = (units.scale.square() * units.noise).log()
        return torch.cat([units.offset, level]), torch.cat([units.scale, torch.ones_like(level)])

    def summarize(self, outputs: Outputs) -> Summary:
        (mean, log_mean), (variance, log_variance) = outputs.mean.chunk(2, 1), outputs.variance.chunk(2, 1)
        return mean, variance, (log_mean + log_variance / 2).clamp(max=50).exp()

    def predictive(self, summary: Summary, units: Units) -> GaussianPrediction:
        noise = units.scale.square() * units.noise * summary[2]
        return GaussianPrediction(*self.raw_moments(summary, units), noise)
