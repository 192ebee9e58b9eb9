"""What the filter needs from a network."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Network(Protocol):
    """A function of D weights with K outputs."""

    num_weights: int
    num_outputs: int
    width: int  # The most values that one layer holds for one row. It sets the size of chunks.

    @property
    def output_biases(self) -> Sequence[int]:
        """Where the outputs' biases are among the weights. Empty if unknown."""

    def evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        """Outputs (S, n, K) for weights (S, D) and rows x (n, ...), in the network's working precision."""

    def linearize(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs (n, K) and their Jacobians (n, K, D) at weights (D,), in float64."""
