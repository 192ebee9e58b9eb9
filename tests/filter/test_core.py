"""The filter as plain functions."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import normal, random_covariance, small, wave
from torch.testing import assert_close

from pgf_lightning.filter import ActivationSpace, Filter, OutputSpace, WeightSpace, init, predict, step
from pgf_lightning.likelihoods import Categorical
from pgf_lightning.networks import MLP

LINE = MLP(2, [], 1)


def sobol(count, dimension):
    return torch.special.ndtri(torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0).draw(count))


def run(config, state, x, y):
    for row, target in zip(x, y, strict=True):
        state, info = step(config, state, row, target)
    return state, info


@pytest.mark.parametrize(
    ("space", "options", "tolerance"),
    [
        (OutputSpace, {}, 1e-9),
        (WeightSpace, {"sampler": sobol, "num_samples": 8192}, 0.1),
        (ActivationSpace, {"step_rule": lambda values, remaining: 1 / values.std(1), "num_samples": 2048}, 0.1),
    ],
)
def test_a_line_is_bayesian_regression(space, options, tolerance):
    (x, y), mean, prior = map(torch.tensor, wave(30)), normal(3), random_covariance(3)
    config, design = Filter(space(LINE), noise_variance=0.25, **options), torch.nn.functional.pad(x, (0, 1), value=1)
    state, _ = run(config, init(config, mean, prior), x, y)
    covariance = (prior.inverse() + design.T @ design / 0.25).inverse()
    expected = covariance @ (prior.inverse() @ mean + design.T @ y / 0.25)
    assert ((state.belief.mean[0] - expected) / covariance.diag().sqrt()).abs().max() < tolerance
    assert_close(
        predict(config, state, x).variance, (design @ covariance * design).sum(1) + 0.25, rtol=tolerance, atol=0
    )


def test_it_is_the_filter_that_the_model_runs():
    (x, y), model = wave(30), small(subspace="activations", standardize=False, noise_variance=0.1)
    model.prepare(x, y)
    config = Filter(ActivationSpace(MLP(2, [6], 1)), noise_variance=0.1)
    state, _ = run(config, init(config, model.belief.mean, model.belief.variance), x, y)
    model.update(x, y)
    assert_close(predict(config, state, x).mean, model.predict(x).mean, atol=1e-3, rtol=0)


def test_a_step_changes_no_state_and_reports_the_rules_sizes():
    config = Filter(WeightSpace(LINE), step_rule=lambda values, remaining: torch.tensor([0.4, 1.0]))
    start = init(config, normal(2, 3))
    _, info = step(config, start, [1.0, 2.0], 0.5)
    assert [progress.step_sizes for progress in info.progress] == [pytest.approx((0.4, 0.4, 0.2)), (1.0,)]
    assert_close((start.belief.mean, start.belief.variance), (normal(2, 3), torch.ones(2, 3).double()), atol=0, rtol=0)


def test_any_points_are_whitened_so_that_a_vague_row_changes_nothing():
    config = Filter(WeightSpace(LINE), noise_variance=1e20, sampler=lambda *shape: 3 + torch.rand(shape))
    state, _ = step(config, init(config, normal(3), random_covariance(3)), [1.0, 2.0], 0.5)
    assert_close(config.samples.half @ config.samples.half.T / 128, torch.eye(3).double())
    assert_close((state.belief.mean[0], state.belief.covariance[0]), (normal(3), random_covariance(3)))


def test_classes():
    (x, y), network = wave(200), MLP(2, [5], 3, "tanh")
    config, labels = Filter(OutputSpace(network), Categorical(3)), np.digitize(y, [-0.5, 0.5])
    state, _ = run(config, init(config, normal(network.num_weights) / 2), x, labels)
    assert (predict(config, state, x).mode.numpy() == labels).mean() > 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mean": torch.zeros(4)}, r"have shape \(3,\)"),
        ({"prior": -1.0}, "must be positive"),
        ({"prior": torch.ones(3, 3)}, "positive definite"),
        ({"prior": torch.ones(2)}, "does not fit"),
        ({"prior": torch.eye(3), "covariance": "diagonal"}, "cannot hold a whole matrix"),
        ({"x": [1.0]}, r"x must have shape \(n, 2\)"),
        ({"y": torch.nan}, "y holds nan"),
        ({"process_noise": -1}, "process_noise"),
        ({"sampler": lambda count, dimension: torch.randn(dimension, count)}, r"shape \(128, 3\)"),
        ({"sampler": torch.ones}, "span all 3 dimensions"),
        ({"step_rule": lambda values, remaining: 0.0}, "positive size"),
    ],
)
def test_mistakes_are_named(changes, message):
    options = {"mean": torch.zeros(3), "prior": 1.0, "x": [1.0, 2.0], "y": 0.0} | changes
    mean, prior, x, y = map(options.pop, ("mean", "prior", "x", "y"))
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        config = Filter(WeightSpace(LINE), **options)
        step(config, init(config, mean, prior), x, y)


def test_it_imports_no_lightning():
    script = "import sys, pgf_lightning.filter; assert not {'lightning', 'torchmetrics', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
