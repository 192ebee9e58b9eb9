"""What a learner's belief says about new rows, in raw units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from pgf_lightning._utils.precision import full_precision
from pgf_lightning._utils.rows import as_inputs
from pgf_lightning.distributions import GaussianPrediction, Prediction
from pgf_lightning.distributions.warped import WarpedPrediction
from pgf_lightning.filter.predictor import Predictor
from pgf_lightning.likelihoods.response import Response
from pgf_lightning.linalg import whiten
from pgf_lightning.model.learner import Learner

MAX_JOINT_OUTPUTS = 10_000


class Posterior(Predictor):
    """The learner as it is now. Rows that it absorbs later change nothing here."""

    def __init__(self, learner: Learner) -> None:
        self.state = learner.current
        super().__init__(learner.filter, self.state.filter, learner.assembly.units(self.state))
        weights = self.units.member_weights
        self.shares = self.noise.new_full([self.members], 1 / self.members) if weights is None else weights

    def network_inputs(self, x: Tensor) -> Tensor:
        return self.state.network_inputs(x.to(self.device))

    def predict(self, x: Any) -> Prediction:
        return super().predict(self._rows(x))

    @torch.no_grad()
    def joint(self, x: Any, noise: bool) -> MultivariateNormal:
        """Of several members, the Gaussian that has their mixture's moments."""
        rows, outputs = self._rows(x), self.state.num_outputs
        if (size := len(rows) * outputs) > (limit := int(MAX_JOINT_OUTPUTS / self.members**0.5)):
            raise ValueError(
                f"a joint prediction of {size:,} outputs is past the limit of {limit:,}. sample_functions has no limit"
            )
        with full_precision(self.device):
            means, covariances = self.subspace.joint(self.belief, self.network_inputs(rows))
        mean = self.shares @ means
        covariance = torch.tensordot(self.shares, covariances, 1).addmm_(self.shares * (means - mean).T, means - mean)
        offset, scale = (part.expand(len(rows), outputs).flatten() for part in self.likelihood.latent(self.units))
        mean, covariance = offset + scale * mean, (covariance + covariance.T) * scale.outer(scale / 2)
        if self.units.response:  # Linearised, so that each row has the moments that `predict` gives it.
            each = self.predict(rows)
            slope = (each.epistemic_variance.flatten() / covariance.diagonal()).sqrt()
            mean, covariance = each.mean.flatten(), covariance * slope.outer(slope)
            covariance = self._with_noise(covariance, each.noise_variance) if noise else covariance
        elif noise:
            parts = self.predict_members(rows)
            if not isinstance(parts, GaussianPrediction):
                raise ValueError("noise=True needs Gaussian noise. Other targets have no joint Gaussian")
            keep = torch.arange(size, device=mean.device) % outputs < len(self.units.target_std)
            mean, covariance = mean[keep], covariance[keep][:, keep]
            covariance = self._with_noise(covariance, parts.noise_variance.reshape(self.members, -1).mean(0))
        # More rows than weights, or repeated ones, make it singular.
        covariance.diagonal().mul_(1 + 1e-9).clamp_(min=1e-300)
        return MultivariateNormal(mean, covariance, validate_args=False)

    def sample_functions(self, count: int, seed: int | None, balanced: bool = False) -> Callable[[Any], Tensor]:
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        # Systematic sampling gives each member its share of the functions.
        ends = self.shares.cumsum(0).cpu() * count + (torch.rand((), generator=generator) if self.members > 1 else 0)
        counts = ends.clamp(max=count).long().diff(prepend=torch.zeros(1, dtype=torch.int64)).tolist()
        mean, each = self.belief.mean, max(counts)
        draws = torch.randn(mean.shape[1], -(-each // (1 + balanced)), generator=generator, dtype=mean.dtype).to(mean)
        deviations = self.belief.color(whiten(draws) if balanced and draws.shape[1] > len(draws) else draws)
        evaluate = self.subspace.functions(mean, deviations, mirrored=balanced)
        chosen: Tensor | slice = slice(count)
        if self.members > 1:  # Mirrored functions are taken in pairs.
            places = torch.arange(self.members * draws.shape[1] * (1 + balanced)).view(self.members, 1 + balanced, -1)
            chosen = torch.cat([own.T.flatten()[:size] for own, size in zip(places, counts, strict=True)])
            chosen = chosen[torch.randperm(count, generator=generator)]

        @torch.no_grad()
        def functions(x: Any) -> Tensor:
            def means(rows: Tensor) -> list[Tensor]:
                values = self.likelihood.mean(evaluate(rows).flatten(0, 1)[chosen], self.units)
                return [self._unwarped(values, rows, self.units.response) if self.units.response else values]

            return self.in_chunks(means, self._rows(x), each * self.subspace.values_per_function)[0].squeeze(2)

        return functions

    def _with_noise(self, covariance: Tensor, variances: Tensor) -> Tensor:
        """In place. A row's targets may share their noise."""
        if (correlation := self.state.encoding.noise_correlation) is None:
            covariance.diagonal().add_(variances.flatten())
        else:
            deviations = variances.reshape(-1, len(correlation)).sqrt().T
            own = covariance.view(deviations.T.shape * 2).diagonal(0, 0, 2)
            own += correlation[..., None] * deviations[:, None] * deviations
        return covariance

    def _unwarped(self, values: Tensor, inputs: Tensor, response: Response) -> Tensor:
        """Expected targets, from functions' values (S, n, T). All are raised as much as the noise raises their mean."""
        (warp, _, std, profile, shape), center = response, values.mean(0)
        latent = GaussianPrediction(
            center, torch.zeros_like(center), std.square() * (self.shares @ self.noise[:, 0]) * profile(inputs)
        )
        expected = WarpedPrediction(latent, warp, shape).mean.view_as(center) / shape.gain
        return (shape.gain * warp.inverse(values + warp(expected) - center)).maximum(warp.floor)

    def _rows(self, x: Any) -> Tensor:
        return as_inputs(x, self.state.encoding.shapes[0], gaps=self.state.encoding.features is not None)
