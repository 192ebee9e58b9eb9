"""The additive model beside the hidden layer, on the columns and targets of ordinary tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_state, fit, small, trainer, wave
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

from pgf_lightning import PGFClassifier, PGFRegressor, ProgressiveNet
from pgf_lightning.callbacks import ReplayBudget
from pgf_lightning.datamodules import ArrayDataModule, TableDataModule
from pgf_lightning.distributions import GaussianPrediction
from pgf_lightning.likelihoods import Bernoulli, Categorical, Units
from pgf_lightning.model import assembly
from pgf_lightning.model.calibration import calibrated
from pgf_lightning.model.stacking import stacked
from pgf_lightning.networks import AdditiveMLP
from pgf_lightning.tables.writing import prediction_columns

NOISE = 0.2


@pytest.fixture
def random():
    return np.random.default_rng(0)


def additive(**settings):
    return ProgressiveNet(additive=True, hidden=[4], **settings)


def regressor(**settings):
    return PGFRegressor(hidden=[4], max_epochs=3, **settings)


def table(random, size):
    x = pd.DataFrame(random.normal(size=(size, 2)), columns=["a", "b"])
    return x, (np.sin(2 * x.a) + x.b + NOISE * random.normal(size=size)).to_numpy()


def held_out_error(x, y, size, **settings):
    return np.sqrt(np.mean((regressor(**settings).fit(x[:size], y[:size]).predict(x[size:]) - y[size:]) ** 2))


def coverage(prediction, y):
    lower, upper = (bound.numpy() for bound in prediction.interval(0.9))
    return np.mean((lower <= y) & (y <= upper))


def skewed(random, size):
    x = random.uniform(-2, 2, (size, 2))
    return x, np.exp(x[:, 0] + 0.5 * random.normal(size=size))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_network_and_its_jacobian_are_the_formulas(outputs):
    torch.manual_seed(0)
    network = AdditiveMLP(6, [4], outputs, "tanh", torch.tensor([0, 4, 2]), first_summed=1)
    weights, x = torch.randn(1, network.num_weights).double(), torch.randn(5, 6).double()

    def formula(weights):
        first, last = weights[:16].view(4, 4), weights[16:].view(outputs, 10)
        hidden = (x[:, [0, 4, 2]] @ first[:, :3].T + first[:, 3]).tanh()
        return (hidden @ last[:, :4].T + x[:, 1:] @ last[:, 4:9].T + last[:, 9]).flatten()

    values, jacobian = network.linearize(weights, x)
    assert_close(values[0], formula(weights[0]))
    assert_close(jacobian[0], torch.autograd.functional.jacobian(formula, weights[0]))
    assert_close(network.evaluate(weights, x).flatten(), formula(weights[0]).float())


@pytest.mark.parametrize(("likelihood", "outputs"), [(Bernoulli(), 1), (Categorical(), 3)])
def test_newton_terms_are_the_derivatives(likelihood, outputs):
    logits, y = torch.linspace(0.5, -0.5, outputs).double(), torch.ones(1, 1).double()

    def log_prob(logits):
        return likelihood.log_prob(logits.view(1, 1, -1), y, Units.of(0 * y, y, y)).sum()

    slopes, root = (part[0, 0] for part in likelihood.newton_terms(logits.view(1, 1, -1), y))
    assert_close(slopes, torch.autograd.functional.jacobian(log_prob, logits))
    assert_close(root.T @ root, -torch.autograd.functional.hessian(log_prob, logits))


def test_many_categories_are_learnt_and_an_unseen_one_widens_the_interval(random):
    (x, y), town = table(random, 1800), np.r_[random.integers(0, 60, 1500), np.arange(60, 360)]
    x["town"], y = [f"t{code}" for code in town], y + random.normal(size=360)[town]
    model = regressor().fit(x[:1000], y[:1000])
    assert np.std(model.predict(x[1000:1500]) - y[1000:1500]) < 1.2 * NOISE
    assert 0.8 < coverage(model.predict_distribution(x[1500:]), y[1500:]) < 0.97


def test_the_levels_of_a_large_column_interact(random):
    hour, is_workday = random.integers(0, 24, 3000), random.integers(0, 2, 3000)
    y = random.normal(size=(24, 2))[hour, is_workday] + NOISE * random.normal(size=3000)
    assert held_out_error(pd.DataFrame({"hour": pd.Categorical(hour), "workday": is_workday}), y, 2400) < 1.3 * NOISE


def test_among_too_many_levels_those_that_matter_are_kept(random, monkeypatch):
    monkeypatch.setattr(assembly, "_ADDITIVE_LEVELS", 20)
    x = pd.DataFrame(random.choice(list("abcdefghij"), (1200, 12)))
    y = 2.0 * (x[7] == "j") - 2.0 * (x[11] == "c") + NOISE * random.normal(size=1200)
    model = regressor().fit(x[:800], y[:800])
    assert len(model.learner_.current.encoding.features.inputs) <= 20 + 2 * 12 + 1
    assert np.std(model.predict(x[800:]) - y[800:]) < 1.2 * NOISE


def test_rare_categories_that_say_nothing_do_no_harm(random):
    (x, y), share = table(random, 1200), 1 / np.arange(1, 51)
    x["shop"] = [f"s{shop}" for shop in random.choice(50, 1200, p=share / share.sum())]
    assert held_out_error(x, y, 800) < 1.05 * held_out_error(x, y, 800, ignore="shop")


def test_a_rare_category_among_blanks_is_learnt(random):
    x, y = table(random, 600)
    x["note"] = ["a"] * 80 + ["c"] * 5 + [None] * 515
    model = regressor().fit(x, y + 2 * (x.note == "c"))
    assert np.mean(model.predict(x.assign(note="c")) - y) == pytest.approx(2, abs=0.4)


def test_lognormal_inputs(random):
    x = random.normal(size=(1500, 2))
    assert held_out_error(np.exp(3 * x), x.sum(1) + NOISE * random.normal(size=1500), 1000) < 1.3 * NOISE


def test_round_off_is_no_signal(random):
    x, y = table(random, 600)
    x["rate"] = np.where(y > 0, 0.1 + 0.2, 0.3)
    prediction = regressor().fit(x[:400], y[:400]).predict_distribution(x[400:].astype("float32"))
    assert np.std(prediction.mean.numpy() - y[400:]) < 1.3 * NOISE > prediction.stddev.mean()


@pytest.mark.parametrize("y", [np.full(200, 3.0), np.zeros(200), np.where(np.arange(200) % 2, 0.1 + 0.2, 0.3)])
def test_a_constant_target(random, y):
    x = random.normal(size=(200, 2))
    assert np.allclose(regressor().fit(x, y).predict(x), y, atol=1e-2)


def test_columns_are_read_by_their_type_and_the_options_and_not_by_their_name(random):
    code, hours, day = random.integers(0, 25, 900), random.uniform(0, 4, 900), random.permutation(900)
    y = 2 * random.normal(size=25)[code] + hours + day / 300 + NOISE * random.normal(size=900)
    x = pd.DataFrame({"code": pd.Categorical(code), "wait": pd.to_timedelta(hours, "h"), "day_index": day})
    assert 0.9 * NOISE < held_out_error(x.assign(leak=y), y, 600, ignore="leak") < 1.2 * NOISE
    assert held_out_error(x, y, 600, numeric=["code"]) > 2 * NOISE


def test_intervals_follow_the_noise_and_the_sign_and_means_average_right(random):
    x, y = skewed(random, 4000)
    model, x, y = regressor().fit(x[:1000], y[:1000]), x[1000:], y[1000:]
    for part in x[:, 0] < -1, x[:, 0] > 1:
        assert 0.84 < coverage(model.predict_distribution(x[part]), y[part]) < 0.96
    assert model.predict_distribution(3 * x).interval(0.999)[0].min() >= 0
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.06)


def test_noise_that_varies_in_a_target_of_either_sign(random):
    x = random.uniform(-2, 2, (1000, 2))
    model = regressor().fit(x, x[:, 1] + np.exp(x[:, 0] / 2) * random.normal(size=1000))
    assert np.allclose(model.predict([[-1.5, 0], [1.5, 0]], return_std=True)[1], np.exp([-0.75, 0.75]), rtol=0.2)


def test_a_gaussian_likelihood_stays_gaussian(random):
    x, y = skewed(random, 200)
    assert isinstance(regressor(likelihood="gaussian", members=1).fit(x, y).predict_distribution(x), GaussianPrediction)


@pytest.mark.parametrize("memory", [4096, 200])
def test_negative_targets_may_still_come(random, memory):
    x, y = skewed(random, 1200)
    x[400:, 1] += 5
    y[400:] -= 3
    model = regressor(memory=memory).fit(x[:400], y[:400]).partial_fit(x[400:1000], y[400:1000])
    assert model.predict(x[1000:]).mean() == pytest.approx(y[1000:].mean(), abs=0.4)


def test_joint_predictions_and_functions_agree_with_predict(random):
    x, y = skewed(random, 300)
    model = fit(additive(), x, y, 2)
    prediction, joint = model.predict(x[:20]), model.predict_joint(x[:20], noise=True)
    assert_close((joint.mean, joint.variance), (prediction.mean, prediction.variance))
    functions = model.sample_functions(2000, seed=0, balanced=True)(x[:20])
    assert_close(functions.mean(0), prediction.mean, rtol=0.03, atol=0)
    assert_close(functions.var(0), prediction.epistemic_variance, rtol=0.4, atol=0)
    assert len(set(model.query(x, 3).tolist())) == 3
    assert model.condition(x[:1], 3 * prediction.mean[:1]).predict(x[:1]).mean > prediction.mean[0]


@pytest.mark.parametrize("settings", [{"additive": True}, {"subspace": "outputs"}])
def test_targets_learn_the_correlation_of_their_noise(random, settings):
    x = random.normal(size=(400, 2))
    y = x[:, :1] + random.normal(size=(400, 1)) * [1, 1, 0] + 0.5 * random.normal(size=(400, 3))
    covariance = fit(ProgressiveNet(hidden=[3], **settings), x, y, 2).predict_joint(x[:2], noise=True).covariance_matrix
    expected = np.kron(np.eye(2), np.outer([1, 1, 0], [1, 1, 0]) + np.eye(3) / 4)
    assert np.allclose(covariance, expected, atol=0.3)


def test_a_small_count_that_is_read_as_classes_gets_a_mean(random):
    x, _ = table(random, 300)
    visits, model = random.poisson(np.exp(x.a / 2)).clip(0, 4), additive()
    trainer().fit(model, TableDataModule(x.assign(visits=visits), "visits"))
    columns = prediction_columns(model.predict(x), model.tables.schema.targets, 0.9)
    assert columns["visits_mean"].mean() == pytest.approx(visits.mean(), rel=0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_classes(random, classes):
    x, y = table(random, 900)
    labels = np.digitize(y, [0, 1][: classes - 1])
    assert PGFClassifier(hidden=[4]).fit(x[:600], labels[:600]).score(x[600:], labels[600:]) > 0.85


def test_drift_and_many_classes_keep_the_plain_network(random):
    x, y = table(random, 60)
    for data in (
        TableDataModule(x.assign(y=y), "y", shuffle=False),
        TableDataModule(x.assign(y=list("abcdefghij") * 6), "y"),
    ):
        model, run, resumed = additive(), trainer(), additive()
        run.fit(model, data)
        run.save_checkpoint("model.ckpt")
        trainer().test(resumed, data, "model.ckpt", verbose=False)
        assert (resumed.learner.members, resumed.learner.current.encoding.layout) == (1, None)


def test_stacking_finds_the_weights_of_a_known_mixture(random):
    y = np.where(random.random(5000) < 0.8, 0, 4) + random.normal(size=5000)
    log_probs = -(torch.tensor(y) - torch.tensor([[0], [4], [9]])).square() / 2
    assert np.allclose(stacked(log_probs), [0.8, 0.2, 0], atol=0.02)


@pytest.mark.parametrize("likelihood", [None, "bernoulli"])
def test_a_member_that_has_gone_astray_gets_little_weight(likelihood):
    x, y = wave(300)
    model = fit(additive(likelihood=likelihood), x, y > 0 if likelihood else y)
    before, learner = model.predict(x).mean, model.learner
    state, belief = learner.current, learner.current.filter.belief
    mean = belief.mean.clone()
    mean[1, -1] += 10  # The output's bias.
    learner.state = calibrated(
        learner.assembly, state._replace(filter=state.filter._replace(belief=belief._replace(mean=mean)))
    )
    assert learner.state.encoding.member_weights[1] < 0.1
    assert (model.predict(x).mean - before).abs().mean() < 0.15
    assert (model.sample_functions(400, seed=0)(x).mean(0) - before).abs().mean() < 0.15


@pytest.mark.parametrize("likelihood", [None, "bernoulli"])
def test_one_pass_over_more_rows_than_the_memory_holds(likelihood):
    (x, y), (x_test, y_test) = wave(3000), wave(1000, seed=1)
    model = fit(additive(likelihood=likelihood, memory=400), x, y > 0 if likelihood else y)
    assert model.learner.current.memory.rows.size <= 400
    model.update(x_test[:100], y_test[:100] > 0 if likelihood else y_test[:100])
    prediction = model.predict(x_test)
    if likelihood:
        assert np.mean(prediction.mode.numpy() == (y_test > 0)) > 0.96
    else:
        assert np.std(prediction.mean.numpy() - y_test) < 0.11
        assert 0.85 < coverage(prediction, y_test) < 0.95


def test_the_fit_stops_when_the_evidence_does(random):
    x, y = random.normal(size=(1500, 2)), random.normal(size=1500)
    model, run = additive(), trainer(max_epochs=10, callbacks=[ReplayBudget()])
    run.fit(model, ArrayDataModule(x, y))
    assert 3 < run.current_epoch < 10
    assert 3 < PGFRegressor(hidden=[4]).fit(x, y).n_iter_ < 10


def test_a_fit_scores_no_rows_that_made_its_layout():
    def scores(model):
        run = trainer(logger=CSVLogger("."))
        run.fit(model, ArrayDataModule(*wave(200)))
        return [name for name in pd.read_csv(f"{run.logger.log_dir}/metrics.csv") if name.startswith("stream")]

    assert scores(small())
    assert not scores(additive())


@pytest.mark.parametrize("likelihood", [None, "bernoulli"])
def test_chunks_and_checkpoints_change_nothing(random, likelihood):
    x, y = skewed(random, 420)
    y = y > 1 if likelihood else y
    whole, pieces = (additive(likelihood=likelihood, memory=300) for _ in range(2))
    whole.update(x, y)
    for start in range(0, 420, 47):
        pieces.update(x[start : start + 47], y[start : start + 47])
        pieces.save("model.ckpt")
        pieces = ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert whole.learner.current.encoding.layout
    assert_same_state(whole, pieces)
    whole.save("shared.ckpt", weights_only=True)
    assert_close(ProgressiveNet.load_from_checkpoint("shared.ckpt").predict(x).mean, whole.predict(x).mean)


@pytest.mark.parametrize("steps", [70, 350])
def test_a_fit_resumes_to_the_same_bits(random, steps):
    x, y = skewed(random, 220)
    first, resumed = trainer(max_epochs=3, max_steps=steps), additive()
    first.fit(additive(), ArrayDataModule(x, y))
    first.save_checkpoint("model.ckpt")
    trainer(max_epochs=3).fit(resumed, ArrayDataModule(x, y), ckpt_path="model.ckpt")
    assert_same_state(resumed, fit(additive(), x, y, 3))


def test_growing_changes_nothing_about_the_rows_so_far(random):
    (x, y), model = table(random, 400), additive(memory=200)
    rows = x.assign(town=random.choice(list("abcdefghijklmnopq"), 400), y=y)
    trainer(max_epochs=2).fit(model, TableDataModule(rows, "y", test_fraction=0))
    before, weights = model.predict(rows), model.belief.mean.shape[1]
    model.prepare(model.tables.inputs(rows[:1].assign(town="new")), [0.0])
    assert model.belief.mean.shape[1] == weights + 5
    assert_close(
        (model.predict(rows).mean, model.predict(rows).stddev), (before.mean, before.stddev), atol=1e-3, rtol=0
    )
