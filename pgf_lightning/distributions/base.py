"""What all predictive distributions share. Constructors take (n, T), also for T = 1."""

import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from pgf_lightning._utils.rows import as_tensor

Shape = torch.Size | list[int] | tuple[int, ...]


class Prediction(Distribution):
    """A torch `Distribution` over targets, in the data's units: of batch shape (n,), or (n, T) for T targets.

    It has the usual `mean`, `stddev`, `variance`, `log_prob` and `sample`. Classes have `probs` and `mode`.

    Attributes:
        epistemic_variance: The part of the variance that more data would shrink.
        noise_variance: The part that would remain.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    epistemic_variance: Tensor
    noise_variance: Tensor

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds the target with probability `level`.

        Returns:
            The lower and the upper bounds, each shaped like `mean`.

        Raises:
            ValueError: If `level` is not between 0 and 1.
            TypeError: If the targets are classes.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}")
        bounds = self.epistemic_variance.new_tensor([(1 - level) / 2, (1 + level) / 2])
        lower, upper = self.icdf(bounds.view(2, *[1] * len(self.batch_shape)))
        return lower, upper

    def align(self, y: Any) -> Tensor:
        """Targets as a tensor that matches the rows. A column (n, 1) never broadcasts to (n, n)."""
        y = as_tensor(y, "y").to(self.epistemic_variance.device)
        y = y.squeeze(1) if y.shape == (*self.batch_shape, 1) and y.ndim == 2 else y
        if any(given not in (1, wanted) for given, wanted in zip(y.shape[::-1], self.batch_shape[::-1], strict=False)):
            raise ValueError(f"y must have shape {tuple(self.batch_shape)}, not {tuple(y.shape)}")
        return y

    def to(self, device: torch.device | str) -> Self:
        """A copy on that device."""

        def moved(leaf: Any) -> Any:
            if not isinstance(leaf, Distribution):
                return leaf.to(device) if isinstance(leaf, Tensor) else leaf
            twin = copy.copy(leaf)
            vars(twin).update(tree_map(moved, vars(leaf), is_leaf=lambda part: isinstance(part, torch.Size)))
            return twin

        return moved(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


class MomentPrediction(Prediction):
    """The parts shared by predictions that torch has no class for."""

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        self._mean = mean.squeeze(1)
        self.epistemic_variance = epistemic_variance.squeeze(1)
        self.noise_variance = noise_variance.expand_as(mean).squeeze(1)
        super().__init__(self._mean.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self.epistemic_variance + self.noise_variance
