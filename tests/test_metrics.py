import numpy as np
import pytest
import torch
from scipy import stats
from torchmetrics import MetricCollection

from pgf_lightning.distributions import BernoulliPrediction, CategoricalPrediction, GaussianPrediction
from pgf_lightning.metrics import MAE, NLL, RMSE, UCE, Accuracy, Coverage

RANDOM = np.random.default_rng(0)
X, MEAN, VARIANCE, Y = RANDOM.uniform(0.1, 2, (4, 200))


def score(metric):
    """In two batches, with the targets as a column."""
    for rows in (slice(70), slice(70, None)):
        mean, half = (torch.tensor(values[rows, None]) for values in (MEAN, VARIANCE / 2))
        metric.update(GaussianPrediction(mean, half, half), Y[rows, None], torch.tensor(X[rows, None]))
    return metric.compute().item()


def test_regression_metrics():
    reference = stats.norm(MEAN, VARIANCE**0.5)
    assert score(RMSE()) == pytest.approx(np.sqrt(np.mean((Y - MEAN) ** 2)), rel=1e-12)
    assert score(MAE()) == pytest.approx(np.abs(Y - MEAN).mean())
    assert score(NLL()) == pytest.approx(-reference.logpdf(Y).mean())
    assert score(Coverage(0.6)) == pytest.approx(np.mean(np.abs(reference.cdf(Y) - 0.5) <= 0.3))


@pytest.mark.parametrize(("bin_by", "keys"), [("variance", VARIANCE), ("input", X)])
def test_uce(bin_by, keys):
    errors, variances, counts = (
        stats.binned_statistic(keys, v, how, 3)[0]
        for v, how in [((Y - MEAN) ** 2, "mean"), (VARIANCE, "mean"), (Y, "count")]
    )
    assert score(UCE(3, bin_by)) == pytest.approx(counts @ np.abs(errors - variances) / 200)


def test_class_metrics():
    probs = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.3, 0.7]]).double()
    for prediction in (
        CategoricalPrediction(probs, 0 * probs),
        BernoulliPrediction(probs[:, 1:], 0 * probs[:, 1:]),
    ):
        assert Accuracy()(prediction, [0, 0, 1]).item() == pytest.approx(2 / 3)
        assert NLL()(prediction, [0, 0, 1]).item() == pytest.approx(-np.log([0.8, 0.4, 0.7]).mean())
        with pytest.raises(ValueError, match="labels from 0 to 1"):
            NLL()(prediction, [0, 2, 1])
        with pytest.raises(ValueError, match=r"shape \(3,\)"):
            NLL()(prediction, [0, 1])


def test_a_collection_keeps_metrics_apart_that_agree_at_first():
    prediction = GaussianPrediction(torch.zeros(1, 1), torch.ones(1, 1), torch.zeros(1))
    metrics = MetricCollection({"narrow": Coverage(0.5), "wide": Coverage(0.99), "rmse": RMSE(), "mae": MAE()})
    for y in 0.0, 2.0:
        metrics.update(prediction, torch.tensor([y]))
    assert metrics.compute() == pytest.approx({"narrow": 0.5, "wide": 1, "rmse": 2**0.5, "mae": 1})
