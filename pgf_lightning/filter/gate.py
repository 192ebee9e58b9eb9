"""The outlier test on a row's innovation.

One gross outlier would ruin a Gaussian belief, so it is gated: absorbed with almost no weight.
"""

from typing import NamedTuple

from torch import Tensor

from pgf_lightning.likelihoods import Summary, Units

# An outlier lies beyond both. With the first test alone, fits to noise-free data are twelve times worse.
PREDICTIVE_SDS, _TARGET_SDS = 5.0, 6.0


class Innovation(NamedTuple):
    """In units of the targets' standard deviations. Each is (M, n, T), and so are the results of the methods."""

    residuals: Tensor  # Targets minus forecasts.
    variances: Tensor  # Of the forecasts, without noise.

    @classmethod
    def of(cls, forecast: Summary, y: Tensor, units: Units) -> "Innovation":
        residuals = (units.standardize(y) - forecast[0]).div_(units.target_std)
        return cls(residuals, (forecast[1] / units.target_variance).clamp_(min=0))

    def surprise(self, noise: Tensor, learns_noise: bool) -> Tensor:
        """Above `PREDICTIVE_SDS` where a row is surprising, under noise variances (M, 1, T).

        A known noise may just be too small for the data. There, only an outlier is surprising.
        """
        sizes = self.residuals.abs()
        deviations = (self.variances + noise).sqrt_()
        return sizes.div_(deviations if learns_noise else deviations.clamp_(min=_TARGET_SDS / PREDICTIVE_SDS))

    def is_outlier(self, noise: Tensor) -> Tensor:
        return self.surprise(noise, learns_noise=False) > PREDICTIVE_SDS

    def power(self, noise: Tensor, gated: Tensor) -> Tensor:
        """The power (M, n) of the likelihood under which gated targets are just believable."""
        inflated = (self.residuals / PREDICTIVE_SDS).square() - self.variances
        return (noise / inflated).where(gated, 1).amin(2)

    def clipped(self, noise: Tensor, gated: Tensor) -> "Innovation":
        """As the noise's filter sees it."""
        limit = PREDICTIVE_SDS * (self.variances + noise).sqrt()
        return self._replace(residuals=limit.where(gated, self.residuals))

    def left_out(self, noise: Tensor) -> "Innovation":
        """Of rows that the belief has seen before. Undo that, or the noise collapses."""
        leverage = 1 + self.variances / noise
        return Innovation(self.residuals * leverage, self.variances * leverage)
