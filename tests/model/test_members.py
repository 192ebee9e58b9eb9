import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_state, fit, small, trainer, wave
from torch import distributions, nn
from torch.testing import assert_close

from pgf_lightning import Likelihood, ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule


class Laplace(Likelihood):
    def distribution(self, outputs):
        return distributions.Laplace(outputs, 0.2)


def rows(likelihood, size=40, targets=1):
    x, y = wave(size)
    y = {"bernoulli": y > 0, "categorical": np.digitize(y, [-0.5, 0.5]), "poisson": np.round(5 * np.exp(y))}.get(
        likelihood, y
    )
    return x, np.stack([y, y[::-1]], 1) if targets == 2 else y


def together_and_apart(x, y, epochs=1, **options):
    apart = [fit(small(seed=seed, **options), x, y, epochs) for seed in range(3)]
    return fit(small(members=3, **options), x, y, epochs), apart


@pytest.mark.parametrize("options", [{}, {"covariance": "low_rank", "rank": 4}, {"forgetting": 0.02}])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
@pytest.mark.usefixtures("early_blocks")
def test_members_are_the_single_filters_of_successive_seeds(options):
    x, y = wave(60, noise=0.5)
    together, apart = together_and_apart(x, y, 3, memory=0, **options)  # Members review a memory together.
    for model in (together, *apart):
        model.update(x, y + 30)
    assert_close(together.belief.mean, torch.stack([model.belief.mean for model in apart]))
    assert_close(together.belief.covariance, torch.stack([model.belief.covariance for model in apart]))


@pytest.mark.parametrize("subspace", SUBSPACES)
def test_a_member_that_waits_for_the_others_is_unchanged(subspace):
    together, alone = (fit(small(hidden=[2], subspace=subspace, members=k), *wave(12)) for k in (4, 1))
    assert_close(together.belief.mean[0], alone.belief.mean, atol=1e-3, rtol=0)
    assert_close(together.belief.covariance[0], alone.belief.covariance, atol=1e-3, rtol=0)


@pytest.mark.parametrize("targets", [1, 2])
def test_the_prediction_is_the_mixture(targets):
    x, y = rows("gaussian", 15, targets)
    together, apart = together_and_apart(x, y)
    parts = [model.predict(x) for model in apart]
    components = distributions.Normal(*(torch.stack([getattr(p, n) for p in parts], -1) for n in ("mean", "stddev")))
    mixture = distributions.MixtureSameFamily(distributions.Categorical(torch.ones_like(components.mean)), components)
    prediction = together.predict(x)
    assert_close((prediction.mean, prediction.variance), (mixture.mean, mixture.variance))
    assert_close(prediction.log_prob(y), mixture.log_prob(torch.tensor(y)))
    assert_close(mixture.cdf(prediction.interval(0.8)[1]), torch.full_like(mixture.mean, 0.9))
    joint = together.predict_joint(x, noise=True)
    assert_close((joint.mean, joint.variance), (mixture.mean.flatten(), mixture.variance.flatten()))
    functions = together.sample_functions(20_000, seed=0)(x)
    assert_close(functions.var(0), prediction.epistemic_variance, rtol=0.1, atol=0)


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "poisson", "heteroscedastic", Laplace()])
@pytest.mark.parametrize("targets", [1, 2])
def test_draws_agree_with_moments_and_intervals(likelihood, targets):
    x, y = rows(likelihood, targets=targets)
    model, runner = small(likelihood=likelihood, members=3), trainer()
    runner.fit(model, datamodule=ArrayDataModule(x, y))
    prediction = model.predict(x[:4])
    draws, (_, upper) = prediction.sample((8000,)), prediction.interval(0.8)
    assert ((draws.mean(0) - prediction.mean).abs() < 0.06 * prediction.stddev).all()
    assert ((draws <= upper).double().mean(0) > 0.88).all()
    assert ((draws < upper).double().mean(0) < 0.92).all()
    assert runner.callback_metrics["stream_total/nll"].isfinite()


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_classes_average_their_probabilities(likelihood):
    x, y = rows(likelihood)
    together, apart = together_and_apart(x, y, likelihood=likelihood)
    expected = torch.stack([model.predict(x).probs for model in apart]).mean(0)
    assert_close(together.predict(x).probs, expected, atol=0.02, rtol=0)
    assert len(set(together.query(x, 3).tolist())) == 3


def test_the_stream_is_scored_by_the_mixture():
    (x, y), runner = wave(20), trainer()
    runner.fit(small(members=2), datamodule=ArrayDataModule(x, y, shuffle=False))
    model, total = small(members=2), 0.0
    model.prepare(x, y)
    for row in range(20):
        total -= model.predict(x[[row]]).log_prob(y[[row]]).item()
        model.update(x[[row]], y[[row]])
    assert runner.callback_metrics["stream_total/nll"].item() == pytest.approx(total / 20)


def test_members_of_a_module_start_apart_and_are_saved():
    model = fit(
        ProgressiveNet(network=nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), members=2), *wave(20)
    )
    assert (model.belief.mean[0] - model.belief.mean[1]).norm() > 0.5
    model.save("model.ckpt")
    assert_same_state(ProgressiveNet.load_from_checkpoint("model.ckpt"), model)
