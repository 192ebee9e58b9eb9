"""The forms in which a belief holds its covariance. All but the full one approximate each lift."""

from collections.abc import Sequence
from typing import NamedTuple

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances.diagonal import DiagonalBelief
from pgf_lightning.filter.covariances.full import FullBelief
from pgf_lightning.filter.covariances.layer import LayerBelief
from pgf_lightning.filter.covariances.low_rank import LowRankBelief

__all__ = ["COVARIANCES", "DiagonalBelief", "FullBelief", "LayerBelief", "LowRankBelief", "Prior", "Structure"]

Prior = DiagonalBelief

COVARIANCES = {"full": FullBelief, "layer": LayerBelief, "diagonal": DiagonalBelief, "low_rank": LowRankBelief}


class Structure(NamedTuple):
    """A choice of form, for one network."""

    name: str
    layer_sizes: Sequence[int]
    rank: int

    @property
    def dense_sizes(self) -> Sequence[int]:
        """Of the square blocks that are held in full."""
        return {"full": [sum(self.layer_sizes)], "layer": self.layer_sizes}.get(self.name, [])

    @property
    def num_values(self) -> int:
        """How many numbers one member's covariance takes."""
        thin = sum(self.layer_sizes) * (2 * self.rank if self.name == "low_rank" else 1)
        return sum(size**2 for size in self.dense_sizes) or thin

    def start(self, prior: Prior) -> Belief:
        if self.name == "layer":
            return LayerBelief([FullBelief.from_diagonal(part) for part in prior.split(self.layer_sizes)])
        if self.name == "low_rank":
            return LowRankBelief.from_diagonal(prior, self.rank)
        return FullBelief.from_diagonal(prior) if self.name == "full" else prior
