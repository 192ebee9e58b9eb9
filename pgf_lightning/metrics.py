"""torchmetrics Metrics for predictive distributions.

Each is called as `metric(prediction, y)`, with targets y (n,) or (n, T), and returns a scalar tensor.

Examples:
    >>> prediction = GaussianPrediction(torch.zeros(2, 1), torch.ones(2, 1), torch.ones(1))
    >>> RMSE()(prediction, [3.0, -3.0]).item()
    3.0
"""

import zlib
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat

from pgf_lightning.distributions import CategoricalPrediction, ClassPrediction, GaussianPrediction, Prediction


class _Average(Metric):
    """The mean of `values` over all rows and targets, summed in float64."""

    full_state_update = False
    higher_is_better: bool | None = False
    total: Tensor
    count: Tensor

    def __init__(self, *settings: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A `MetricCollection` merges any two metrics whose states happen to agree after the first batch.
        self.unique_state = {"kind": torch.tensor(zlib.crc32(repr((type(self).__name__, settings)).encode()))}
        self.add_state("kind", self.unique_state["kind"], dist_reduce_fx="max")
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum", persistent=True)
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum", persistent=True)

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, prediction: Prediction, y: Any, x: Tensor | None = None) -> None:
        values = self.values(prediction, prediction.align(y))
        self.total = self.total + values.sum().to(self.total.device)
        self.count = self.count + values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class RMSE(_Average):
    """Root mean squared error of the predictive mean."""

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        return _squared_errors(prediction, y)

    def compute(self) -> Tensor:
        return (self.total / self.count).sqrt()


class MAE(_Average):
    """Mean absolute error of the predictive mean, which outliers sway less than the RMSE."""

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        return (prediction.mean - y).abs()


class NLL(_Average):
    """Negative log-likelihood for each target, in nats."""

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        return -prediction.log_prob(y)


class Accuracy(_Average):
    """The share of rows whose likeliest label is right."""

    higher_is_better = True

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        return prediction.mode == y


class Coverage(_Average):
    """The share of targets inside the central interval of probability `level`."""

    higher_is_better = None

    def __init__(self, level: float = 0.9, **kwargs: Any) -> None:
        super().__init__(level, **kwargs)
        self.level = level

    def values(self, prediction: Prediction, y: Tensor) -> Tensor:
        lower, upper = prediction.interval(self.level)
        return (lower <= y) & (y <= upper)


class UCE(Metric):
    """Uncertainty calibration error: Σ (n_b / n) |mean squared error − mean variance| over equal-width bins.

    Args:
        num_bins: The paper uses 3.
        bin_by: The predicted `"variance"`, as usual, or the `"input"` (one column only), as the paper does.
    """

    full_state_update = False
    higher_is_better = False
    keys: list[Tensor]
    gaps: list[Tensor]

    def __init__(self, num_bins: int = 10, bin_by: Literal["variance", "input"] = "variance", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if num_bins < 1 or bin_by not in ("variance", "input"):
            raise ValueError(f"UCE needs num_bins ≥ 1 and bin_by 'variance' or 'input', not {num_bins} and {bin_by!r}")
        self.num_bins, self.bin_by = num_bins, bin_by
        self.add_state("keys", [], dist_reduce_fx="cat")
        self.add_state("gaps", [], dist_reduce_fx="cat")

    def update(self, prediction: Prediction, y: Any, x: Tensor | None = None) -> None:
        keys = variance = prediction.variance
        if self.bin_by == "input":
            if x is None or x.numel() != variance.numel():
                raise ValueError("binning by input needs x, with one input and one target")
            keys = x.to(variance)
        self.keys.append(keys.flatten())
        self.gaps.append((_squared_errors(prediction, prediction.align(y)) - variance).flatten())

    def compute(self) -> Tensor:
        keys, gaps = dim_zero_cat(self.keys), dim_zero_cat(self.gaps)
        low, high = keys.aminmax()
        bins = ((keys - low) / (high - low) * self.num_bins).nan_to_num().long().clamp(max=self.num_bins - 1)
        return gaps.new_zeros(self.num_bins).index_add(0, bins, gaps).abs().sum() / len(gaps)


def default_metrics(prediction: Prediction) -> MetricCollection:
    """The metrics that suit this kind of prediction. Every process scores all rows, so they never synchronise."""
    kinds: dict[str, Any] = {"accuracy": Accuracy, "nll": NLL, "uce": UCE}
    if not isinstance(prediction, ClassPrediction):
        coverages = {"coverage_90": partial(Coverage, 0.9), "coverage_95": partial(Coverage, 0.95)}
        kinds = {"rmse": RMSE, "nll": NLL, **coverages, "uce": UCE}
        if not isinstance(getattr(prediction, "parts", prediction), GaussianPrediction):
            kinds["mae"] = MAE
    metrics = {name: kind(sync_on_compute=False, compute_with_cache=False) for name, kind in kinds.items()}
    return MetricCollection(metrics, compute_groups=False)


class Scores:
    """The default metrics over one loader of held-out rows or several."""

    def __init__(self) -> None:
        self._by_loader: dict[int, MetricCollection] = {}

    def update(self, prediction: Prediction, x: Tensor, y: Tensor, loader: int = 0) -> None:
        if loader not in self._by_loader:
            self._by_loader[loader] = default_metrics(prediction)
        self._by_loader[loader].update(prediction, y, x)

    def compute(self, prefix: str) -> dict[str, float]:
        suffix = "/dataloader_idx_{}" if len(self._by_loader) > 1 else ""
        return {
            f"{prefix}/{name}{suffix.format(loader)}": value.item()
            for loader, metrics in self._by_loader.items()
            for name, value in metrics.compute().items()
        }


def _squared_errors(prediction: Prediction, y: Tensor) -> Tensor:
    if isinstance(prediction, CategoricalPrediction):
        y = torch.nn.functional.one_hot(y.long(), prediction.probs.shape[1])
    return (prediction.mean - y).square()
