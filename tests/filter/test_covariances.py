"""Each form of the covariance against the dense formula."""

from typing import get_args

import pytest
import torch
from helpers import normal, random_covariance
from torch.testing import assert_close

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Information, Prior
from pgf_lightning.filter.members import join_members, take_members
from pgf_lightning.filter.projection import whiten
from pgf_lightning.filter.structure import CovarianceForm, Structure
from pgf_lightning.model.ard import on_another_prior

SIZES = [5, 4]
PRIOR = Prior(normal(2, 9), normal(2, 9, seed=1).exp())
forms = pytest.mark.parametrize("form", get_args(CovarianceForm))


def observed(belief, seed, outputs=1):
    """The belief after a linear observation, and the exact posterior's mean and covariance."""
    a, errors = normal(2, outputs, 9, seed=seed), normal(2, 1, outputs, seed=seed + 100)
    covariance = (belief.covariance.inverse() + a.mT @ a / 0.3).inverse()
    mean = belief.mean + (errors @ a @ covariance)[:, 0] / 0.3
    cross = belief.times(a)
    _, gain, shift = whiten(cross @ a.mT + 0.3 * torch.eye(outputs).double(), cross, errors.mT)
    return belief.lift(gain, shift, None), mean, covariance


def learnt(form, rank=9, rows=7, start=None):
    belief = start or Structure(form, SIZES, rank).start(PRIOR)
    for row in range(rows):
        belief = observed(belief, row + 10 * bool(start))[0].flush()
    return belief


@forms
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_lift_is_exact_and_a_flush_keeps_the_forms_part(form, outputs):
    kept = {"layer": torch.block_diag(*(torch.ones(size, size) for size in SIZES)), "diagonal": torch.eye(9)}
    belief = learnt(form, rows=0)
    for row in range(40):
        belief, mean, covariance = observed(belief, row, outputs)
        assert_close((belief.mean, belief.covariance), (mean, covariance))
        if row % 3 == 0:
            belief = belief.flush()
            assert_close(belief.covariance, covariance * kept.get(form, 1))


@forms
@pytest.mark.parametrize("signed", [False, True])
def test_products_variances_and_draws_with_updates_pending(form, signed):
    belief, a, scale = learnt(form, rank=4), normal(2, 3, 9, seed=5), normal(2, 9, seed=6).sigmoid()
    expected, blocks = belief.covariance, -torch.stack([random_covariance(2), random_covariance(2, seed=1)])
    for seed in range(2):
        gain = normal(2, 4, 9, seed=seed) / 50
        belief = belief.lift(gain, torch.zeros(2, 4, 1).double(), blocks.view(4, 2).expand(2, 4, 2) if signed else None)
        expected = expected + gain.mT @ (torch.block_diag(*blocks) if signed else -torch.eye(4).double()) @ gain
        belief = belief.rescaled(scale, PRIOR.variance)
        expected = scale[..., None] * expected * scale[:, None] + PRIOR.variance.diag_embed()
    assert_close((belief.covariance, belief.times(a)), (expected, a @ expected))
    assert_close(belief.variance, expected.diagonal(dim1=1, dim2=2))
    root = belief.color(torch.eye(9).double())
    assert_close(root @ root.mT, expected if form == "low_rank" else belief.flush().covariance)


def test_the_information_form_is_the_same_covariance():
    dense, a = learnt("full"), normal(2, 3, 9, seed=5)
    held = Information.of(dense.held)
    root, whitened = held.color(torch.eye(9).double()), held.whiten(a)
    assert_close((held.matrix, root @ root.mT, held.times(a)), (dense.covariance, dense.covariance, dense.times(a)))
    assert_close((whitened @ whitened.mT, held.solve(a[:, 0])), (dense.times(a) @ a.mT, dense.times(a)[:, 0]))


@forms
@pytest.mark.parametrize("share", [1e-6, 0.25, 0.9])
@pytest.mark.parametrize("from_prior", [True, False])
def test_forgetting_blends_natural_parameters(form, share, from_prior):
    base = Belief.of(PRIOR) if from_prior else learnt(form)
    belief = learnt(form, start=None if from_prior else base)
    parts = [
        (weight * part.covariance.inverse(), part.mean[..., None])
        for weight, part in ((1 - share, belief), (share, base))
    ]
    covariance = sum(precision for precision, _ in parts).inverse()
    forgotten = belief.forget(base, share)
    assert_close(forgotten.covariance, covariance)
    assert_close(forgotten.mean, (covariance @ sum(precision @ mean for precision, mean in parts))[..., 0])


def test_another_prior_keeps_the_data_unless_that_leaves_no_gaussian():
    data, other = (
        random_covariance(9) * torch.tensor([1, -1e-3]).view(2, 1, 1),
        Prior(-PRIOR.mean, 1e6 * PRIOR.variance),
    )
    moved, prior = on_another_prior(Information(data + (1 / PRIOR.variance).diag_embed()), PRIOR, other)
    assert_close(prior, Prior(*(torch.stack([new[0], old[1]]) for new, old in zip(other, PRIOR, strict=True))))
    assert_close(moved.matrix.inverse(), data + (1 / prior.variance).diag_embed())


def test_truncation_keeps_the_best_determined_directions_and_the_diagonal_of_the_rest():
    belief, _, covariance = observed(learnt("low_rank", rank=2, rows=0), 0, outputs=5)
    scale = PRIOR.variance.sqrt()[..., None] * PRIOR.variance.sqrt()[:, None]
    values, vectors = torch.linalg.eigh(covariance.inverse() * scale - torch.eye(9))
    best = vectors[..., -2:] * values[:, None, -2:] @ vectors[..., -2:].mT / scale
    assert_close(belief.flush().covariance.inverse(), best + (covariance.inverse() - best) * torch.eye(9))


@forms
def test_members_come_apart_and_together(form):
    belief = learnt(form)
    first, second = (take_members(belief, range(member, member + 1)) for member in range(2))
    assert torch.equal(second.mean, belief.mean[1:])
    assert_close(join_members([second, first]).covariance, belief.covariance.flip(0))
