"""Likelihoods for labels and counts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pgf_lightning._utils.rows import refuse_values
from pgf_lightning.distributions.discrete import BernoulliPrediction, CategoricalPrediction, CountPrediction
from pgf_lightning.distributions.outputs import Outputs, SampledOutputs
from pgf_lightning.likelihoods.base import Likelihood, Summary, Units

_MAX_LOG_RATE = 50.0  # Keeps far extrapolations finite.
_LONGEST_STEP = 10.0  # In a logit. A label that was thought impossible has no curvature, and would call for any.


class ClassLikelihood(Likelihood):
    """Its log is concave in the logits, so Newton's method suits it."""

    classifies = True

    def newton_terms(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """At outputs (M, n, K): the gradient of log p, and a root (M, n, K, K) of its curvature rootᵀ root."""
        raise NotImplementedError


@dataclass(frozen=True)
class Bernoulli(ClassLikelihood):
    """Labels 0 and 1, from one logit for each target."""

    def check(self, y: Tensor, num_outputs: int | None) -> None:
        refuse_values(y, (y != 0) & (y != 1), "y", "a Bernoulli likelihood needs labels 0 and 1")

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        return functional.logsigmoid(outputs * (2 * y.unsqueeze(1) - 1)).sum(2)

    def newton_terms(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        chances = outputs.sigmoid()
        return y - chances, (chances * (1 - chances)).maximum((y - chances).abs() / _LONGEST_STEP).sqrt().diag_embed()

    def mean(self, outputs: Tensor, units: Units) -> Tensor:
        return outputs.sigmoid()

    def summarize(self, outputs: Outputs) -> Summary:
        probabilities = SampledOutputs(outputs.samples.sigmoid())
        return probabilities.mean, probabilities.variance

    def predictive(self, summary: Summary, units: Units) -> BernoulliPrediction:
        return BernoulliPrediction(*summary)


@dataclass(frozen=True)
class Categorical(ClassLikelihood):
    """Labels 0, 1, 2, …, from one logit for each class.

    Args:
        num_classes: By default, the built-in MLP gets a further output whenever a higher label comes.
    """

    num_classes: int | None = None

    def __post_init__(self) -> None:
        if self.num_classes is not None and self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2, not {self.num_classes}")

    def num_outputs(self, y: Tensor) -> int:
        return self.num_classes or max(int(y.max()) + 1, 2)

    def accepts(self, num_outputs: int, y: Tensor) -> bool:
        return num_outputs == self.num_classes if self.num_classes else num_outputs >= self.num_outputs(y)

    def check(self, y: Tensor, num_outputs: int | None) -> None:
        if y.shape[1] != 1:
            raise ValueError(f"y must hold one label for each row, not {y.shape[1]} columns")
        refuse_values(y, (y < 0) | (y != y.round()), "y", "labels must be whole numbers from 0")
        if classes := self.num_classes or num_outputs:
            rule = f"the classes are 0 to {classes - 1}. Categorical(num_classes=...) makes room for more"
            refuse_values(y, y >= classes, "y", rule)

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        return outputs.log_softmax(2).take_along_dim(y.unsqueeze(1).long(), 2)[..., 0]

    def newton_terms(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        chances, classes = outputs.softmax(2), torch.eye(outputs.shape[2]).to(outputs)
        slopes = classes[y[:, 0].long()] - chances
        return slopes, chances.maximum(slopes / _LONGEST_STEP).sqrt().unsqueeze(3) * (classes - chances.unsqueeze(2))

    def mean(self, outputs: Tensor, units: Units) -> Tensor:
        return outputs.softmax(-1)

    def summarize(self, outputs: Outputs) -> Summary:
        probabilities = SampledOutputs(outputs.samples.softmax(-1))
        return probabilities.mean, probabilities.variance

    def predictive(self, summary: Summary, units: Units) -> CategoricalPrediction:
        return CategoricalPrediction(*summary)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts. The output is the log of the rate, relative to the mean count."""

    def check(self, y: Tensor, num_outputs: int | None) -> None:
        refuse_values(y, (y < 0) | (y != y.round()), "y", "counts must be whole numbers from 0")

    def offset_and_scale(self, center: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(center), torch.where(center > 0, center, 1.0)

    def log_prob(self, outputs: Tensor, y: Tensor, units: Units) -> Tensor:
        return (y.unsqueeze(1) * outputs - self.mean(outputs, units)).sum(2)

    def mean(self, outputs: Tensor, units: Units) -> Tensor:
        return units.scale * outputs.clamp(max=_MAX_LOG_RATE).exp()

    def latent(self, units: Units) -> tuple[Tensor, Tensor]:
        return units.scale.log(), torch.ones_like(units.scale)

    def summarize(self, outputs: Outputs) -> Summary:
        variance = outputs.variance.clamp(max=_MAX_LOG_RATE)
        rate = (outputs.mean + variance / 2).clamp(-_MAX_LOG_RATE, _MAX_LOG_RATE).exp()
        return rate, rate.square() * variance.expm1()

    def predictive(self, summary: Summary, units: Units) -> CountPrediction:
        return CountPrediction(units.scale * summary[0], units.scale.square() * summary[1])
