"""The belief as users see it."""

from torch import Tensor

from pgf_lightning.assembly import MAX_DENSE_WEIGHTS
from pgf_lightning.filter.belief import Belief


class Weights:
    """The Gaussian over the D weights. Each property is a copy, with a first axis of members if there are several."""

    def __init__(self, belief: Belief) -> None:
        self._belief = belief

    @property
    def mean(self) -> Tensor:
        return self._belief.mean.squeeze(0).clone()

    @property
    def variance(self) -> Tensor:
        return self._belief.variance.squeeze(0).clone()

    @property
    def covariance(self) -> Tensor:
        if (size := self._belief.mean.shape[1]) > MAX_DENSE_WEIGHTS:
            raise ValueError(f"the covariance of {size:,} weights would take {8e-9 * size**2:,.1f} GB. Use variance")
        covariance = self._belief.covariance.squeeze(0)
        return (covariance + covariance.mT) / 2
