"""What the filter needs from a network."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Size, Tensor


class Network(Protocol):
    """A function of D weights with K outputs."""

    input_shape: Size  # Of one row.
    num_weights: int
    num_outputs: int
    width: int  # The most values that one layer holds for one row. It sets the size of chunks.
    layer_sizes: Sequence[int]  # How many of the weights each layer has, in order.

    def evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        """Outputs (S, n, K) for weights (S, D) and rows x (n, ...), in the network's working precision."""

    def evaluator(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """`evaluate` for many calls with the same weights."""

    def extrapolate(self, point: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        """Outputs (M, n, K) at weights (M, D) of the network linearised at `point`, without storing a Jacobian."""

    def linearize(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs (M, n K) and their Jacobians (M, n K, D) at weights (M, D), row by row and in float64."""
