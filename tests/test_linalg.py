import pytest
import torch
from helpers import normal
from torch.testing import assert_close

from pgf_lightning.linalg import matrix_root, times_symmetric


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
@pytest.mark.parametrize("size", [999, 1000, 1513])
def test_panels_give_the_whole_product(threads, size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    root, rows = normal(1, size, size), normal(1, 1, 2 * size, seed=1)[..., ::2]
    assert_close(times_symmetric(rows, root + root.mT), rows @ (root + root.mT))


def test_a_singular_matrix_has_a_root():
    thin, square = normal(4, 2), normal(4, 4)
    covariances = torch.stack([thin @ thin.T, square @ square.T])
    assert_close(matrix_root(covariances) @ matrix_root(covariances).mT, covariances)
