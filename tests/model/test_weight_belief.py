import numpy as np
import pytest
import torch
from helpers import assert_same_state, fit, normal, random_covariance, small, wave
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pgf_lightning import ProgressiveNet


@pytest.mark.parametrize("kind", [lambda *pair: pair, MultivariateNormal])
@pytest.mark.parametrize("how", ["update", "replay"])
def test_learning_goes_on_from_a_belief_that_was_set(kind, how):
    (x, y), mean, prior = wave(100), normal(3), random_covariance(3) / 400
    model = small(hidden=[], standardize=False, noise_variance=0.25)
    model.prepare(x, y)
    model.belief = kind(mean, prior)
    model.save("model.ckpt")
    model = ProgressiveNet.load_from_checkpoint("model.ckpt")
    model.update(x, y) if how == "update" else fit(model, x, y, epochs=20)
    design = torch.tensor(np.c_[x, np.ones(100)])
    covariance = (prior.inverse() + design.T @ design / 0.25).inverse()
    expected = covariance @ (prior.inverse() @ mean + design.T @ torch.tensor(y) / 0.25)
    assert_close(model.belief.mean, expected, atol=1e-9 if how == "update" else 0.01, rtol=0)


def test_the_warm_up_does_not_undo_it():
    model = small()
    model.update(*wave(10))
    model.belief = (mean := normal(len(model.belief.mean)) / 10), 1e-14
    model.update(*wave(3, seed=1))
    assert_close(model.belief.mean, mean, atol=1e-6, rtol=0)


@pytest.mark.parametrize("covariance", ["full", "layer", "diagonal", "low_rank"])
def test_it_moves_between_models_and_takes_variances(covariance):
    source, target = (fit(small(covariance=covariance, members=2, seed=seed), *wave(30)) for seed in (0, 5))
    target.belief = source.belief
    assert torch.equal(target.belief.covariance, source.belief.covariance)
    target.belief = source.belief.mean, source.belief.variance
    assert torch.equal(target.belief.covariance, source.belief.variance.diag_embed())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((torch.zeros(5), 1.0), r"shape \(3,\)"),
        ((torch.zeros(2, 3), 1.0), "1 members"),
        ((torch.zeros(3), -torch.eye(3)), "positive definite"),
        (torch.zeros(3), "a pair"),
    ],
)
def test_a_belief_that_does_not_fit_changes_nothing(value, message):
    model = fit(small(hidden=[]), *wave(20))
    before = model.state_dict()
    with pytest.raises(ValueError, match=message):
        model.belief = value
    assert_same_state(model, before)
    with pytest.raises(ValueError, match="prepare"):
        small().belief = value
