"""Each form of the covariance against the dense formula."""

from typing import get_args

import pytest
import torch
from helpers import normal
from torch.testing import assert_close

from pgf_lightning.filter.belief import kalman_update
from pgf_lightning.filter.covariances import CovarianceForm, Prior, Structure
from pgf_lightning.filter.members import join_members, take_members

SIZES = [5, 4]
PRIOR = Prior(normal(2, 9), normal(2, 9, seed=1).exp())
forms = pytest.mark.parametrize("form", get_args(CovarianceForm))


def observed(belief, seed, outputs=1):
    """The belief after a linear observation, and the exact posterior's mean and covariance."""
    a, errors = normal(2, outputs, 9, seed=seed), normal(2, 1, outputs, seed=seed + 100)
    covariance = (belief.covariance.inverse() + a.mT @ a / 0.3).inverse()
    mean = belief.mean + (errors @ a @ covariance)[:, 0] / 0.3
    cross = belief.times(a)
    return kalman_update(belief, cross @ a.mT, cross, errors, torch.full_like(errors, 0.3)), mean, covariance


def learnt(form, rank=9, rows=7, start=None):
    belief = start or Structure(form, SIZES, rank).start(PRIOR)
    for row in range(rows):
        belief = observed(belief, row + 10 * bool(start))[0]
    return belief


@forms
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_lift_keeps_its_part_of_the_exact_posterior(form, outputs):
    kept = {"layer": torch.block_diag(*(torch.ones(size, size) for size in SIZES)), "diagonal": torch.eye(9)}
    belief = learnt(form, rows=0)
    for row in range(40):
        belief, mean, covariance = observed(belief, row, outputs)
        assert_close((belief.mean, belief.covariance), (mean, covariance * kept.get(form, 1)))


@forms
def test_products_variances_draws_and_widening(form):
    belief, a, identity = learnt(form, rank=4).widen(0.1), normal(2, 3, 9, seed=5), torch.eye(9).double()
    covariance, root = belief.covariance, belief.color(identity)
    assert_close(covariance, learnt(form, rank=4).covariance + 0.1 * identity)
    assert_close(belief.widen(PRIOR.variance).covariance, covariance + PRIOR.covariance)
    assert_close(belief.times(a), a @ covariance)
    assert_close(belief.variance, covariance.diagonal(dim1=1, dim2=2))
    assert_close(root @ root.mT, covariance)


@forms
@pytest.mark.parametrize("share", [1e-6, 0.25, 0.9])
@pytest.mark.parametrize("from_prior", [True, False])
def test_forgetting_blends_natural_parameters(form, share, from_prior):
    base = PRIOR if from_prior else learnt(form)
    belief = learnt(form, start=None if from_prior else base)
    parts = [
        (weight * part.covariance.inverse(), part.mean[..., None])
        for weight, part in ((1 - share, belief), (share, base))
    ]
    covariance = sum(precision for precision, _ in parts).inverse()
    forgotten = belief.forget(base, share)
    assert_close(forgotten.covariance, covariance)
    assert_close(forgotten.mean, (covariance @ sum(precision @ mean for precision, mean in parts))[..., 0])


def test_swapping_the_prior_keeps_the_data():
    other = Prior(normal(2, 9, seed=2), normal(2, 9, seed=3).exp())
    belief = learnt("full")
    data = 0.7 * (belief.covariance.inverse() - PRIOR.covariance.inverse())
    pull = 0.7 * (torch.linalg.solve(belief.covariance, belief.mean[..., None])[..., 0] - PRIOR.mean / PRIOR.variance)
    covariance = (data + other.covariance.inverse()).inverse()
    swapped = belief.swap_prior(PRIOR, other, 0.3)
    assert_close(swapped.covariance, covariance)
    assert_close(swapped.mean, (covariance @ (pull + other.mean / other.variance)[..., None])[..., 0])


def test_truncation_keeps_the_best_determined_directions_and_the_diagonal_of_the_rest():
    belief, _, covariance = observed(learnt("low_rank", rank=2, rows=0), 0, outputs=5)
    scale = PRIOR.variance.sqrt()[..., None] * PRIOR.variance.sqrt()[:, None]
    values, vectors = torch.linalg.eigh(covariance.inverse() * scale - torch.eye(9))
    best = vectors[..., -2:] * values[:, None, -2:] @ vectors[..., -2:].mT / scale
    assert_close(belief.covariance.inverse(), best + (covariance.inverse() - best) * torch.eye(9))


@forms
def test_members_come_apart_and_together(form):
    belief = learnt(form)
    first, second = (take_members(belief, range(member, member + 1)) for member in range(2))
    assert torch.equal(second.mean, belief.mean[1:])
    assert_close(join_members([second, first]).covariance, belief.covariance.flip(0))
