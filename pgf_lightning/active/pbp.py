"""Probabilistic backpropagation (Hernández-Lobato & Adams, 2015) on a ReLU network.

Every weight is an independent Gaussian. A layer is a pair (means, variances) of shape
(..., units, inputs + 1), with the bias last, and leading axes hold many posteriors at once. The gradients
are written out, so an update is an ordinary function that gradient descent can pass through.
"""

import copy
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pgf_lightning._utils.chunking import in_chunks
from pgf_lightning._utils.rows import as_inputs, as_rows
from pgf_lightning.active.selection import query
from pgf_lightning.distributions import Prediction
from pgf_lightning.distributions.outputs import GaussianOutputs
from pgf_lightning.likelihoods import Categorical, Gaussian, Likelihood, Summary, Units
from pgf_lightning.model.scaling import Scale

_TINY = 1e-12


class Layer(NamedTuple):
    means: Tensor
    variances: Tensor


class _Pass(NamedTuple):
    """The moments going into a layer, and those of its pre-activations. Shapes are (..., rows, size)."""

    input_mean: Tensor
    input_variance: Tensor
    mean: Tensor
    variance: Tensor


def propagate(layers: list[Layer], x: Tensor) -> list[_Pass]:
    passes, mean, variance = list[_Pass](), x, torch.zeros_like(x)
    for means, variances in layers:
        if passes:
            mean, variance, _, _ = _relu(passes[-1])
        mean, variance = pad(mean, (0, 1), value=1.0), pad(variance, (0, 1))
        total = (variance + mean.square()) @ variances.mT + variance @ means.square().mT
        passes.append(_Pass(mean, variance, mean @ means.mT, total + _TINY))
    return passes


def absorb(layers: list[Layer], x: Tensor, y: Tensor, noise: Tensor | None, online: Collection[int]) -> list[Layer]:
    """One row for each posterior: x (..., 1, d) and y (..., 1, T). Without `noise`, y holds a class."""
    passes = propagate(layers, x)
    by_mean, by_variance = _evidence_slopes(passes[-1], y, noise)  # Of log Z, the row's log evidence.
    updated = list(layers)
    for index in range(len(layers) - 1, min(online) - 1, -1):
        (means, variances), (mean, variance, _, _) = layers[index], passes[index]
        if index in online:
            to_means = by_mean.mT * mean + 2 * means * by_variance.mT * variance
            to_variances = by_variance.mT * (variance + mean.square())
            narrowed = variances - variances.square() * (to_means.square() - 2 * to_variances)
            valid = narrowed > 0
            updated[index] = Layer(
                torch.where(valid, means + variances * to_means, means), torch.where(valid, narrowed, variances)
            )
        if index:
            to_mean = (by_mean @ means + 2 * mean * (by_variance @ variances))[..., :-1]
            to_variance = (by_variance @ (variances + means.square()))[..., :-1]
            output, _, active, edge = _relu(passes[index - 1])
            by_mean = to_mean * active + to_variance * 2 * output * (1 - active)
            by_variance = to_mean * edge / 2 + to_variance * (active - output * edge)
    return updated


def _evidence_slopes(last: _Pass, y: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    if noise is not None:
        total = last.variance + noise
        slope = (y - last.mean) / total
        return slope, (slope.square() - 1 / total) / 2
    damping = (1 + math.pi / 8 * last.variance).rsqrt()  # The probit approximation.
    errors = one_hot(y[..., 0].long(), last.mean.shape[-1]) - (damping * last.mean).softmax(-1)
    return damping * errors, -math.pi / 16 * damping**3 * last.mean * errors


def _relu(before: _Pass) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output's mean and variance, the chance that the unit is active, and the density at its kink."""
    active = torch.special.ndtr(before.mean * before.variance.rsqrt())
    edge = (-before.mean.square() / (2 * before.variance)).exp() * (2 * math.pi * before.variance).rsqrt()
    mean = before.mean * active + before.variance * edge
    return mean, (before.mean * mean + before.variance * active - mean.square()).clamp(min=0), active, edge


class PBPPosterior:
    """An online posterior with `ProgressiveNet`'s methods, in raw units. `TwoPartNet.online` makes it."""

    def __init__(
        self, layers: list[Layer], online: Collection[int], inputs: Scale, units: Units, classifies: bool
    ) -> None:
        self.layers, self.online, self.inputs, self.units = layers, online, inputs, units
        self.likelihood: Likelihood = Categorical(len(layers[-1].means)) if classifies else Gaussian()

    def update(self, x: Any, y: Any) -> None:
        x, y = (part.to(self.units.scale) for part in as_rows(x, y, self.inputs.center.shape, self.units.scale.shape))
        self.likelihood.check(y, None)
        layers, noise = self.layers, None if self.likelihood.classifies else self.units.noise
        for row, target in zip(self.inputs.standardize(x), self.units.standardize(y), strict=True):
            layers = absorb(layers, row[None], target[None], noise, self.online)
        self.layers = layers

    def condition(self, x: Any, y: Any) -> PBPPosterior:
        twin = copy.copy(self)
        twin.update(x, y)
        return twin

    def predict(self, x: Any) -> Prediction:
        def summarize(rows: Tensor) -> Summary:
            last = propagate(self.layers, rows)[-1]
            return self.likelihood.summarize(GaussianOutputs(last.mean, last.variance.diag_embed()))

        return self.likelihood.predictive(tuple(in_chunks(summarize, self._scaled(x), 1024)), self.units)

    def sample_functions(
        self, count: int = 1, *, seed: int | None = None, balanced: bool = False
    ) -> Callable[[Any], Tensor]:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        draws = [
            means
            + variances.sqrt() * torch.randn(count, *means.shape, generator=generator, dtype=means.dtype).to(means)
            for means, variances in self.layers
        ]

        def functions(x: Any) -> Tensor:
            values = self._scaled(x)
            for index, weights in enumerate(draws):
                values = pad(values.relu() if index else values, (0, 1), value=1.0) @ weights.mT
            return self.likelihood.mean(values, self.units).squeeze(2)

        return functions

    def query(
        self, context: Any, n: int = 1, *, method: str = "expected", targets: Any = None, seed: int = 0
    ) -> Tensor:
        return query(self, context, n, method, targets, seed)

    def _scaled(self, x: Any) -> Tensor:
        return self.inputs.standardize(as_inputs(x, self.inputs.center.shape).to(self.units.scale))
