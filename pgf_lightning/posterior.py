"""What a learner's belief says about new rows, in raw units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from pgf_lightning.filter.belief import matrix_root
from pgf_lightning.filter.samples import spread, whiten
from pgf_lightning.learner import Learner
from pgf_lightning.precision import full_precision
from pgf_lightning.predictions import GaussianPrediction, Prediction
from pgf_lightning.rows import as_inputs

MAX_JOINT_OUTPUTS = 10_000
_CHUNK_VALUES = 2**21  # Numbers held at once while predicting: small enough for the processor's cache.


class Posterior:
    """The learner as it is now. Rows that it absorbs later change nothing here."""

    def __init__(self, learner: Learner) -> None:
        self.state, self.likelihood, self.subspace = (
            learner.current,
            learner.likelihood,
            learner.filter.subspace,
        )
        self.belief = self.state.filter.belief
        self.units = learner.predictive_units
        self._standardizes = learner.standardizes
        self._predictor = self.subspace.predictor(self.belief)

    @torch.no_grad()
    def predict(self, x: Any) -> Prediction:
        with full_precision(self.belief.mean.device):
            summaries = [self.likelihood.summarize(self._predictor(chunk)) for chunk in self._chunks(x)]
        summary = tuple(torch.cat(parts) for parts in zip(*summaries, strict=True))
        return self.likelihood.predictive(summary, self.units)

    @torch.no_grad()
    def joint(self, x: Any, noise: bool) -> MultivariateNormal:
        rows = self._rows(x)
        if (size := len(rows) * self.state.num_outputs) > MAX_JOINT_OUTPUTS:
            raise ValueError(
                f"a joint prediction of {size:,} outputs is past the limit of {MAX_JOINT_OUTPUTS:,}. "
                "sample_functions has no limit"
            )
        with full_precision(self.belief.mean.device):
            mean, covariance = self.subspace.joint(self.belief, self._scaled(rows))
        offset, scale = (part.expand(len(rows), self.state.num_outputs) for part in self.likelihood.latent(self.units))
        mean, scale = offset.flatten() + scale.flatten() * mean, scale.flatten()
        covariance = (covariance + covariance.T) * scale.outer(scale / 2)
        if noise:
            prediction = self.predict(rows)
            if not isinstance(prediction, GaussianPrediction):
                raise ValueError("noise=True needs Gaussian noise. Other targets have no joint Gaussian")
            targets = len(self.units.spread)
            keep = torch.arange(size, device=mean.device) % self.state.num_outputs < targets
            mean, covariance = (
                mean[keep],
                covariance[keep][:, keep] + prediction.noise_variance.flatten().diag(),
            )
        # More rows than weights, or repeated ones, make it singular.
        covariance.diagonal().mul_(1 + 1e-9).clamp_(min=1e-300)
        return MultivariateNormal(mean, covariance, validate_args=False)

    def sample_functions(self, count: int, seed: int | None, balanced: bool = False) -> Callable[[Any], Tensor]:
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        mean = self.belief.mean
        draws = torch.randn(len(mean), -(-count // (1 + balanced)), generator=generator, dtype=mean.dtype).to(
            mean.device
        )
        root = matrix_root(self.belief.covariance)
        if balanced:
            weights = spread(mean, root, whiten(draws) if draws.shape[1] > len(mean) else draws).T[:count].contiguous()
        else:
            weights = mean + (root @ draws).T

        @torch.no_grad()
        def functions(x: Any) -> Tensor:
            chunks = self._chunks(x, count * self.subspace.values_per_function)
            with full_precision(mean.device):
                outputs = torch.cat([self.subspace.functions(self.belief, weights, chunk) for chunk in chunks], dim=1)
            return self.likelihood.mean(outputs, self.units).squeeze(2)

        return functions

    def _rows(self, x: Any) -> Tensor:
        return as_inputs(x, self.state.inputs.center.shape)

    def _scaled(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.belief.mean.device)
        return self.state.inputs.standardize(rows) if self._standardizes else rows

    def _chunks(self, x: Any, extra_values: int = 0) -> "map[Tensor]":
        size = max(_CHUNK_VALUES // (self.subspace.values_per_prediction + extra_values), 16)
        return map(self._scaled, self._rows(x).split(size))
