"""What a belief says about the network's K outputs on n rows."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.linalg import matrix_root, random_samples, whiten

NUM_NODES = 256


class SampledOutputs(NamedTuple):
    """Equally likely outputs, (S, n, K)."""

    samples: Tensor

    @property
    def mean(self) -> Tensor:
        return self.samples.mean(0)

    @property
    def variance(self) -> Tensor:
        return (self.samples - self.mean).square().mean(0)

    @property
    def covariance(self) -> Tensor:
        deviations = (self.samples - self.mean).transpose(0, 1)
        return deviations.mT @ deviations / len(self.samples)


class GaussianOutputs(NamedTuple):
    """One Gaussian for each row: (n, K) and (n, K, K)."""

    mean: Tensor
    covariance: Tensor

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=1, dim2=2).clamp(min=0)

    @property
    def samples(self) -> Tensor:
        nodes = _standard_nodes(self.mean.shape[1], self.mean.device)
        return self.mean + (matrix_root(self.covariance) @ nodes).permute(2, 0, 1)


Outputs = SampledOutputs | GaussianOutputs


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _standard_nodes(dimension: int, device: torch.device) -> Tensor:
    """Fixed points for averages over N(0, I), as (K, S). On a line, the quantiles."""
    if dimension == 1:
        levels = (torch.arange(NUM_NODES // 2, dtype=torch.float64) + 0.5) / NUM_NODES
        half = whiten(torch.special.ndtri(levels).unsqueeze(0))
    else:
        half = random_samples(dimension, max(NUM_NODES, 4 * dimension))
    return torch.cat([half, -half], dim=1).to(device)
