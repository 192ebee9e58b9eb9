"""Replay in information form."""

import numpy as np
import pytest
import torch
from helpers import assert_same_state, fit, small, trainer, wave
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule

PLAIN = {"hidden": [6], "subspace": "outputs", "standardize": False, "noise_variance": 0.01, "prior_variance": 2.0}


def assert_solves_the_linearised_model(model, x, y):
    point, prior = model.belief.point, model.learner.current.filter.prior.mean[0]
    outputs, jacobian = (
        part[0] for part in model.learner.filter.subspace.network.linearize(point[None], torch.tensor(x))
    )
    precision = jacobian.T @ jacobian / 0.01 + torch.eye(len(point)) / 2
    gradient = jacobian.T @ (torch.tensor(y) - outputs) / 0.01 + (prior - point) / 2
    assert_close(model.belief.covariance.inverse(), precision)
    assert_close(model.belief.mean, point + torch.linalg.solve(precision, gradient))


@pytest.mark.parametrize("options", [{"max_epochs": 3}, {"max_epochs": 9, "max_steps": 300}])
@pytest.mark.parametrize("from_loader", [False, True])
def test_replay_ends_with_the_exact_posterior_of_the_linearised_model(options, from_loader):
    (x, y), model = wave(100), ProgressiveNet(**PLAIN)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), shuffle=True)
    trainer(**options).fit(model, loader if from_loader else ArrayDataModule(x, y))
    assert_solves_the_linearised_model(model, x, y)


def test_rows_that_a_hook_alters_count_as_they_were_absorbed():
    class Doubled(ArrayDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0], batch[1]

    (x, y), model = wave(50), ProgressiveNet(**PLAIN)
    trainer(max_epochs=2).fit(model, Doubled(x, y))
    assert_solves_the_linearised_model(model, 2 * x, y)


def test_anchoring_changes_no_later_pass():
    x, y = wave(80)
    assert_same_state(fit(fit(small(), x, y, 3), x, y, 2), fit(small(), x, y, 5))


def test_replay_of_labels_finds_the_exact_posterior():
    """Of a logistic regression with one input, by quadrature."""
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 1))
    y = random.random(300) < 1 / (1 + np.exp(-2 * x[:, 0] + 0.5))
    model = fit(ProgressiveNet(**PLAIN | {"hidden": [], "noise_variance": None}, likelihood="bernoulli"), x, y, 10)
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 161).double()] * 2)
    signed = (grid @ torch.tensor(np.c_[x, np.ones(300)]).T) * torch.tensor(2.0 * y - 1)
    weights = (torch.nn.functional.logsigmoid(signed).sum(1) - grid.square().sum(1) / 4).softmax(0)
    covariance = grid.T.cov(correction=0, aweights=weights)
    assert ((model.belief.mean - weights @ grid).abs() < 0.3 * covariance.diag().sqrt()).all()
    assert_close(model.belief.variance, covariance.diag(), rtol=0.15, atol=0)


@pytest.mark.usefixtures("early_blocks")
def test_replayed_rows_make_no_later_block_longer():
    model = fit(small(covariance="layer", memory=0), *wave(40), epochs=10)
    model.update(*wave(1, seed=1))
    lengths = []
    while model.learner.current.filter.block:
        lengths.append(model.learner.current.filter.block.rows.size)
        model.update(*wave(1, seed=2))
    assert lengths == [1, 2]
