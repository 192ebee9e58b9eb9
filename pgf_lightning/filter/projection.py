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


def whiten(covariance: Tensor, columns: Tensor, singular: bool = False) -> tuple[Tensor, Tensor]:
    """Cholesky's L, with L Lᵀ = covariance (M, k, k), and L⁻¹ columns (M, k, c).

    Finding out whether L exists would wait for a GPU. Where it does not, the results are not finite, and the
    caller tries again with `singular`. That takes any root, and leaves directions without variance where they are.
    """
    if covariance.shape[1] == 1:  # The common case, without LAPACK's overhead.
        whitener = covariance.rsqrt().nan_to_num_(0.0, 0.0) if singular else covariance.rsqrt()
        return covariance * whitener, columns * whitener
    root, failed = torch.linalg.cholesky_ex(covariance.mT)
    failed = failed.bool().view(-1, 1, 1)
    root.masked_fill_(failed, torch.nan)
    # From the right, LAPACK takes the columns as they lie in memory.
    whitened = torch.linalg.solve_triangular(root.mT, columns.mT, upper=True, left=False).mT
    if not (singular and failed.any()):
        return root, whitened
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0.0, 0.0, 0.0), UPLO="U")
    alive = values > values[:, -1:].clamp(min=0) * values.shape[1] * torch.finfo(values.dtype).eps
    whitener = vectors * torch.where(alive, values.rsqrt(), 0)[:, None]
    return (whitener * values[:, None]).where(failed, root), (whitener.mT @ columns).where(failed, whitened)
