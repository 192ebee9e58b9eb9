"""The numbers z = A θ that rows depend on, and whitening them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    """The belief about z, for n rows with k numbers each."""

    center: Tensor  # (M, n k, 1)
    covariance: Tensor  # (M, n k, n k). Only its upper triangle counts.
    cross_covariance: Tensor  # (M, n k, D), with the weights.
    apply: Callable[[Tensor], Tensor]  # A, as a map from columns (M, D, c) to (M, n k, c).


def whiten(covariance: Tensor, *columns: Tensor, singular: bool = False) -> list[Tensor]:
    """Cholesky's L, with L Lᵀ = covariance (M, k, k), and then L⁻¹ times each of `columns` (M, k, c).

    Finding out whether L exists would wait for a GPU. Where it does not, the results are not finite, and the
    caller tries again with `singular`. That takes any root, and leaves directions without variance where they are.
    """
    if covariance.shape[1] == 1:  # The common case, without LAPACK's overhead.
        root = covariance.sqrt().nan_to_num_(0.0) if singular else covariance.sqrt()
        divisor = root.masked_fill(root == 0, torch.inf) if singular else root
        return [root] + [each / divisor for each in columns]
    root, failed = torch.linalg.cholesky_ex(covariance.mT)
    failed = failed.bool().view(-1, 1, 1)
    root.masked_fill_(failed, torch.nan)
    results = [root, *(torch.linalg.solve_triangular(root, each, upper=False) for each in columns)]
    if not (singular and failed.any()):
        return results
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0.0, 0.0, 0.0), UPLO="U")
    alive = values > values[:, -1:].clamp(min=0) * values.shape[1] * torch.finfo(values.dtype).eps
    whitener = vectors * torch.where(alive, values.rsqrt(), 0)[:, None]
    others = [whitener * values[:, None], *(whitener.mT @ each for each in columns)]
    return [other.where(failed, result) for other, result in zip(others, results, strict=True)]
