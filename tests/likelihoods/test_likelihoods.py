import numpy as np
import pytest
import torch
from helpers import assert_same_state, coverage, fit, rmse, small, wave
from scipy import integrate, stats

from pgf_lightning import Likelihood, ProgressiveNet
from pgf_lightning.distributions.continuous import StudentTPrediction
from pgf_lightning.distributions.discrete import CountPrediction
from pgf_lightning.distributions.mixture import MixturePrediction
from pgf_lightning.likelihoods import Categorical, StudentT

both = pytest.mark.parametrize("subspace", ["activations", "outputs"])


class Laplace(Likelihood):
    standardizes_targets = True

    def __init__(self, scale=0.1):
        self.scale = scale

    def distribution(self, outputs):
        return torch.distributions.Laplace(outputs, self.scale)


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def blobs(size, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=size)
    return np.array([[0, 2], [2, -1], [-2, -1]])[labels] + 0.7 * random.normal(size=(size, 2)), labels


@both
def test_bernoulli_recovers_the_probabilities(subspace):
    x = wave(1500)[0]
    chance = 1 / (1 + np.exp(-2 * x[:, 0]))
    model = fit(small(likelihood="bernoulli", subspace=subspace), x, np.random.default_rng(1).random(1500) < chance)
    prediction = model.predict(x)
    assert np.abs(prediction.probs.numpy() - chance).mean() < 0.04
    torch.testing.assert_close(prediction.epistemic_variance + prediction.noise_variance, prediction.variance)


@both
def test_categorical(subspace):
    x, y = blobs(300, seed=1)
    prediction = fit(small(likelihood="categorical", subspace=subspace), *blobs(200)).predict(x)
    assert prediction.probs.shape == (300, 3)
    assert (prediction.mode.numpy() == y).mean() > 0.96
    assert -prediction.log_prob(y).mean() < 0.12


def test_a_stream_gains_classes_unless_their_number_is_given():
    x, y = blobs(200)
    y[:40] %= 2
    whole, pieces = small(likelihood="categorical"), small(likelihood="categorical")
    whole.update(x, y)
    for rows in np.array_split(np.arange(200), 13):
        pieces.update(x[rows], y[rows])
    assert_same_state(whole, pieces)
    assert whole.predict(x).probs.shape == (200, 3)

    late, y[150] = small(likelihood=Categorical(num_classes=3)), 3
    with pytest.raises(ValueError, match="y holds 3 in row 150, but the classes are 0 to 2"):
        late.update(x, y)
    assert late.rows_seen == 0
    roomy = small(likelihood="categorical")
    roomy.update(x, y)
    assert roomy.predict(x).probs.shape == (200, 4)


@pytest.mark.parametrize(
    ("likelihood", "label", "rule"),
    [("bernoulli", 2, "0 and 1"), ("bernoulli", 0.5, "0 and 1"), ("categorical", -1, "whole numbers"),
     ("categorical", 1000, "0 to 999"), ("poisson", 1.5, "whole numbers")],
)  # fmt: skip
def test_impossible_targets_are_refused(likelihood, label, rule):
    x, y = blobs(30)
    model = fit(small(likelihood=likelihood), x, y % 2)
    before = model.state_dict()
    with pytest.raises(ValueError, match=f"y holds {label} in row 1.*{rule}"):
        model.update(x[:2], [0, label])
    assert_same_state(model, before)


@both
def test_poisson(subspace):
    x, log_rate = wave(1200, noise=0)
    counts = np.random.default_rng(1).poisson(30 * np.exp(log_rate / 2))
    model = fit(small(hidden=[10], likelihood="poisson", subspace=subspace), x[:600], counts[:600])
    assert np.abs(model.predict(x).mean.log().numpy() - np.log(30) - log_rate / 2).mean() < 0.06
    assert 0.87 < coverage(model, x[600:], counts[600:]) < 0.96


@both
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_student_t_shrugs_off_outliers(subspace):
    (x, y), test = wave(600, noise=0.2), wave(500, noise=0.2, seed=1)
    spoilt = y + 5 * (np.arange(600) % 20 == 0)

    def error(likelihood, targets, seeds=(0, 1, 2) if subspace == "activations" else (0,)):
        models = (small(hidden=[12], likelihood=likelihood, subspace=subspace, seed=seed) for seed in seeds)
        return np.median([rmse(fit(model, x, targets), *test) for model in models])

    clean, robust, gaussian = error("student_t", y), error("student_t", spoilt), error("gaussian", spoilt, [0])
    assert robust < 1.1 * clean < gaussian


@both
def test_heteroscedastic_is_calibrated_in_every_third(subspace):
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, 4000)
    y = np.sin(6 * x) + (0.05 + 0.45 * x) * random.normal(size=4000)
    model = fit(small(hidden=[20], likelihood="heteroscedastic", subspace=subspace), x[:1000], y[:1000], epochs=2)
    for third in range(3):
        rows = (np.arange(4000) >= 1000) & ((3 * x).astype(int) == third)
        assert 0.85 < coverage(model, x[rows], y[rows]) < 0.96


@both
def test_own_likelihood(subspace):
    x, y = wave(800, noise=0)
    y = 100 * (y + np.random.default_rng(1).laplace(0, 0.1 * y.std(), 800))
    model = fit(small(hidden=[12], likelihood=Laplace(), subspace=subspace), x[:400], y[:400])
    assert rmse(model, x[400:], y[400:]) < 18
    assert 0.84 < coverage(model, x[400:], y[400:]) < 0.96
    model.save("own.ckpt")
    assert torch.equal(ProgressiveNet.load_from_checkpoint("own.ckpt").predict(x).stddev, model.predict(x).stddev)


def test_a_likelihood_that_fails_partway_changes_nothing():
    class Fragile(Likelihood):
        def distribution(self, outputs):
            return torch.distributions.Exponential(outputs.exp())

    model = fit(small(likelihood=Fragile()), wave(20)[0], np.linspace(0.5, 2, 20))
    before = model.state_dict()
    with pytest.raises(ValueError, match="support"):
        model.update(wave(3)[0], [1.0, 2.0, -1.0])
    assert_same_state(model, before)


@pytest.mark.parametrize("y", [1.0, 2.5, -40.0])
def test_student_t_prediction_is_the_convolution(y):
    prediction = StudentTPrediction(column(1.0), column(0.3), column(0.25), df=4)

    def convolved(function):
        return integrate.quad(lambda f: stats.norm.pdf(f, 1, 0.3**0.5) * function(y, 4, f, 0.5), -6, 8)[0]

    assert prediction.log_prob([y]).item() == pytest.approx(np.log(convolved(stats.t.pdf)), abs=1e-4)
    assert prediction.cdf([y]).item() == pytest.approx(convolved(stats.t.cdf), abs=1e-6)
    assert prediction.cdf(prediction.interval(0.99)[1]).item() == pytest.approx(0.995)
    assert prediction.sample((200_000,)).var().item() == pytest.approx(prediction.variance.item(), rel=0.1)
    with pytest.raises(ValueError, match="df"):
        StudentT(df=2)


def test_count_prediction_is_negative_binomial():
    prediction, reference = (
        CountPrediction(column(0.2, 50), column(0.01, 100)),
        stats.nbinom([4, 25], [4 / 4.2, 1 / 3]),
    )
    np.testing.assert_allclose(prediction.log_prob([1, 60]), reference.logpmf([1, 60]))
    np.testing.assert_allclose(prediction.variance, reference.var())
    np.testing.assert_array_equal(torch.stack(prediction.interval(0.9)), reference.interval(0.9))


def test_mixture_prediction_matches_the_gaussian_closed_form():
    def conditional(outputs):
        return torch.distributions.Normal(outputs, 0.5)

    prediction = MixturePrediction(column(0, 1), column(0.3, 1)[..., None], conditional, column(10)[0], column(2)[0])
    reference = stats.norm([10, 12], 2 * np.sqrt([0.55, 1.25]))
    np.testing.assert_allclose(prediction.stddev, reference.std())
    np.testing.assert_allclose(prediction.log_prob([11, 9]), reference.logpdf([11, 9]), atol=0.01)
    np.testing.assert_allclose(torch.stack(prediction.interval(0.9)), reference.interval(0.9), atol=0.15)
    np.testing.assert_allclose(prediction.sample((50_000,)).std(0), reference.std(), rtol=0.02)
