"""What the baselines share: one target, standardised rows, and a search over settings."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows, as_inputs
from pgf_lightning.distributions import BernoulliPrediction, GaussianPrediction, Prediction
from pgf_lightning.model.scaling import Scale

_SEARCH_ROWS = 2_500


@dataclass(kw_only=True)
class Baseline:
    hidden: Sequence[int] = (50,)
    classifies: bool = False
    seed: int = 0

    def learn(self, x: Tensor, y: Tensor) -> None:
        """From standardised x (n, d) and y (n,), in the order of the stream."""
        raise NotImplementedError

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, float]:
        """The output's mean and variance, each (n,), and the noise variance."""
        raise NotImplementedError

    def fit(self, datamodule: Any) -> Self:
        return self.fit_rows(streamed_rows(datamodule))

    def fit_rows(self, rows: Rows) -> Self:
        if rows.y.shape[1] != 1:
            raise ValueError(f"the baselines take one target, not {rows.y.shape[1]}")
        self.inputs, self.targets = Scale.of(rows.x), Scale.of(rows.y)
        y = rows.y if self.classifies else self.targets.standardize(rows.y)
        self.learn(self.inputs.standardize(rows.x), y[:, 0])
        return self

    def predict(self, x: Any) -> Prediction:
        mean, variance, noise = self.moments(self.inputs.standardize(as_inputs(x, self.inputs.center.shape)))
        mean, variance, unit = mean.double()[:, None], variance.double()[:, None], self.targets.unit
        if self.classifies:
            return BernoulliPrediction(mean.clamp(0, 1), variance)
        return GaussianPrediction(self.targets.center + unit * mean, unit**2 * variance, unit**2 * noise)


def streamed_rows(datamodule: Any) -> Rows:
    """The training rows in the order in which the filter gets them."""
    return Rows(*map(torch.cat, zip(*datamodule.train_dataloader(), strict=True)))


def tuned[Model: Baseline](model: Model, datamodule: Any, **grid: Sequence[Any]) -> Model:
    """An unfitted copy with the settings that give the best NLL on a fifth of the training rows."""
    x, y = (part[:_SEARCH_ROWS] for part in streamed_rows(datamodule))
    cut = round(0.8 * len(x))

    def loss(candidate: Model) -> float:
        value = -replace(candidate).fit_rows(Rows(x[:cut], y[:cut])).predict(x[cut:]).log_prob(y[cut:]).mean().item()
        return math.inf if math.isnan(value) else value

    return min(
        (replace(model, **dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())),
        key=loss,
    )
