import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_belief, assert_same_state, coverage, fit, rmse, small, wave

from pgf_lightning import ProgressiveNet, StepLimitWarning


def linear_rows(size=60):
    random = np.random.default_rng(0)
    x = random.normal(size=(size, 3))
    return x, x @ [1, -2, 0.5] + 0.3 + 0.5 * random.normal(size=size)


def linear(**options):
    return ProgressiveNet(hidden=[], noise_variance=0.25, prior_variance=2.0, standardize=False, **options)


def closed_form(x, y):
    design = np.c_[x, np.ones(len(x))]
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(4) / 2)
    return covariance @ design.T @ y / 0.25, covariance


@pytest.mark.parametrize(("subspace", "tolerance"), [("outputs", 1e-9), ("activations", 0.1), ("weights", 0.15)])
@pytest.mark.usefixtures("early_blocks")
def test_linear_model_matches_bayesian_regression(subspace, tolerance):
    x, y = linear_rows()
    model = linear(subspace=subspace, num_samples=2048)
    model.update(x, y)
    mean, covariance = closed_form(x, y)
    assert np.abs((model.belief.mean.numpy() - mean) / np.sqrt(covariance.diagonal())).max() < tolerance
    assert np.linalg.norm(model.belief.covariance.numpy() - covariance) < tolerance * np.linalg.norm(covariance)

    design, prediction = np.c_[x, np.ones(len(x))], model.predict(x)
    expected = np.einsum("ij,jk,ik->i", design, covariance, design)
    np.testing.assert_allclose(prediction.epistemic_variance, expected, rtol=tolerance)
    np.testing.assert_allclose(prediction.variance, expected + 0.25, rtol=tolerance)
    joint = model.predict_joint(x[:6], noise=True).covariance_matrix
    np.testing.assert_allclose(
        joint, design[:6] @ covariance @ design[:6].T + 0.25 * np.eye(6), atol=0.02 * tolerance + 1e-9
    )


@pytest.mark.parametrize("subspace", SUBSPACES)
def test_replay_counts_no_row_twice(subspace):
    x, y = linear_rows(200)
    model = fit(linear(subspace=subspace), x, y, epochs=10)
    np.testing.assert_allclose(model.belief.covariance.diagonal(), closed_form(x, y)[1].diagonal(), rtol=0.15)
    assert model.rows_seen == 200


def test_a_second_fit_continues_from_the_first_and_its_replay_keeps_it():
    x, y = linear_rows(300)
    model = fit(fit(linear(subspace="outputs"), x[:200], y[:200]), x[200:], y[200:], epochs=10)
    mean, covariance = closed_form(x, y)
    np.testing.assert_allclose(model.belief.covariance.diagonal(), covariance.diagonal(), rtol=0.05)
    np.testing.assert_allclose(model.belief.mean, mean, atol=0.01)


def test_fitting_the_same_rows_again_is_replay():
    x, y = wave(80)
    assert_same_state(fit(fit(small(), x, y), x, y), fit(small(), x, y, epochs=2))


@pytest.mark.parametrize("subspace", ["activations", "outputs"])
def test_noise_is_learnt_for_each_target(subspace):
    random = np.random.default_rng(1)
    x = random.uniform(-1, 1, (1200, 1))
    y = np.c_[20 * x + 100, 5 * np.abs(x)] + [3, 0.5] * random.normal(size=(1200, 2))
    model = fit(small(hidden=[10], subspace=subspace), x, y)
    assert model.noise_variance.sqrt().tolist() == pytest.approx([3, 0.5], rel=0.12)
    assert model.predict(x).mean.shape == (1200, 2)


@pytest.mark.parametrize("subspace", SUBSPACES)
@pytest.mark.usefixtures("early_blocks")
def test_batch_size_target_shape_and_predictions_change_nothing(subspace):
    x, y = wave(150)
    whole, pieces = (small(hidden=[3], subspace=subspace) for _ in range(2))
    whole.update(x, y)
    for start, stop in [(0, 1), (1, 2), (2, 9), (9, 9), (9, 127), (127, 131), (131, 150)]:
        pieces.update(torch.tensor(x[start:stop]), y[start:stop, None])
        pieces.predict(x).sample()
    assert_same_state(whole, pieces)
    prediction = whole.predict(x)
    assert prediction.log_prob(y).shape == (150,)
    assert torch.equal(prediction.log_prob(y), prediction.log_prob(y[:, None]))


def test_seed_matters_and_the_global_generator_does_not():
    x, y = wave(40)
    before = torch.get_rng_state()
    first = small(subspace="activations")
    first.update(x, y)
    assert torch.equal(torch.get_rng_state(), before)
    other = small(subspace="activations", seed=1)
    other.update(x, y)
    assert not torch.equal(first.belief.mean, other.belief.mean)


def test_units_of_the_data_do_not_matter():
    x, y = wave(200)
    plain, scaled = fit(small(), x, y).predict(x), fit(small(), x * [1e-9, 1e3] + [0, 1e9], 1e6 * y - 5)
    scaled = scaled.predict(x * [1e-9, 1e3] + [0, 1e9])
    np.testing.assert_allclose((scaled.mean + 5) / 1e6, plain.mean, atol=1e-6)
    np.testing.assert_allclose(scaled.stddev / 1e6, plain.stddev, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (np.where(x == x[3, 1], np.nan, x), y), "x holds nan in row 3, column 1"),
        (lambda x, y: (x, np.where(y == y[7], np.inf, y)), "y holds inf in row 7"),
        (lambda x, y: (x[:, :1], y), r"x must have shape \(n, 2\) for n rows, not \(10, 1\)"),
        (lambda x, y: (x[0], y[:1]), r"x must have shape \(n, 2\)"),
        (lambda x, y: (x, np.c_[y, y]), r"y must have shape \(n, 1\)"),
        (lambda x, y: (x, y[:-1]), "x has 10 rows but y has 9"),
        (lambda x, y: (x.astype(complex), y), "complex"),
        (lambda x, y: (x, ["a"] * 10), "array of numbers"),
        (lambda x, y: (x, None), "y is missing"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(change, message):
    model = small()
    model.update(*wave(20))
    before = model.state_dict()
    with pytest.raises(ValueError, match=message):
        model.update(*change(*wave(10, seed=1)))
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [0]}, "hidden"),
        ({"hidden": 50}, "hidden"),
        ({"activation": "rlu"}, "activation must be one of"),
        ({"likelihood": "normal"}, "likelihood must be one of"),
        ({"subspace": "all"}, "subspace"),
        ({"sampler": "sobol"}, "sampler"),
        ({"noise_variance": 0}, "noise_variance"),
        ({"noise_variance": math.nan}, "noise_variance"),
        ({"noise_variance": 1, "likelihood": "bernoulli"}, "does not apply"),
        ({"noise_variance": [1, 2]}, "2 entries"),
        ({"process_noise": -1}, "process_noise"),
        ({"process_noise": "tuned"}, "process_noise"),
        ({"forgetting": 1}, "forgetting"),
        ({"covariance": "low_rank", "subspace": "activations"}, 'needs subspace="outputs"'),
        ({"members": 0}, "members"),
        ({"hidden": [4000], "members": 1000, "covariance": "full"}, "for 1000 members"),
        ({"step_size": 0}, "step_size"),
        ({"num_samples": 50}, "cannot span 101 dimensions"),
        ({"hidden": [1000, 1000], "covariance": "full"}, r"1,005,003 weights.*8,080\.2 GB"),
        ({"hidden": [60, 60], "subspace": "weights"}, "limited to 2,000"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ProgressiveNet(**options).update(*wave(5))


def test_an_untrained_model_says_so_and_a_prepared_one_predicts_from_its_prior():
    model, (x, y) = small(), wave(50)
    with pytest.raises(ValueError, match="no rows yet"):
        model.predict(x)
    model.prepare(x, y)
    assert model.rows_seen == 0
    assert coverage(model, x, y) > 0.9


def test_rows_that_run_out_of_steps_are_reported():
    with pytest.warns(StepLimitWarning, match="ran out of progression steps"):
        small(subspace="activations", noise_variance=1e-6, max_steps_per_row=2).update(*wave(10, noise=0))


def test_auto_samples_activations_where_that_is_affordable():
    def chosen(**options):
        model = ProgressiveNet(sampler="random", **options)
        model.prepare(*wave(10))
        return type(model.learner.filter.subspace).__name__

    assert (chosen(), chosen(hidden=[30, 30])) == ("ActivationSpace", "OutputSpace")


@pytest.mark.parametrize("drift", [{"process_noise": 1e-3}, {"process_noise": "auto"}, {"forgetting": 0.02}])
def test_drift_is_followed(drift):
    x, y = wave(900)
    y = y + np.linspace(0, 3, 900) * x[:, 0]
    fixed, moving = (fit(small(**options), x, y, shuffle=False) for options in ({"memory": 0}, drift))
    assert rmse(moving, x[-40:], y[-40:]) < 0.4 * rmse(fixed, x[-40:], y[-40:])


@pytest.mark.parametrize("process_noise", [1e-3, "auto"])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_a_level_that_travels_far_is_followed(process_noise):
    (x, y), model = wave(1500), small(process_noise=process_noise)
    y = y + 300 * (np.arange(1500) > 500)
    model.update(x, y)
    assert rmse(model, x[-100:], y[-100:]) < 0.3


def test_process_noise_is_the_system_equation():
    x, y = linear_rows(40)
    model = linear(subspace="outputs", process_noise=0.01)
    model.update(x, y)
    mean, covariance = np.zeros(4), 2 * np.eye(4)
    for row, target in zip(np.c_[x, np.ones(40)], y, strict=True):
        gain = covariance @ row / (row @ covariance @ row + 0.25)
        mean = mean + (1 - 0.01 / 2) ** 0.5 * gain * (target - row @ mean)
        covariance = (1 - 0.01 / 2) * (covariance - np.outer(gain, row @ covariance)) + 0.01 * np.eye(4)
    np.testing.assert_allclose(model.belief.mean, mean)
    np.testing.assert_allclose(model.belief.covariance, covariance, atol=1e-12)


@pytest.mark.parametrize("subspace", ["activations", "outputs"])
def test_sampled_functions_have_the_joint_distribution_and_stay_fixed(subspace):
    model, grid = fit(small(subspace=subspace), *wave(30)), wave(5, seed=3)[0]
    functions, joint = model.sample_functions(20_000, seed=0), model.predict_joint(grid)
    values = functions(grid)
    torch.testing.assert_close(joint.variance, model.predict(grid).epistemic_variance)
    assert ((values.mean(0) - joint.mean) / joint.stddev).abs().max() < 0.05
    assert (values.T.cov() - joint.covariance_matrix).norm() < 0.1 * joint.covariance_matrix.norm()
    model.update(*wave(30, seed=1))
    torch.testing.assert_close(functions(grid[:2]), values[:, :2], atol=1e-5, rtol=1e-5)


def test_predictions_do_not_depend_on_their_neighbours():
    model, x = fit(small(subspace="activations"), *wave(30)), wave(3000)[0]
    torch.testing.assert_close(model.predict(x).mean[-3:], model.predict(x[-3:]).mean, atol=1e-5, rtol=1e-5)
    assert model.predict(x[:0]).mean.shape == (0,)


def test_copies_casts_and_edits_leave_the_belief_alone():
    x, y = wave(60)
    model = fit(small(subspace="activations"), x[:30], y[:30])
    model.predict(x)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).half()]
    model.belief.mean.zero_()
    model.state_dict()["belief.mean"].zero_()
    model.update(x[30:], y[30:])
    for twin in twins:
        with torch.autocast("cpu", torch.bfloat16):
            twin.update(x[30:], y[30:])
        assert_same_belief(twin, model)


def test_replay_learns_which_inputs_matter():
    random = np.random.default_rng(0)
    x = random.normal(size=(1100, 8))
    y = np.sin(2 * x[:, 0]) + 0.2 * random.normal(size=1100)
    fixed, learnt = (fit(small(hidden=[20], learn_prior=learn), x[:100], y[:100], 10) for learn in (False, True))
    assert rmse(learnt, x[100:], y[100:]) < 0.7 * rmse(fixed, x[100:], y[100:])


def test_a_prior_learnt_from_few_rows_does_not_hold_back_a_long_stream():
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 4))
    y = x[:, 0] + 0.7 * np.sin(2 * x[:, 1]) * x[:, 2] + 0.3 * random.normal(size=5000)
    pruned, fresh = fit(small(hidden=[30]), x[:30], y[:30], 10), fit(small(hidden=[30]), x[:4000], y[:4000])
    pruned.update(x[30:4000], y[30:4000])
    assert rmse(pruned, x[4000:], y[4000:]) < 1.15 * rmse(fresh, x[4000:], y[4000:])
