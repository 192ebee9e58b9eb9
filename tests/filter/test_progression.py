import math

import numpy as np
import pytest
import torch
from scipy import integrate

from pgf_lightning.filter.progression import Samples, adaptive_step, fixed_step, progress
from pgf_lightning.filter.sampling.lcd import lcd_samples
from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.linalg import random_samples


def run(log_likelihood, samples, rule=adaptive_step, max_steps=200):
    def draw(shift, factor):
        return Samples(shift, factor, points.outputs(lambda u: u.mT, shift, factor))

    points = SampleSet(samples)
    start = draw(torch.zeros(1, len(samples), 1).double(), torch.eye(len(samples)).double()[None])
    shift, change, steps = progress(start, draw, lambda u: log_likelihood(u[0])[None], points, rule, max_steps, [1.0])
    return shift[0, :, 0], change[0], steps[0]


def moments(log_likelihood):
    def integral(power):
        return integrate.quad(lambda u: u**power * math.exp(log_likelihood(u) - u * u / 2), -10, 10, limit=200)[0]

    mean = integral(1) / integral(0)
    return mean, integral(2) / integral(0) - mean**2


@pytest.mark.parametrize("size", [None, 0.1, 0.3])
def test_skewed_likelihood_matches_quadrature(size):
    rule = fixed_step(size) if size else adaptive_step
    shift, change, steps = run(lambda u: 7 * u[:, 0] - 2 * u[:, 0].exp(), lcd_samples(1, 512), rule)
    mean, variance = moments(lambda u: 7 * u - 2 * np.exp(u))
    assert shift.item() == pytest.approx(mean, abs=0.1 * variance**0.5 + 0.03)
    assert 1 + change.item() == pytest.approx(variance, rel=0.15)
    assert len(steps.step_sizes) > 1
    assert sum(steps.step_sizes) == pytest.approx(1, abs=1e-12)
    if size:
        assert len(steps.step_sizes) == math.ceil(1 / size)


def test_one_step_is_exact_moment_matching():
    shift, change, steps = run(lambda u: torch.nn.functional.logsigmoid(u[:, 0] - 1), lcd_samples(1, 512))
    assert steps.step_sizes == (1.0,)
    assert (shift.item(), 1 + change.item()) == pytest.approx(moments(lambda u: -np.log1p(np.exp(1 - u))), abs=2e-3)


def test_flat_likelihood_changes_nothing():
    shift, change, steps = run(lambda u: torch.full((len(u),), -3.0).double(), random_samples(30, 256).float())
    assert not shift.any()
    assert not change.any()
    assert steps == ((1.0,), 1.0, False)


def test_impossible_samples_get_no_weight():
    shift, change, _ = run(lambda u: torch.where(u[:, 0] > 0, 0, -math.inf).double(), lcd_samples(1, 512))
    assert (shift.item(), 1 + change.item()) == pytest.approx((math.sqrt(2 / math.pi), 1 - 2 / math.pi), abs=5e-3)


@pytest.mark.parametrize(("value", "cause"), [(-math.inf, "zero for every sample"), (math.nan, "NaN")])
def test_useless_likelihood_is_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        run(lambda u: torch.full((len(u),), value), random_samples(1, 16))


def test_capped_row_keeps_what_was_absorbed():
    shift, _, steps = run(lambda u: -50 * (u[:, 0] - 30) ** 2, lcd_samples(1, 128), max_steps=3)
    assert steps.capped
    assert len(steps.step_sizes) == 3
    assert 0 < sum(steps.step_sizes) < 1
    assert 1 < shift.item() < 30


def test_a_fixed_step_that_starves_the_samples_leaves_a_valid_covariance():
    _, change, _ = run(lambda u: -1e6 * (u - 1).square().sum(1), random_samples(4, 64), fixed_step(1.0))
    assert torch.linalg.eigvalsh(change + torch.eye(4)).min() > 1e-3
