"""What rows' targets held that their forecasts did not."""

from typing import NamedTuple

from torch import Tensor

from pgf_lightning.likelihoods import Summary, Units

SURPRISING_SDS = 5.0


class Innovation(NamedTuple):
    """In units of the targets' standard deviations, as if all rows had the same noise.

    Each is (M, n, T), and noise variances are (M, 1, T).
    """

    residuals: Tensor  # Targets minus forecasts.
    variances: Tensor  # Of the forecasts, without noise.

    @classmethod
    def of(cls, forecast: Summary, y: Tensor, units: Units) -> Innovation:
        variance = units.target_variance if units.relative_noise is None else units.relative_noise
        residuals = (units.standardize(y) - forecast[0]).div_(variance.sqrt())
        return cls(residuals, (forecast[1] / variance).clamp_(min=0))

    def surprise(self, noise: Tensor) -> Tensor:
        """By how many of its standard deviations each forecast missed."""
        return self.residuals.abs().div_((self.variances + noise).sqrt_())

    def left_out(self, noise: Tensor) -> Innovation:
        """Of rows that the belief has seen before. Undo that, or the noise collapses."""
        leverage = 1 + self.variances / noise
        return Innovation(self.residuals * leverage, self.variances * leverage)
