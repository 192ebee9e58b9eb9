"""Piecewise linear functions, one for each column."""

import torch
from torch import Tensor


def interpolate(values: Tensor, knots: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """The heights and slopes at `values` (..., C), from rising `knots` (C, Q). The outer pieces go on for ever."""
    by_column = values.reshape(-1, len(knots)).T.contiguous()
    piece = torch.searchsorted(knots[:, 1:-1].contiguous(), by_column)
    slopes = (heights.diff() / knots.diff()).gather(1, piece)
    result = heights.gather(1, piece).addcmul_(by_column - knots.gather(1, piece), slopes)
    return result.T.reshape(values.shape), slopes.T.reshape(values.shape)
