"""Each fast routine against the plain dense formula."""

import math
from typing import get_args

import pytest
import torch
from helpers import normal, random_covariance
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.testing import assert_close

from pgf_lightning.filter import ActivationSpace, Filter, WeightSpace, init, random_sampler, step
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Dense
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.projection import whiten
from pgf_lightning.likelihoods import Gaussian
from pgf_lightning.networks import MLP, ActivationName

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(1, 5), st.integers(0, 1000), st.booleans())
def test_lift_is_conditioning(size, seed, singular):
    mean, covariance, a = normal(8, seed=seed), random_covariance(8, seed), normal(size, 8, seed=seed + 1)
    a = torch.cat([a, a[:1]]) if singular else a
    root, gain = whiten((a @ covariance @ a.T)[None], (a @ covariance)[None], singular=True)
    # Observe z with unit noise, in the whitened coordinates.
    y = normal(1, 1, len(a), seed=seed + 2)
    posterior = (torch.eye(len(a)) + root.mT @ root).inverse()
    belief = Belief(mean[None], Dense([covariance[None]]))
    lifted = belief.lift(gain, (y @ root @ posterior).mT, posterior - torch.eye(len(a)))
    expected = (covariance.inverse() + a.T @ a).inverse()
    assert_close(lifted.covariance[0], expected, atol=1e-6, rtol=1e-6)
    assert_close(lifted.mean[0], mean + expected @ a.T @ y.flatten(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("activation", get_args(ActivationName))
@pytest.mark.parametrize(
    ("hidden", "outputs", "skip"), [([], 2, False), ([4], 1, True), ([4, 3], 3, True), ([4, 3], 1, False)]
)
def test_mlp_matches_a_plain_forward_pass_and_autograd(activation, hidden, outputs, skip):
    network = MLP(3, hidden, outputs, activation, skip)
    weights, x = normal(network.num_weights), normal(5, 3, seed=1)

    def plain(weights):
        *layers, last = network.layers(weights)
        values = x
        for layer in layers:
            values = getattr(torch.nn.functional, activation)(values @ layer[:, :-1].T + layer[:, -1])
        return (torch.cat([values, x], 1) if skip else values) @ last[:, :-1].T + last[:, -1]

    values, jacobians = network.linearize(torch.stack([0 * weights, weights]), x)
    assert_close(values[1], plain(weights).flatten())
    assert_close(jacobians[1], torch.autograd.functional.jacobian(plain, weights).flatten(0, 1))
    assert_close(network.evaluate(weights[None], x)[0], plain(weights).float(), atol=1e-4, rtol=1e-4)

    both, blocks = torch.stack([0 * weights, weights]), [normal(2, size, size) for size in network.layer_sizes]
    for parts in (blocks, [normal(2, len(weights), len(weights))]):
        assert_close(network.jacobian_times(both, x, parts), jacobians @ Dense(parts).matrix)


def test_activation_space_is_the_dense_projection():
    network, x = MLP(3, [4, 2], 1, "tanh"), normal(1, 3)
    mean, covariance = normal(network.num_weights, seed=1), random_covariance(network.num_weights)
    extended = torch.cat([x[0], torch.ones(1)])
    a = torch.block_diag(torch.kron(torch.eye(4), extended[None]), torch.eye(network.num_weights - 16))
    space = ActivationSpace(network)
    assert_close(
        space.project(Belief(mean[None], Dense([covariance[None]])), x, mean[None])[:3],
        ((a @ mean)[None, :, None], (a @ covariance @ a.T)[None], (a @ covariance)[None]),
    )
    assert_close(space.evaluate((a @ mean)[None, :, None], x)[0], network.linearize(mean[None], x)[0])


def test_activations_agree_with_weights():
    network = MLP(3, [4], 1, "relu")
    start = Belief(normal(1, 21) / 2, Dense([random_covariance(21)[None] / 4]))
    results = []
    for space in (ActivationSpace(network), WeightSpace(network)):
        config = Filter(space, noise_variance=0.3, sampler=random_sampler, num_samples=100_000)
        state = init(config, start.mean, start.covariance)
        for x, y in zip(normal(5, 3, seed=2), normal(5, seed=3), strict=True):
            state, _ = step(config, state, x, y)
        results.append(state.belief)
    first, second = results
    assert (first.mean - second.mean).norm() < 0.06 * (first.mean - start.mean).norm()
    assert (first.covariance - second.covariance).norm() < 0.1 * (first.covariance - start.covariance).norm()


@pytest.mark.parametrize(
    ("residuals", "variance"), [([0.0], 1.0), ([0.3], 1.0), ([1.0], 0.5), ([0.6], 0.05), ([0.1, -0.5, 0.4] * 9, 0.06)]
)
def test_noise_update_matches_quadrature(residuals, variance):
    def integral(power):
        def density(s):
            evidence = stats.norm.pdf(residuals, 0, (0.02 + math.exp(s)) ** 0.5).prod()
            return stats.norm.pdf(s, -3, variance**0.5) * evidence

        return integrate.quad(lambda s: s**power * density(s), -12, 6, epsabs=0)[0]

    mean, rows = integral(1) / integral(0), torch.tensor(residuals).double().view(1, -1, 1)
    before = NoiseBelief(*torch.tensor([-3, variance]).double().view(2, 1, 1))
    after = before.update(rows, torch.full_like(rows, 0.02), Gaussian().log_evidence)
    assert [part.item() for part in after] == pytest.approx([mean, integral(2) / integral(0) - mean**2], rel=2e-3)
