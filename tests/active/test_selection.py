import gc
import itertools

import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_state, fit, small, trainer, wave
from scipy import stats

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ActiveDataModule, MoonsDataModule


def classifier(subspace="outputs", likelihood="bernoulli", rows=10):
    """Logistic regression, where the filter is close to exact."""
    x, y = wave(rows, noise=0.5, seed=2)
    labels = y > 0 if likelihood == "bernoulli" else np.digitize(y, [-0.5, 0.5])
    return fit(small(hidden=[], likelihood=likelihood, subspace=subspace, prior_variance=2.0), x, labels)


def brute_force_accuracy(model, rows, context):
    """The expected accuracy on the context, by conditioning on every label of every row in turn."""

    def table(prediction):
        return (
            prediction.probs if prediction.probs.ndim == 2 else torch.stack([1 - prediction.probs, prediction.probs], 1)
        )

    if not len(rows):
        return table(model.predict(context)).amax(1).mean().item()
    chances = table(model.predict(rows[:1]))[0].tolist()
    return sum(
        p * brute_force_accuracy(model.condition(rows[:1], [y]), rows[1:], context) for y, p in enumerate(chances)
    )


@pytest.mark.parametrize("subspace", SUBSPACES)
@pytest.mark.parametrize("rows", [20, 140])
def test_condition_equals_update_and_changes_nothing(subspace, rows):
    model = small(hidden=[3], subspace=subspace)
    model.update(*wave(rows))
    before, twin = model.state_dict(), model.condition(*wave(5, seed=1))
    assert_same_state(model, before)
    model.update(*wave(5, seed=1))
    assert_same_state(model, twin)


def test_a_thousand_look_aheads_leave_no_trace():
    def tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model, (x, y) = fit(small(), *wave(30)), wave(1000, seed=1)
    model.query(x[:20])
    before = model.state_dict()
    count = tensors()
    for row in range(1000):
        model.condition(x[row : row + 1], y[row : row + 1]).predict(x[:3])
    model.query(x[:20], 3)
    assert tensors() <= count
    assert_same_state(model, before)
    shared = model.condition(x[:1], y[:1]).learner.current.filter.belief.held
    assert shared is model.learner.current.filter.belief.held


@pytest.mark.parametrize(
    ("subspace", "likelihood"), [*((name, "bernoulli") for name in SUBSPACES), ("outputs", "categorical")]
)
def test_expected_accuracy_ranks_as_brute_force_does(subspace, likelihood):
    model, context = classifier(subspace, likelihood), wave(40, seed=1)[0]
    slow = [brute_force_accuracy(model, row[None], context) for row in context]
    fast = model.query_scores(context)
    assert stats.spearmanr(slow, fast).statistic > 0.9
    assert fast.max().item() == pytest.approx(max(slow) - brute_force_accuracy(model, [], context), rel=0.3)


def test_a_pair_is_nearly_the_best_of_all_pairs():
    model, context = classifier(), wave(12, seed=1)[0]
    base = brute_force_accuracy(model, [], context)
    gains = {
        pair: brute_force_accuracy(model, context[list(pair)], context) - base
        for pair in itertools.combinations(range(12), 2)
    }
    assert gains[tuple(sorted(model.query(context, 2).tolist()))] > 0.85 * max(gains.values())


@pytest.mark.parametrize("targets", [1, 2])
def test_fall_in_variance_is_exact_for_a_linear_model(targets):
    (x, y), context, elsewhere = wave(6), wave(25, seed=1)[0], wave(9, seed=2)[0] + 2
    model = fit(small(hidden=[], noise_variance=0.3), x, np.tile(y[:, None], targets))

    def left(rows):
        return model.condition(context[rows], np.zeros((len(rows), targets))).predict(elsewhere).variance.mean().item()

    falls = left([]) - np.array([left([row]) for row in range(25)])
    np.testing.assert_allclose(
        model.query_scores(context, targets=elsewhere), falls / (left([]) if targets > 1 else 1), rtol=1e-6
    )
    first, second = model.query(context, 2, targets=elsewhere).tolist()
    assert first == falls.argmax()
    assert second == min((row for row in range(25) if row != first), key=lambda row: left([first, row]))


def test_information_gains_match_their_definitions():
    model, context = fit(small(noise_variance=0.1), *wave(10)), wave(8, seed=1)[0]
    covariance = model.predict_joint(context).covariance_matrix
    total = covariance.diagonal() + 0.1
    torch.testing.assert_close(model.query_scores(context, method="bald"), (total / 0.1).log() / 2)
    torch.testing.assert_close(
        model.query_scores(context, method="epig"),
        -(1 - covariance**2 / total.outer(total)).log().mean(1) / 2,
    )

    model = classifier()
    ones = model.sample_functions(100_000, seed=0)(context)
    both = torch.stack([1 - ones, ones], 2)
    joint = torch.einsum("sia,sjb->ijab", both, both).flatten(2) / len(both)
    alone = stats.entropy(both.mean(0), axis=1)
    np.testing.assert_allclose(
        model.query_scores(context, method="bald"), alone - stats.entropy(both, axis=2).mean(0), rtol=0.1
    )
    epig = alone + alone.mean() - stats.entropy(joint, axis=2).mean(1)
    np.testing.assert_allclose(model.query_scores(context, method="epig"), epig, rtol=0.15)


@pytest.mark.parametrize("method", ["expected", "epig", "bald", "random"])
@pytest.mark.parametrize("task", ["bernoulli", "categorical", "gaussian", "poisson"])
def test_a_query_never_returns_near_copies(method, task):
    x, y = wave(12)
    model = fit(small(likelihood=task), x, np.digitize(y, [0] if task == "bernoulli" else [-0.5, 0.5]))
    pool = np.repeat(wave(8, seed=1)[0], 10, axis=0) + 1e-3 * np.random.default_rng(0).normal(size=(80, 2))
    assert len({index // 10 for index in model.query(pool, 5, method=method).tolist()}) == 5


def test_a_query_can_take_every_row_and_refuses_more():
    model, pool = classifier(likelihood="categorical"), np.repeat(wave(10, seed=1)[0], 2, axis=0)
    assert sorted(model.query(pool, 20).tolist()) == list(range(20))
    for options, message in [
        ({"n": 21}, "n must be"),
        ({"method": "best"}, "method"),
        ({"targets": pool[:, :1]}, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.query(pool, **options)


def test_the_loop_asks_the_oracle_for_each_row_once_and_beats_random_labels():
    accuracies = {"expected": [], "random": []}
    for method, seed in itertools.product(accuracies, range(4)):
        (pool, _, test), calls = MoonsDataModule(num_train=150, num_test=400, seed=seed).splits, []

        def oracle(indices, pool=pool, calls=calls):
            calls.append(indices)
            return pool.y[indices]

        data = ActiveDataModule(pool.x, oracle, validation=test, budget=31, rows_per_query=2, method=method, seed=seed)
        model, runner = ProgressiveNet(hidden=[10, 10], likelihood="bernoulli", subspace="outputs"), trainer()
        runner.fit(model, datamodule=data)
        assert [len(call) for call in calls] == [4, *[2] * 13, 1]
        assert len(set(data.asked)) == model.rows_seen == 31
        accuracies[method].append(runner.callback_metrics["val/accuracy"].item())
    assert np.mean(accuracies["expected"]) > np.mean(accuracies["random"])
