"""An additive model beside a narrow hidden layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pgf_lightning.networks.mlp import MLP, ActivationName, with_ones


class AdditiveMLP(MLP):
    """The hidden layer takes only the inputs `seen`, and the skip path only those from `first_summed` on."""

    def __init__(
        self,
        num_inputs: int,
        hidden: Sequence[int],
        num_outputs: int,
        activation: ActivationName,
        seen: Tensor,
        first_summed: int,
    ) -> None:
        super().__init__(len(seen), hidden, num_outputs, activation)
        self.skip, self.seen, self.first_summed = True, seen, first_summed
        self.input_shape, self.width = torch.Size([num_inputs]), max(self.width, num_inputs)
        self._take_shapes([*self.shapes[:-1], (num_outputs, hidden[-1] + num_inputs - first_summed + 1)])

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return with_ones(x[:, self.seen]), with_ones(x[:, self.first_summed :])
