"""Predictive distributions, in the data's own units.

One target gives batch shape (n,), and T targets give (n, T). Constructors take (n, T) either way.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from pgf_lightning.filter.belief import matrix_root
from pgf_lightning.filter.outputs import GaussianOutputs
from pgf_lightning.rows import as_tensor

Shape = torch.Size | list[int] | tuple[int, ...]
_CHUNK_ROWS = 2048


class Prediction(Distribution):
    """A distribution whose variance is `epistemic_variance` (more data shrinks it) plus `noise_variance`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    epistemic_variance: Tensor
    noise_variance: Tensor

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds the target with probability `level`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}")
        bounds = self.epistemic_variance.new_tensor([(1 - level) / 2, (1 + level) / 2])
        lower, upper = self.icdf(bounds.view(2, *[1] * len(self.batch_shape)))
        return lower, upper

    def align(self, y: Any) -> Tensor:
        """Targets as a tensor that matches the rows. A column (n, 1) never broadcasts to (n, n)."""
        y = as_tensor(y, "y").to(self.epistemic_variance.device)
        y = y.squeeze(1) if y.shape == (*self.batch_shape, 1) and y.ndim == 2 else y
        if any(given not in (1, wanted) for given, wanted in zip(y.shape[::-1], self.batch_shape[::-1], strict=False)):
            raise ValueError(f"y must have shape {tuple(self.batch_shape)}, not {tuple(y.shape)}")
        return y

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


class GaussianPrediction(Prediction, distributions.Normal):
    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance.squeeze(1)
        self.noise_variance = noise_variance.expand_as(mean).squeeze(1)
        deviation = (self.epistemic_variance + self.noise_variance).sqrt()
        super().__init__(mean.squeeze(1), deviation, validate_args=False)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(self.align(value))

    def cdf(self, value: Any) -> Tensor:
        return super().cdf(self.align(value))


class ClassPrediction(Prediction):
    """`probs` holds the probabilities, and the variances are those of the classes' indicators."""

    probs: Any

    @property
    def noise_variance(self) -> Tensor:  # type: ignore[override]
        return (self.probs * (1 - self.probs) - self.epistemic_variance).clamp(min=0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        raise TypeError("classes have no intervals. Use probs and epistemic_variance")


class BernoulliPrediction(ClassPrediction, distributions.Bernoulli):
    """`probs` is the probability of label 1."""

    def __init__(self, probs: Tensor, epistemic_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance.squeeze(1)
        super().__init__(probs.squeeze(1), validate_args=False)

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(_checked_labels(self.align(value), 2))


class CategoricalPrediction(ClassPrediction, distributions.Categorical):
    """`probs`, `mean` and the variances are (n, classes). `mode` is the likeliest label."""

    def __init__(self, probs: Tensor, epistemic_variance: Tensor) -> None:
        self.epistemic_variance = epistemic_variance
        super().__init__(probs, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(_checked_labels(self.align(value), self.probs.shape[1]))


class MomentPrediction(Prediction):
    """The parts shared by predictions that torch has no class for."""

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        self._mean = mean.squeeze(1)
        self.epistemic_variance = epistemic_variance.squeeze(1)
        self.noise_variance = noise_variance.expand_as(mean).squeeze(1)
        super().__init__(self._mean.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self.epistemic_variance + self.noise_variance


class StudentTPrediction(MomentPrediction):
    """A Gaussian plus Student-t noise. The t is a mixture of Gaussians over their variance, so this is too."""

    support = constraints.real

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, squared_scale: Tensor, df: float) -> None:
        super().__init__(mean, epistemic_variance, squared_scale * df / (df - 2))
        self.df, self._squared_scale = df, squared_scale.expand_as(mean).squeeze(1)

    def _components(self) -> Iterator[tuple[float, distributions.Normal]]:
        for weight, precision in _precision_nodes(self.df):
            deviation = (self.epistemic_variance + self._squared_scale / precision).sqrt()
            yield weight, distributions.Normal(self.mean, deviation, validate_args=False)

    def log_prob(self, value: Any) -> Tensor:
        y, total = self.align(value), self.mean.new_tensor(-math.inf)
        for weight, component in self._components():
            total = torch.logaddexp(total, math.log(weight) + component.log_prob(y))
        return total

    def cdf(self, value: Any) -> Tensor:
        y = self.align(value)
        return sum((weight * component.cdf(y) for weight, component in self._components()), y.new_zeros(()))

    def icdf(self, value: Tensor) -> Tensor:
        # Newton's method from the centre never overshoots: the cdf is concave above it and convex below.
        y = self.mean + torch.zeros_like(value)
        for _ in range(100):
            error = value - self.cdf(y)
            if not (error.abs() > 1e-10).any():
                break
            y = y + error / self.log_prob(y).exp()
        return y

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        noise = distributions.StudentT(self.df, self.mean, self._squared_scale.sqrt()).sample(sample_shape)
        return noise + self.epistemic_variance.sqrt() * torch.randn_like(noise)


class CountPrediction(MomentPrediction):
    """A Poisson with an uncertain rate: the negative binomial that has the rate's mean and variance."""

    support = constraints.nonnegative_integer

    def __init__(self, rate: Tensor, rate_variance: Tensor) -> None:
        super().__init__(rate, rate_variance, rate)
        self._shape = (self.mean.square() / self.epistemic_variance).clamp(max=1e8)
        self._counts = distributions.NegativeBinomial(
            self._shape, logits=(self.mean / self._shape).log(), validate_args=False
        )

    def log_prob(self, value: Any) -> Tensor:
        y = self.align(value)
        return torch.where(self.support.check(y), self._counts.log_prob(y), -math.inf)

    def cdf(self, value: Any) -> Tensor:
        counts, shape = self.align(value).floor(), self._shape
        arguments = (shape, counts.clamp(min=0) + 1, shape / (shape + self.mean))
        levels = special.betainc(*(argument.cpu().numpy() for argument in arguments))
        return torch.where(counts < 0, 0, torch.from_numpy(levels).to(shape))

    def icdf(self, value: Tensor) -> Tensor:
        # Bisection, from the bound that Markov's inequality gives.
        high = (self.mean / (1 - value)).ceil().clamp(max=2**52)
        low = torch.full_like(high, -1)
        while (high - low > 1).any():
            middle = ((low + high) / 2).floor()
            reached = self.cdf(middle) >= value
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._counts.sample(sample_shape)


class MixturePrediction(MomentPrediction):
    """Any `conditional(outputs)`, averaged over Gaussian outputs and mapped to offset + scale · y."""

    def __init__(
        self,
        mean: Tensor,
        covariance: Tensor,
        conditional: Callable[[Tensor], Distribution],
        offset: Tensor,
        scale: Tensor,
    ) -> None:
        self._outputs, self._conditional = GaussianOutputs(mean, covariance), conditional
        moments = [
            torch.stack([part.mean.mean(0), part.mean.var(0, correction=0), part.variance.mean(0)])
            for _, part in self._chunks()
        ]
        center, epistemic, noise = torch.cat(moments, dim=1)
        self._offset, self._scale = offset.expand_as(center), scale.expand_as(center)
        super().__init__(offset + scale * center, scale.square() * epistemic, scale.square() * noise)

    def _chunks(self, size: int = _CHUNK_ROWS) -> Iterator[tuple[slice, Distribution]]:
        """The components, of batch shape (S, rows, T), for a few rows at a time."""
        mean, covariance = self._outputs
        for start in range(0, max(len(mean), 1), size):
            rows = slice(start, start + size)
            yield rows, self._conditional(GaussianOutputs(mean[rows], covariance[rows]).samples)

    def _raw(self, y: Tensor) -> Tensor:
        return (self._offset + self._scale * y).squeeze(-1)

    def log_prob(self, value: Any) -> Tensor:
        y = self.align(value) + torch.zeros_like(self.mean)
        y = ((y.unsqueeze(-1) if self.mean.ndim == 1 else y) - self._offset) / self._scale
        chunks = (part.log_prob(y[..., None, rows, :]) for rows, part in self._chunks())
        averages = [values.logsumexp(-3) - math.log(values.shape[-3]) for values in chunks]
        return (torch.cat(averages, dim=-2) - self._scale.log()).squeeze(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        mean, covariance = self._outputs
        noise = torch.randn(*sample_shape, *mean.shape, 1, dtype=mean.dtype, device=mean.device)
        return self._raw(self._conditional(mean + (matrix_root(covariance) @ noise)[..., 0]).sample())

    def icdf(self, value: Tensor) -> Tensor:
        """Quantiles of about 4,000 seeded draws for each row: not every distribution has a cdf."""
        levels = value + torch.zeros_like(self.mean)
        levels = levels.unsqueeze(-1) if self.mean.ndim == 1 else levels
        quantiles = []
        with torch.random.fork_rng([levels.device] if levels.is_cuda else []):
            torch.manual_seed(0)
            for rows, part in self._chunks(_CHUNK_ROWS // 16):
                draws = part.sample((16,)).flatten(0, 1).sort(dim=0).values
                ranks = (levels[..., rows, :] * len(draws)).long().clamp(max=len(draws) - 1)
                quantiles.append(draws.gather(0, ranks.reshape(-1, *draws.shape[1:])).view(ranks.shape))
        return self._raw(torch.cat(quantiles, dim=-2))


def _checked_labels(y: Tensor, num_classes: int) -> Tensor:
    if not constraints.integer_interval(0, num_classes - 1).check(y).all():
        raise ValueError(f"y must hold labels from 0 to {num_classes - 1}")
    return y


@lru_cache
def _precision_nodes(df: float) -> list[tuple[float, float]]:
    """Weights and nodes for λ ~ Gamma(df/2, df/2), evenly spaced in log λ, where the rule converges fast."""
    shape = df / 2
    ends = special.gammaincinv(shape, 1e-18), special.gammainccinv(shape, 1e-12)
    nodes = np.geomspace(*ends, 64) / shape
    weights = special.softmax(shape * (np.log(nodes) - nodes))
    return list(zip(weights.tolist(), nodes.tolist(), strict=True))
