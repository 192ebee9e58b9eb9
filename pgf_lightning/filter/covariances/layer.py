"""A full covariance within each layer. A lift keeps each layer's marginal, and drops what lies between them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.diagonal import DiagonalBelief
from pgf_lightning.filter.covariances.full import FullBelief


class LayerBelief(NamedTuple):
    blocks: list[FullBelief]

    @property
    def mean(self) -> Tensor:
        return torch.cat([block.mean for block in self.blocks], 1)

    @property
    def variance(self) -> Tensor:
        return torch.cat([block.variance for block in self.blocks], 1)

    @property
    def covariance(self) -> Tensor:
        members = zip(*(block.covariance for block in self.blocks), strict=True)
        return torch.stack([torch.block_diag(*blocks) for blocks in members])

    def times(self, matrix: Tensor) -> Tensor:
        return torch.cat([block.times(part) for block, part in self._paired(matrix, 2)], 2)

    def color(self, draws: Tensor) -> Tensor:
        return torch.cat([block.color(part) for block, part in self._paired(draws, 0)], 1)

    def lift(self, gain: Tensor, shift: Tensor, change: Tensor) -> "LayerBelief":
        return LayerBelief([block.lift(part.contiguous(), shift, change) for block, part in self._paired(gain, 2)])

    def widen(self, variance: Tensor | float) -> "LayerBelief":
        if isinstance(variance, Tensor):
            return LayerBelief([block.widen(part) for block, part in self._paired(variance, 1)])
        return LayerBelief([block.widen(variance) for block in self.blocks])

    def forget(self, base: "LayerBelief | DiagonalBelief", share: float) -> "LayerBelief":
        bases = base.blocks if isinstance(base, LayerBelief) else base.split(self._sizes)
        return LayerBelief([block.forget(bases[index], share) for index, block in enumerate(self.blocks)])

    def flush(self) -> "LayerBelief":
        return LayerBelief([block.flush() for block in self.blocks])

    @property
    def _sizes(self) -> list[int]:
        return [block.mean.shape[1] for block in self.blocks]

    def _paired(self, values: Tensor, axis: int) -> Iterator[tuple[FullBelief, Tensor]]:
        return zip(self.blocks, values.split_with_sizes(self._sizes, axis), strict=True)
