"""A block against the dense formulas, applied row by row."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import normal, random_covariance
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from pgf_lightning.filter import ActivationSpace, Filter, OutputSpace, init, scan, step
from pgf_lightning.filter import config as filter_config
from pgf_lightning.filter.blocks import process_noise
from pgf_lightning.filter.drift import Drift
from pgf_lightning.filter.state import forecasts
from pgf_lightning.likelihoods import Bernoulli, Categorical, Gaussian, StudentT
from pgf_lightning.networks import MLP, ModuleNetwork

LATE = 5000  # A count of rows at which blocks have their full length.


def late(config, members=2, covariance=None):
    size = config.subspace.network.num_weights
    covariance = normal(members, size, seed=1).sigmoid() + 0.1 if covariance is None else covariance
    return init(config, normal(members, size) / 2, covariance)._replace(updates=LATE)


@pytest.mark.parametrize("form", ["full", "layer", "diagonal", "low_rank"])
@pytest.mark.parametrize("outputs", [1, 2, 4])
@pytest.mark.parametrize("q", [0.0, 0.02])
def test_a_block_is_the_dense_kalman_filter_under_one_linearisation(form, outputs, q):
    network = MLP(3, [4], outputs, "tanh", skip=True)
    config = Filter(OutputSpace(network), noise_variance=0.3, covariance=form, process_noise=q)
    start, rows = late(config), config.block_rows - 1
    x, y = normal(rows, 3, seed=2), normal(rows, outputs, seed=3)
    state, infos = scan(config, start, x, y)
    assert len(infos) == 1 < rows

    for member in range(2):
        point, prior_variance = start.belief.mean[member], start.prior.variance[member]
        mean, covariance, decay = point, prior_variance.diag(), (1 - q / prior_variance).sqrt()
        for row in range(rows):
            value, jacobian = (part[0] for part in network.linearize(point[None], x[[row]]))
            forecast, variance = value + jacobian @ (mean - point), jacobian @ covariance @ jacobian.T
            assert_close([part[member, row] for part in infos[0].forecast], [forecast, variance.diag()])
            gain = covariance @ jacobian.T @ (variance + 0.3 * torch.eye(outputs).double()).inverse()
            mean, covariance = mean + gain @ (y[row] - forecast), covariance - gain @ jacobian @ covariance
            mean = point + decay * (mean - point)
            covariance = decay[:, None] * covariance * decay + q * torch.eye(len(mean)).double()
        assert_close((state.belief.mean[member], state.belief.covariance[member]), (mean, covariance))


def labels(likelihood, rows, seed=3):
    values = normal(rows, seed=seed)
    return {Bernoulli: values > 0, Categorical: (2 * values).abs().long().clamp(max=3)}.get(type(likelihood), values)


@pytest.mark.parametrize(("likelihood", "outputs"), [(Bernoulli(), 1), (Categorical(4), 4), (StudentT(), 1)])
@pytest.mark.parametrize("q", [0.0, 0.02])
def test_progression_within_a_block_is_progression_row_by_row(likelihood, outputs, q, monkeypatch):
    """A linear model has the same linearisation everywhere. Only the centre of its drift would differ."""
    monkeypatch.setattr(Drift, "of", partial(lambda of, _, *rest: of(rest[0].mean, *rest), Drift.of))
    options = {"process_noise": q, "noise_variance": 0.5 if likelihood.has_noise_level else None}
    singly = Filter(OutputSpace(MLP(3, [], outputs)), likelihood, **options)
    assert singly.block_rows == 1
    monkeypatch.setattr(filter_config, "_CACHED_VALUES", 0)
    blocked = Filter(singly.subspace, likelihood, **options)
    x, y = normal(70, 3, seed=2), labels(likelihood, 70)
    (first, rows), (second, blocks) = (scan(config, late(config), x, y) for config in (singly, blocked))
    assert len(blocks) < 6
    assert_close((second.belief.mean, second.belief.covariance), (first.belief.mean, first.belief.covariance))
    assert_close(forecasts(likelihood, blocks).log_prob(y), forecasts(likelihood, rows).log_prob(y))


@pytest.mark.parametrize(("likelihood", "outputs"), [(Gaussian(), 1), (Bernoulli(), 1), (Categorical(4), 4)])
def test_the_trace_of_a_block_is_the_recursion_row_by_row(likelihood, outputs, monkeypatch):
    """h ← h + C Jᵀ (s − c (p s + J h)), from each row's score s and curvature c, as the row's own update shows them."""
    monkeypatch.setattr(filter_config, "_CACHED_VALUES", 0)
    network, options = MLP(3, [], outputs), {"noise_variance": 0.5} if likelihood.has_noise_level else {}
    config = Filter(OutputSpace(network), likelihood, process_noise="auto", **options)
    x, y = normal(32, 3, seed=2), labels(likelihood, 32)
    start, _ = scan(config, late(config, 1, 1e3), x[:16], y[:16])
    start = start._replace(tuning=start.tuning._replace(log_process_noise=torch.full((1, 1), -80.0).double()))
    state, trace = start, start.tuning.trace[0]
    for row, target in zip(x[16:], y[16:], strict=True):
        before, (state, _) = state.belief, step(config, state, row, target)
        shrinkage = state.belief.covariance[0] @ before.covariance[0].inverse()  # I − C Jᵀ c J
        trace = shrinkage @ (trace + (state.belief.mean - before.mean)[0])
    decay = min(0.999**16, (start.updates / state.updates) ** 5)
    assert_close(state.tuning.trace[0], trace + (decay - 1) * start.tuning.trace[0], atol=1e-6, rtol=1e-6)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    cuts=st.sets(st.integers(1, 149), max_size=12),
    count=st.sampled_from([0, 200, LATE]),
    form=st.sampled_from(["full", "layer", "diagonal", "low_rank"]),
    drift=st.sampled_from([{}, {"process_noise": 1e-3}, {"process_noise": "auto"}, {"forgetting": 0.01}]),
    likelihood=st.sampled_from([Gaussian(), Gaussian(), StudentT()]),
    members=st.integers(1, 2),
    outliers=st.sampled_from([slice(0), slice(77, 78), slice(90, None)]),
)
def test_any_chunking_gives_the_same_filter(cuts, count, form, drift, likelihood, members, outliers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filter_config, "_CACHED_VALUES", 0)
        config = Filter(OutputSpace(MLP(2, [3], 1, "tanh")), likelihood, covariance=form, rank=4, **drift)
        assert config.block_rows > 1
    x = normal(150, 2)
    y = x[:, 0].sin() + 0.2 * normal(150, seed=1)
    y[outliers] += 40
    state, infos = late(config, members)._replace(updates=count), []
    whole, expected = scan(config, state, x, y)
    for part in np.split(np.arange(150), sorted(cuts)):
        state, new = scan(config, state, x[part], y[part])
        infos += new
    assert_close(state.block_start.belief.covariance, whole.block_start.belief.covariance, atol=0, rtol=0)
    assert_close((state.block_start.belief.mean, state.noise), (whole.block_start.belief.mean, whole.noise))
    assert_close((state.belief.mean, state.belief.covariance), (whole.belief.mean, whole.belief.covariance))
    assert_close(forecasts(likelihood, infos).log_prob(y), forecasts(likelihood, expected).log_prob(y))


@pytest.mark.parametrize("drift", [{"process_noise": q} for q in (1e-3, 10.0, "auto")] + [{"forgetting": 0.01}])
@pytest.mark.parametrize("space", [OutputSpace, ActivationSpace])
def test_no_drift_winds_the_variance_up_past_the_priors(drift, space):
    """An input that stands still leaves most directions unobserved. Sampling errors move those a little."""
    config, rows = Filter(space(MLP(2, [3], 1, "tanh")), **drift), 3000 if space is OutputSpace else 300
    start = late(config, 1)
    state, _ = scan(config, start, torch.ones(rows, 2), normal(rows).cumsum(0) / 20)
    relative = state.belief.covariance[0] / start.prior.variance[0].sqrt().outer(start.prior.variance[0].sqrt())
    assert torch.linalg.eigvalsh(relative).max() < (1 + 1e-9 if space is OutputSpace else 1.5)


@pytest.mark.parametrize("q", [1e-5, 1e-3])
def test_the_process_noise_finds_that_of_a_random_walk(q):
    config = Filter(OutputSpace(MLP(3, [], 1)), process_noise="auto")
    x, weights = normal(6000, 3), (q**0.5 * normal(6000, 4, seed=1)).cumsum(0)
    y, state, found = (
        (x * weights[:, :3]).sum(1) + weights[:, 3] + 0.1 * normal(6000, seed=2),
        late(config, 1, 10.0),
        [],
    )
    for part in np.split(np.arange(6000), 20):
        state, _ = scan(config, state, x[part], y[part])
        found.append(process_noise(config, state).item())
    assert q / 3 < np.median(found[5:]) < 3 * q


def test_a_surprising_row_is_weighed_by_the_noise_that_it_suggests():
    config = Filter(OutputSpace(MLP(1, [], 1)))
    start = init(config, [0.0, 0.0], 0.01)
    calm, surprising = (step(config, start, [0.0], y)[0].belief.mean[0, 1].item() / y for y in (0.5, 4.0))
    assert calm == pytest.approx(0.01 / (0.01 + np.exp(-3)))
    assert 0 < surprising < calm / 5


def test_many_copies_of_a_precise_row_are_one_observation():
    config = Filter(OutputSpace(MLP(2, [], 1)), noise_variance=1e-20)
    state, _ = scan(config, late(config, 1, random_covariance(3)[None]), torch.ones(100, 2), torch.full((100,), 2.0))
    assert state.belief.mean.sum().item() == pytest.approx(2)
    assert (state.belief.variance > 0.05).all()


@pytest.mark.parametrize("likelihood", [Gaussian(), Bernoulli()])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("value", [-1.0, 0.0], ids=["nan", "infinite slope"])
def test_a_row_that_breaks_the_network_is_refused(likelihood, rows, value):
    class Root(nn.Linear):
        def forward(self, x):
            return (self.weight - 1 + x).sqrt()

    network = ModuleNetwork(
        Root(1, 1, bias=False).double().apply(lambda layer: nn.init.ones_(layer.weight)), normal(1, 1).abs()
    )
    config, x = Filter(OutputSpace(network), likelihood), torch.ones(rows, 1)
    x[0] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        scan(config, init(config, [1.0])._replace(updates=LATE), x, torch.ones(rows))
