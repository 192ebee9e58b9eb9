"""A choice of covariance form for one network, and what it costs."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from pgf_lightning._utils.rows import as_tensor
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Dense, LowRank, Prior

CovarianceForm = Literal["full", "layer", "diagonal", "low_rank"]


class Structure(NamedTuple):
    name: CovarianceForm
    layer_sizes: Sequence[int]
    rank: int

    @property
    def dense_sizes(self) -> Sequence[int]:
        """Of the square blocks that are held in full."""
        return {"full": [sum(self.layer_sizes)], "layer": self.layer_sizes}.get(self.name, [])

    @property
    def num_values(self) -> int:
        """How many numbers one member's covariance takes."""
        thin = sum(self.layer_sizes) * (2 * self.rank if self.name == "low_rank" else 1)
        return sum(size**2 for size in self.dense_sizes) or thin

    def start(self, prior: Prior) -> Belief:
        if self.name == "low_rank":
            return Belief(prior.mean, LowRank.from_variance(prior.variance, self.rank))
        if self.dense_sizes:
            return Belief(prior.mean, Dense.from_variance(prior.variance, self.dense_sizes))
        return Belief.of(prior)

    def belief_from(self, mean: Any, covariance: Any, device: torch.device | str) -> Belief:
        """From a user's mean (D,) or (M, D), and one variance, variances of that shape, or matrices (..., D, D)."""
        mean, covariance = (as_tensor(part, "the belief").to(device, copy=True) for part in (mean, covariance))
        size, is_matrix = sum(self.layer_sizes), covariance.ndim > mean.ndim
        if mean.ndim not in (1, 2) or mean.shape[-1] != size or not mean.isfinite().all():
            raise ValueError(f"the mean must be finite, and have shape ({size},) or (members, {size})")
        if covariance.shape not in ((), mean.shape, (*mean.shape, size)):
            raise ValueError(f"a covariance of shape {tuple(covariance.shape)} does not fit a mean {tuple(mean.shape)}")
        mean = mean.reshape(-1, size)
        if not is_matrix:
            if not ((covariance > 0) & covariance.isfinite()).all():
                raise ValueError("the variances must be positive and finite")
            return self.start(Prior(mean, covariance.expand_as(mean).contiguous()))
        covariance = covariance.reshape(-1, size, size)
        symmetric = (covariance - covariance.mT).abs().max() <= 1e-6 * covariance.abs().max()  # Float32 may round.
        if not symmetric or torch.linalg.cholesky_ex(covariance).info.any():
            raise ValueError("the covariance must be symmetric and positive definite")
        if self.name != "full":
            raise ValueError(f'covariance="{self.name}" cannot hold a whole matrix. Pass a mean and variances')
        return Belief(mean, Dense([(covariance + covariance.mT) / 2]))
