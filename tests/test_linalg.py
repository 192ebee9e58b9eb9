import pytest
import torch
from helpers import normal
from torch.testing import assert_close

from pgf_lightning.linalg import cholesky, matrix_root, plus_symmetric, times_symmetric


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
@pytest.mark.parametrize("size", [999, 1000, 1513])
def test_panels_give_the_whole_product(threads, size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    root, rows = normal(1, size, size), normal(1, 1, 2 * size, seed=1)[..., ::2]
    assert_close(times_symmetric(rows, root + root.mT), rows @ (root + root.mT))


@pytest.mark.parametrize(("members", "size", "count"), [(1, 40, 3), (2, 487, 230), (1, 1500, 70)])
def test_half_a_symmetric_sum_gives_the_whole(members, size, count):
    root, left = normal(members, size, size), normal(members, count, size, seed=1)
    matrix, right = root + root.mT, normal(count, 1) * left
    assert_close(plus_symmetric(matrix, left, right, -2.0, 0.5), 0.5 * matrix - 2 * left.mT @ right)


def test_only_a_matrix_that_needs_it_gets_jitter():
    thin, square = normal(4, 2), normal(4, 4)
    matrices = torch.stack([thin @ thin.T - 1e-12 * torch.eye(4), square @ square.T])
    root = cholesky(matrices)
    assert_close(root @ root.mT, matrices, atol=1e-8, rtol=0)
    assert torch.equal(root[1], torch.linalg.cholesky(matrices[1]))
    with pytest.raises(ValueError, match="no longer a Gaussian"):
        cholesky(-matrices)


def test_a_singular_matrix_has_a_root():
    thin, square = normal(4, 2), normal(4, 4)
    covariances = torch.stack([thin @ thin.T, square @ square.T])
    assert_close(matrix_root(covariances) @ matrix_root(covariances).mT, covariances)
