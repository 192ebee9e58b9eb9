"""A typo is alone. A tail, a rare flag and a quiet start are data."""

import warnings

import numpy as np
import pytest
from helpers import coverage, fit, rmse, small, wave

from pgf_lightning import OutlierWarning


def learnt(how, x, y, **options):
    model = small(**{"hidden": [10], **options})
    model.update(x, y) if how == "update" else fit(model, x, y, epochs=3)
    return model


both = pytest.mark.parametrize("how", ["update", "fit"])


@both
@pytest.mark.parametrize("tail", ["claims", "lognormal"])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_a_heavy_tail_keeps_its_mean(how, tail):
    x, random = wave(1500)[0], np.random.default_rng(1)
    y = (
        (random.random(1500) < 0.03) * random.gamma(2, 500, 1500)
        if tail == "claims"
        else random.lognormal(0, 1.3, 1500)
    )
    assert learnt(how, x, y).predict(x).mean.mean().item() == pytest.approx(y.mean(), rel=0.1)


def test_a_value_is_set_aside_until_it_has_company():
    (x, y), model = wave(600), small()
    y[[300, 400, 500]] += 100
    with pytest.warns(OutlierWarning, match="row 300, row 400"):
        model.update(x[:450], y[:450])
    assert (model.learner.counters.gated, model.noise_variance.item() < 0.02) == (2, True)
    model.update(x[450:], y[450:])
    assert model.learner.counters.gated == 0
    assert model.predict(x).mean.mean().item() == pytest.approx(y.mean(), abs=0.1)


@both
def test_a_few_like_typos_in_an_input_are_no_company(how):
    x, y = wave(1500)
    x[[200, 700, 1100, 1400], 0] = 9999
    with warnings.catch_warnings(action="ignore", category=OutlierWarning):
        assert rmse(learnt(how, x, y), *wave(500, seed=1)) < 0.115


def test_without_a_memory_nothing_is_set_aside():
    x, y = wave(300)
    y[250] = 1e4
    assert learnt("update", x, y, memory=0).learner.counters.gated == 0


@pytest.mark.parametrize("value", [1.0, 250.0])
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_a_rare_flag_is_learnt(value):
    (x, y), flag = wave(900), np.arange(900) % 150 == 149
    model = learnt("update", np.c_[x, value * flag], y + 20 * flag)
    assert model.predict([[0, 0, value]]).mean.item() == pytest.approx(20, abs=1.5)


@pytest.mark.parametrize("what", ["input", "target"])
@pytest.mark.parametrize("size", [4096, 300])
def test_a_quiet_start(what, size):
    (x, y), random, awake = wave(1800), np.random.default_rng(1), np.arange(1800) >= 800
    jitter = 0.001 * random.normal(size=1800)
    valve = jitter + 2 * awake * (random.random(1800) < 0.3)
    x, y = (np.c_[x, valve], y + valve) if what == "input" else (x, np.where(awake, y, jitter))
    assert rmse(learnt("update", x[:1500], y[:1500], memory=size), x[1500:], y[1500:]) < 0.16


@pytest.mark.parametrize(
    ("how", "options"), [("update", {}), ("update", {"covariance": "layer"}), ("fit", {})], ids=str
)
@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_a_stuck_sensor_narrows_no_other_interval(how, options, jitter):
    x, y = wave(1300)
    x[500:], y[500:] = x[0], y[0] + jitter * np.random.default_rng(1).normal(size=800)
    model = learnt(how, x, y, **options)
    assert coverage(model, *wave(1000, seed=1)) > 0.84
    assert model.learner.current.memory.first == 0  # It was not taken for a shift.
