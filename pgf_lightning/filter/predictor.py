"""From a state to the targets' distribution, a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from pgf_lightning._utils.chunking import in_chunks
from pgf_lightning._utils.precision import full_precision
from pgf_lightning.distributions import Prediction
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.state import FilterState
from pgf_lightning.likelihoods import Units

_CHUNK_VALUES = 2**21  # Numbers held at once while predicting: small enough for the processor's cache.
_GPU_FACTOR = 32


class Predictor:
    """Does once what all predictions from one state share. Rows x are (n, ...), on any device."""

    def __init__(self, config: Filter, state: FilterState, units: Units) -> None:
        self.likelihood, self.subspace, self.belief = config.likelihood, config.subspace, state.belief
        self.subspace = self.subspace.around(state.point)
        self.members, self.device = len(state.noise.mean), units.scale.device
        self.noise = units.with_noise(state.noise.expected).noise.expand(self.members, 1, -1)
        self.units = units._replace(noise=self.noise[0, 0])
        self._outputs = self.subspace.predictor(self.belief)

    def network_inputs(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def predict(self, x: Tensor) -> Prediction:
        return self.units.pooled(self.predict_members(x), self.members)

    @torch.no_grad()
    def predict_members(self, x: Tensor) -> Prediction:
        """The first member's rows, then the second's. Under a warp, they are on its scale."""

        def summarize(rows: Tensor) -> list[Tensor]:
            parts = self.likelihood.summarize(self._outputs(rows))
            relative = self.units.at(rows).relative_noise
            noise = self.noise.expand(-1, len(rows), -1) if relative is None else self.noise * relative
            return [noise, *(part.view(self.members, rows.shape[0], *part.shape[1:]) for part in parts)]

        noise, *summary = (part.flatten(0, 1) for part in self.in_chunks(summarize, x))
        if not (is_finite := summary[0].isfinite().flatten(1).all(1)).all():
            row = int(is_finite.logical_not().nonzero()[0]) % len(x)
            raise ValueError(f"the network's output for row {row} is NaN or infinite. Are its inputs far too large?")
        return self.likelihood.predictive(tuple(summary), self.units._replace(noise=noise))

    def in_chunks(self, function: Callable[[Tensor], list[Tensor]], x: Tensor, extra_values: int = 0) -> list[Tensor]:
        budget = _CHUNK_VALUES * (1 if self.device.type == "cpu" else _GPU_FACTOR)
        size = max(budget // (self.members * (self.subspace.values_per_prediction + extra_values)), 16)
        with full_precision(self.device):
            return in_chunks(lambda rows: function(self.network_inputs(rows)), x, size, axis=1)
