"""Products with a large symmetric matrix."""

from functools import cache
from typing import Any

import torch
from scipy.linalg.blas import dsymv
from threadpoolctl import ThreadpoolController
from torch import Tensor

_SMALLEST = 1000  # Below this, the way through NumPy costs more than it saves.


def times_symmetric(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows (M, k, D) @ matrix (M, D, D).

    For a single row the time goes into reading the matrix. BLAS can read just one triangle, and torch cannot.
    """
    if rows.shape[1] > 1 or rows.shape[2] < _SMALLEST or not rows.is_cpu:
        return rows.bmm(matrix)
    # OpenBLAS's idle threads would spin against torch's.
    threads = [(library, library.num_threads) for library in _openblas()]
    for library, _ in threads:
        library.set_num_threads(1)
    product = torch.empty_like(rows, memory_format=torch.contiguous_format)
    for row, square, result in zip(rows.numpy(), matrix.numpy(), product.numpy(), strict=True):
        result[0] = dsymv(1.0, square.T, row[0])
    for library, count in threads:
        library.set_num_threads(count)
    return product


@cache
def _openblas() -> list[Any]:
    return ThreadpoolController().select(internal_api="openblas").lib_controllers
