"""Users' networks and likelihoods, and the settings of the program around them."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import small, wave
from torch import distributions, nn

from pgf_lightning import Likelihood, ProgressiveNet, StepLimitWarning
from pgf_lightning._utils.precision import full_precision


def test_threads_share_a_network():
    class Slow(nn.Tanh):
        def forward(self, values):
            time.sleep(0.002)
            return super().forward(values)

    (x, y), model = wave(20), ProgressiveNet(network=nn.Sequential(nn.Linear(2, 4), Slow(), nn.Linear(4, 1)))
    model.update(x, y)
    with ThreadPoolExecutor(8) as pool:
        assert all(torch.equal(each.mean, model.predict(x).mean) for each in list(pool.map(model.predict, [x] * 24)))


@pytest.mark.parametrize(("device", "rough"), [("cuda", "tf32"), ("cpu", "bf16")])
def test_rough_products_are_off_within_the_filter_alone(device, rough, monkeypatch):
    products = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, rough
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # It would warn without a GPU.
    try:
        with full_precision(torch.device(device)):
            assert products.fp32_precision == "ieee"
        ProgressiveNet(network=nn.Linear(2, 1)).update(*wave(5))
        assert products.fp32_precision == rough
    finally:
        products.fp32_precision = before


def test_an_input_that_overflows_is_named():
    model = small(subspace="activations")
    model.update(*wave(20))
    with pytest.raises(ValueError, match="row 1 is NaN or infinite"):
        model.predict([[0, 0], [1e45, 0]])


def test_a_failed_cholesky_factor_is_reported(monkeypatch):
    model, factor = small(subspace="activations", step_size=0.5), torch.linalg.cholesky_ex
    model.update(*wave(1))

    def fails_in_the_progression(matrix):
        root, failed = factor(matrix)
        return root, failed + matrix.is_contiguous()

    monkeypatch.setattr(torch.linalg, "cholesky_ex", fails_in_the_progression)
    with pytest.warns(StepLimitWarning):
        model.update(*wave(1, seed=1))


class Waiting(Likelihood):
    def distribution(self, outputs):
        return distributions.Exponential((-outputs).exp())


def test_a_parameter_in_a_likelihood_is_refused():
    likelihood = Waiting()
    likelihood.shape = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="Waiting holds a parameter"):
        small(likelihood=likelihood).update([[0.0]], [1.0])


def test_a_likelihood_may_override_log_prob():
    class Censored(Waiting):
        def log_prob(self, outputs, y, units):
            rate, y = (-outputs).exp(), y[:, None]
            return ((y < 2) * rate.log() - rate * y).sum(2)

    class Careless(Waiting):
        def log_prob(self, outputs, y, units):
            return -(-outputs).exp() * y

    x, y = np.zeros((300, 1)), np.random.default_rng(0).exponential(2, 300).clip(max=2)
    model = small(likelihood=Censored(), hidden=[], memory=0)
    model.update(x, y)
    assert model.predict([0.0]).mean.item() == pytest.approx(y.sum() / (y < 2).sum(), rel=0.1)
    with pytest.raises(ValueError, match=r"Careless.log_prob\(outputs, y, units\) must map"):
        small(likelihood=Careless()).update(x, y)


def test_a_likelihood_over_classes_predicts_classes():
    class Ordinal(Likelihood):
        def distribution(self, outputs):
            return distributions.Categorical(logits=-((outputs[..., None] - torch.arange(3)) ** 2))

    x, model = np.random.default_rng(0).uniform(0, 2, (150, 1)), small(likelihood=Ordinal())
    model.update(x, x.round())
    assert model.predict([0.0, 1.0, 2.0]).mode.tolist() == [0, 1, 2]
    assert len(model.query(x, 2)) == 2
