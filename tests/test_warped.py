import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from pgf_lightning._utils.interpolation import interpolate
from pgf_lightning.distributions import GaussianPrediction
from pgf_lightning.distributions.warped import ResidualShape, Warp, WarpedPrediction
from pgf_lightning.likelihoods.response import NoiseProfile


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def latent(mean, variance):
    return GaussianPrediction(mean, variance.expand_as(mean) / 4, 3 * variance / 4)


def test_interpolation_is_numpys_and_goes_on_straight():
    random = np.random.default_rng(0)
    knots, heights, values = (
        np.sort(random.normal(size=(3, 6))),
        random.normal(size=(3, 6)),
        random.normal(size=(50, 3)),
    )
    values = values.clip(knots[:, 0], knots[:, -1])
    found, _ = interpolate(*map(torch.tensor, (values, knots, heights)))
    assert np.allclose(found.T, list(map(np.interp, values.T, knots, heights, strict=True)))
    assert interpolate(double(-2, 5)[:, None], double(0, 1, 2)[None], double(0, 1, 3)[None])[0].tolist() == [[-2], [9]]


def test_under_a_logarithm_it_is_lognormal():
    warp = Warp(*double(1e-9, 0, 1e-9, 1e9, 0)[:, None])
    prediction = WarpedPrediction(latent(double(1, 3)[:, None], double(0.25)), warp, ResidualShape.gaussian(warp.low))
    truth, y = stats.lognorm(0.5, scale=np.exp([1, 3])), [2.0, 40.0]
    assert np.allclose(prediction.mean, truth.mean(), rtol=1e-4)
    assert np.allclose(prediction.variance, truth.var(), rtol=1e-2)
    assert np.allclose(prediction.epistemic_variance, prediction.variance / 4)
    assert np.allclose(prediction.log_prob(y), truth.logpdf(y))
    assert np.allclose(prediction.cdf(y), truth.cdf(y))
    assert np.allclose(np.stack(prediction.interval(0.9)), truth.interval(0.9))


@pytest.mark.parametrize("seed", range(3))
def test_any_warp_and_shape_make_one_distribution(seed):
    torch.manual_seed(seed)
    warp = Warp(double(0.5, 1e-9), double(1, 0), double(0, 0.5), double(6, 9), double(-torch.inf, -torch.inf))
    quantiles = ResidualShape.gaussian(warp.low).quantiles
    quantiles = (0.2 + torch.rand_like(quantiles)).cumsum(1) - 4
    prediction = WarpedPrediction(
        latent(torch.rand(1, 2).double() + 1, double(0.3, 0.5)), warp, ResidualShape(quantiles, double(0.9, 1.1))
    )
    grid = torch.linspace(-20, 80, 200_001).double().view(-1, 1, 1).expand(-1, 1, 2)
    density = prediction.log_prob(grid).exp()
    assert_close(torch.cumulative_trapezoid(density, grid, dim=0), prediction.cdf(grid[1:]), atol=1e-3, rtol=0)
    assert_close(torch.trapezoid(density * grid, grid, dim=0), prediction.mean, atol=0, rtol=5e-3)
    assert_close(prediction.sample((50_000,)).mean(0), prediction.mean, atol=0, rtol=0.02)
    levels = double(0.001, 0.3, 0.99).view(-1, 1, 1)
    assert_close(prediction.cdf(prediction.icdf(levels)), levels.expand(3, 1, 2))


def test_nothing_falls_below_the_floor():
    warp = Warp(*double(1, 1, 0, 0, 0)[:, None])
    prediction = WarpedPrediction(latent(double(0)[:, None], double(1)), warp, ResidualShape.gaussian(warp.low))
    assert prediction.sample((100,)).min() == prediction.interval(0.9)[0] == prediction.cdf(-0.1) == 0
    assert prediction.mean.item() == pytest.approx(stats.norm.pdf(0), rel=5e-3)


def test_the_noise_profile_finds_a_known_one():
    torch.manual_seed(0)
    x = torch.randn(20_000, 2).double()
    truth = 0.1 * (0.8 * x[:, :1].clamp(-3, 3)).exp()
    flat = NoiseProfile.flat(torch.arange(2), double(0, 1, 0)[:, None])
    profile, level = flat.fitted(x, truth * torch.randn_like(truth).square())
    assert (level * profile(x) / truth).log().square().mean().sqrt() < 0.05
