"""What a learner's belief says about new rows, in raw units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from pgf_lightning.chunking import in_chunks
from pgf_lightning.filter.samples import whiten
from pgf_lightning.learner import Learner
from pgf_lightning.mixtures import mix_members
from pgf_lightning.precision import full_precision
from pgf_lightning.predictions import GaussianPrediction, Prediction
from pgf_lightning.rows import as_inputs

MAX_JOINT_OUTPUTS = 10_000
_CHUNK_VALUES = 2**21  # Numbers held at once while predicting: small enough for the processor's cache.


class Posterior:
    """The learner as it is now. Rows that it absorbs later change nothing here."""

    def __init__(self, learner: Learner) -> None:
        self.state, self.likelihood, self.subspace = learner.current, learner.likelihood, learner.filter.subspace
        self.belief, self.members = self.state.filter.belief, len(learner.members)
        units = learner.predictive_units
        self._noise = units.noise.expand(self.members, 1, -1)
        self.units = units._replace(noise=self._noise[0, 0])
        self._standardizes = learner.standardizes
        self._predictor = self.subspace.predictor(self.belief)

    def predict(self, x: Any) -> Prediction:
        return mix_members(self._predict_members(x), self.members)

    @torch.no_grad()
    def joint(self, x: Any, noise: bool) -> MultivariateNormal:
        """Of several members, the Gaussian that has their mixture's moments."""
        rows, outputs = self._rows(x), self.state.num_outputs
        if (size := len(rows) * outputs) > (limit := int(MAX_JOINT_OUTPUTS / self.members**0.5)):
            raise ValueError(
                f"a joint prediction of {size:,} outputs is past the limit of {limit:,}. sample_functions has no limit"
            )
        with full_precision(self._noise.device):
            means, covariances = self.subspace.joint(self.belief, self._scaled(rows))
        mean = means.mean(0)
        covariance = covariances.mean(0).addmm_((means - mean).T, means - mean, alpha=1 / self.members)
        offset, scale = (part.expand(len(rows), outputs).flatten() for part in self.likelihood.latent(self.units))
        mean, covariance = offset + scale * mean, (covariance + covariance.T) * scale.outer(scale / 2)
        if noise:
            parts = self._predict_members(rows)
            if not isinstance(parts, GaussianPrediction):
                raise ValueError("noise=True needs Gaussian noise. Other targets have no joint Gaussian")
            keep = torch.arange(size, device=mean.device) % outputs < len(self.units.spread)
            mean, covariance = mean[keep], covariance[keep][:, keep]
            covariance.diagonal().add_(parts.noise_variance.reshape(self.members, -1).mean(0))
        # More rows than weights, or repeated ones, make it singular.
        covariance.diagonal().mul_(1 + 1e-9).clamp_(min=1e-300)
        return MultivariateNormal(mean, covariance, validate_args=False)

    def sample_functions(self, count: int, seed: int | None, balanced: bool = False) -> Callable[[Any], Tensor]:
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        mean, each = self.belief.mean, -(-count // self.members)
        draws = torch.randn(mean.shape[1], -(-each // (1 + balanced)), generator=generator, dtype=mean.dtype).to(mean)
        deviations = self.belief.color(whiten(draws) if balanced and draws.shape[1] > len(draws) else draws)
        evaluate = self.subspace.functions(mean, torch.cat([deviations, -deviations], 2) if balanced else deviations)
        drawn = self.members * draws.shape[1] * (1 + balanced)
        chosen = torch.randperm(drawn, generator=generator)[:count] if self.members > 1 else slice(count)

        @torch.no_grad()
        def functions(x: Any) -> Tensor:
            values = each * self.subspace.values_per_function
            (outputs,) = self._in_chunks(lambda rows: [evaluate(rows).flatten(0, 1)[chosen]], x, values)
            return self.likelihood.mean(outputs, self.units).squeeze(2)

        return functions

    @torch.no_grad()
    def _predict_members(self, x: Any) -> Prediction:
        """The first member's rows, then the second's."""

        def summarize(rows: Tensor) -> list[Tensor]:
            parts = self.likelihood.summarize(self._predictor(rows))
            return [part.unflatten(0, (self.members, len(rows))) for part in parts]

        summary = tuple(part.flatten(0, 1) for part in self._in_chunks(summarize, x))
        noise = self._noise.expand(-1, len(summary[0]) // self.members, -1).flatten(0, 1)
        return self.likelihood.predictive(summary, self.units._replace(noise=noise))

    def _rows(self, x: Any) -> Tensor:
        return as_inputs(x, self.state.inputs.center.shape)

    def _scaled(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._noise.device)
        return self.state.inputs.standardize(rows) if self._standardizes else rows

    def _in_chunks(self, function: Callable[[Tensor], list[Tensor]], x: Any, extra_values: int = 0) -> list[Tensor]:
        size = max(_CHUNK_VALUES // (self.members * (self.subspace.values_per_prediction + extra_values)), 16)
        with full_precision(self._noise.device):
            return in_chunks(lambda rows: function(self._scaled(rows)), self._rows(x), size, axis=1)
