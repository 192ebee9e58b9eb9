"""Predictions under a user's own likelihood."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pgf_lightning.distributions.base import MomentPrediction, Shape
from pgf_lightning.distributions.outputs import GaussianOutputs
from pgf_lightning.linalg import matrix_root

_CHUNK_ROWS = 2048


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
        generator = torch.cuda.default_generators[levels.device.index] if levels.is_cuda else torch.default_generator
        with torch.random.fork_rng([levels.device] if levels.is_cuda else []):
            generator.manual_seed(0)  # torch.manual_seed would also reseed the devices that are not forked.
            for rows, part in self._chunks(_CHUNK_ROWS // 16):
                draws = part.sample((16,)).flatten(0, 1).sort(dim=0).values
                ranks = (levels[..., rows, :] * len(draws)).long().clamp(max=len(draws) - 1)
                quantiles.append(draws.gather(0, ranks.reshape(-1, *draws.shape[1:])).view(ranks.shape))
        return self._raw(torch.cat(quantiles, dim=-2))
