"""Square blocks along the diagonal: one for the full covariance, or one for each layer."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter.covariances.base import ROUNDING, Covariance, changed, rescale
from pgf_lightning.filter.covariances.diagonal import Diagonal
from pgf_lightning.linalg import block_diagonal, diagonal, matrix_root, plus_symmetric, times_symmetric

_LARGE_SHARE = 0.01


class Dense(NamedTuple):
    """An update keeps each block's marginal, and drops what lies between them."""

    blocks: list[Tensor]

    @classmethod
    def from_variance(cls, variance: Tensor, sizes: Sequence[int]) -> Dense:
        return cls([part.diag_embed() for part in variance.split_with_sizes(sizes, 1)])

    @property
    def variance(self) -> Tensor:
        return torch.cat([diagonal(block) for block in self.blocks], 1)

    @property
    def matrix(self) -> Tensor:
        return block_diagonal(self.blocks)

    def patience(self, outputs: int) -> int:
        """Rewriting a block costs more than the rest of a row's update."""
        return max(32, max(self._sizes) * min(outputs, 8) // 48)

    def times(self, rows: Tensor) -> Tensor:
        if len(self.blocks) == 1:
            return times_symmetric(rows, self.blocks[0])
        return torch.cat([times_symmetric(part, block) for block, part in self._with_parts(rows)], 2)

    def color(self, draws: Tensor) -> Tensor:
        return torch.cat([matrix_root(block) @ part.T for block, part in self._with_parts(draws.T)], 1)

    def rescaled(self, scale: Tensor, added: Tensor) -> Dense:
        return Dense([rescale(*parts) for parts in self._with_parts(scale, added)])

    def take(self, index: Tensor, sizes: Sequence[int]) -> Dense:
        parts = [index] if len(self.blocks) == 1 else index.split_with_sizes(sizes)
        own = (part - start for part, start in zip(parts, accumulate(self._sizes, initial=0), strict=False))
        return Dense([block[:, part][:, :, part] for block, part in zip(self.blocks, own, strict=True)])

    def plus(self, gains: Tensor, change: Tensor | None) -> Dense:
        blocks = []
        for block, left, right in self._with_parts(gains, gains if change is None else changed(change, gains)):
            blocks.append(plus_symmetric(block, left, right, -1 if change is None else 1))
            diagonal(blocks[-1]).add_(diagonal(block), alpha=ROUNDING)
        return Dense(blocks)

    def truncated(self) -> Dense:
        return self

    def blend(self, other: Covariance, gap: Tensor, share: float) -> tuple[Dense, Tensor]:
        """A Kalman update of N(m, C / (1 − share)) by an observation m₀ of covariance R = C₀ / share.

        That never inverts C, however small it has become.
        """
        if isinstance(other, Diagonal) and share > _LARGE_SHARE:
            results = [
                _blend_diagonal(block, own, part, share) for block, own, part in self._with_parts(other.variance, gap)
            ]
        else:
            other = Dense.from_variance(other.variance, self._sizes) if isinstance(other, Diagonal) else other
            others = other.blocks if isinstance(other, Dense) else [other.matrix]
            pairs = zip(self._with_parts(gap), others, strict=True)
            results = [_blend(block, second, part, share) for (block, part), second in pairs]
        blocks, moves = zip(*results, strict=True)
        return Dense(list(blocks)), torch.cat(moves, 1)[..., 0]

    @property
    def _sizes(self) -> list[int]:
        return [block.shape[1] for block in self.blocks]

    def _with_parts(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each block, with its share of the last axis of each tensor."""
        return zip(self.blocks, *(tensor.split_with_sizes(self._sizes, -1) for tensor in tensors), strict=True)


def _blend(covariance: Tensor, other: Tensor, gap: Tensor, share: float) -> tuple[Tensor, Tensor]:
    covariance = (covariance + covariance.mT).div_(2 * (1 - share))
    root = torch.linalg.cholesky(covariance.add(other, alpha=1 / share))
    gain = torch.linalg.solve_triangular(root, covariance, upper=False)
    move = gain.mT @ torch.linalg.solve_triangular(root, gap[..., None], upper=False)
    return plus_symmetric(covariance, gain, gain, -1), move


def _blend_diagonal(covariance: Tensor, variance: Tensor, gap: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """As R − R (C / (1 − share) + R)⁻¹ R it costs a third, but would cancel where R is huge."""
    noise, total = variance / share, covariance / (1 - share)
    diagonal(total).add_(noise)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(total)).mT
    move = covariance @ (inverse @ gap[..., None]) / (1 - share)
    diagonal(inverse.mul_(noise[:, None]).mul_(-noise[..., None])).add_(noise, alpha=1 + ROUNDING)
    return inverse.contiguous(), move
