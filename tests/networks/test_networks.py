"""Users' own modules."""

import numpy as np
import pytest
import torch
from helpers import assert_same_state, fit, rmse, trainer, wave
from torch import nn

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.height, self.rate = nn.Parameter(torch.tensor(4.0)), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.height * (-self.rate * x).exp()


class NumPyDecay(Decay):
    def forward(self, x):
        return torch.from_numpy(self.height.item() * np.exp(-self.rate.item() * x.numpy()))


class Staircase(Decay):
    def forward(self, x):
        return self.height * (self.rate * x).round()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.gru(x)[1][0])


def decay_rows():
    random = np.random.default_rng(0)
    x = random.uniform(0, 2, 80)
    return x, 5 * np.exp(-1.3 * x) + 0.05 * random.normal(size=80)


@pytest.mark.parametrize(
    ("kind", "subspace", "epochs"), [(Decay, "auto", 5), (Decay, "weights", 5), (NumPyDecay, "weights", 1)]
)
def test_physical_parameters_are_recovered(kind, subspace, epochs):
    network = kind()
    model = fit(ProgressiveNet(network=network, subspace=subspace, num_samples=64), *decay_rows(), epochs)
    errors, deviations = model.belief.mean - torch.tensor([5, 1.3]), model.belief.covariance.diagonal().sqrt()
    assert (errors.abs() < 3.5 * deviations).all()
    assert (deviations < 0.15).all()
    assert model.predict([0.0]).mean.item() == pytest.approx(5, abs=0.2)
    assert network.height.item() == 4


@pytest.mark.parametrize("kind", [NumPyDecay, Staircase])
def test_a_module_without_gradients_is_sent_to_weights(kind):
    with pytest.raises(ValueError, match='subspace="weights"'):
        ProgressiveNet(network=kind()).update(*decay_rows())


def test_cnn():
    random = np.random.default_rng(0)
    labels, images = random.integers(2, size=260), 0.3 * random.normal(size=(260, 1, 6, 6))
    for image, label in zip(images, labels, strict=True):
        (image[0] if label else image[0].T)[random.integers(6)] += 1
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.GELU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )
    model = fit(ProgressiveNet(network=network, likelihood="categorical"), images[:160], labels[:160], epochs=3)
    assert (model.predict(images[160:]).mode.numpy() == labels[160:]).mean() > 0.9


def test_gru_under_validation_and_test():
    x = np.random.default_rng(0).normal(size=(260, 4, 1))
    data = ArrayDataModule(x, x[:, -1, 0] - 0.5 * x[:, -2, 0], val_fraction=0.1, test_fraction=0.1)
    model, runner = ProgressiveNet(network=Recurrent()), trainer(max_epochs=2)
    runner.fit(model, datamodule=data)
    assert runner.test(model, datamodule=data, verbose=False)[0]["test/rmse"] < 0.1


def test_frozen_body_with_a_bayesian_head_is_linear_regression_on_its_features():
    body = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh()).double().eval().requires_grad_(False)
    network, (x, y) = nn.Sequential(body, nn.Linear(8, 1).double()), wave(50)
    model = fit(ProgressiveNet(network=network, noise_variance=0.5, prior_variance=2.0), x, y)
    design = torch.cat([body(torch.tensor(x)), torch.ones(50, 1)], 1)
    covariance = (design.T @ design / 0.5 + torch.eye(9) / 2).inverse()
    start = torch.cat([network[1].weight[0], network[1].bias]).detach()
    torch.testing.assert_close(model.belief.covariance, covariance)
    torch.testing.assert_close(model.belief.mean, covariance @ (design.T @ torch.tensor(y) / 0.5 + start / 2))


def test_standardising_for_an_untrained_module():
    x, y = wave(300)
    network = nn.Sequential(nn.Linear(2, 12), nn.GELU(), nn.Linear(12, 1))
    assert rmse(fit(ProgressiveNet(network=network, standardize=True), 1e3 * x, 1e3 * y, 3), 1e3 * x, 1e3 * y) < 130


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (
            nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)),
            {},
            r"layer '1' \(BatchNorm1d\)",
        ),
        (nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), {}, r"layer '0' \(Dropout\)"),
        (nn.Linear(2, 1).requires_grad_(False), {}, "nothing to learn"),
        (nn.Linear(2, 1), {"subspace": "activations"}, "built-in MLP"),
        (nn.Linear(2, 1), {"hidden": [5]}, "built-in MLP"),
        (nn.Linear(2, 3), {}, "has 3 outputs"),
        (nn.Linear(5, 1), {}, r"fails on inputs of shape \(1, 2\)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(network, options, message):
    with pytest.raises(ValueError, match=message):
        ProgressiveNet(network=network, **options).update(*wave(5))


def test_a_checkpoint_brings_its_network():
    x = np.random.default_rng(0).normal(size=(20, 4, 1))
    model = fit(ProgressiveNet(network=Recurrent()), x, x[:, -1, 0])
    model.save("gru.ckpt")
    with torch.serialization.safe_globals([Recurrent]):
        loaded = ProgressiveNet.load_from_checkpoint("gru.ckpt")
    assert_same_state(loaded, model)
    assert torch.equal(loaded.predict(x).stddev, model.predict(x).stddev)


def test_a_network_that_cannot_be_stored_is_asked_for():
    class Local(Decay):
        pass

    model = fit(ProgressiveNet(network=Local()), *decay_rows())
    model.save("local.ckpt")
    with pytest.raises(ValueError, match="network="):
        ProgressiveNet.load_from_checkpoint("local.ckpt")
    assert_same_state(ProgressiveNet.load_from_checkpoint("local.ckpt", network=Local()), model)
    with pytest.raises(ValueError, match="not the one that was stored"):
        ProgressiveNet.load_from_checkpoint("local.ckpt", network=nn.Linear(1, 1))
