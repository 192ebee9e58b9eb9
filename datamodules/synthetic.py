"""The paper's two generated problems."""

import math
from typing import Any

import numpy as np
import torch

from pgf_lightning._utils.checks import check_counts, check_range
from pgf_lightning._utils.rows import Rows, as_rows
from pgf_lightning.model.stream import HeldOutBatches, RowStream

from .base import Splits, StreamDataModule


class _GeneratedDataModule(StreamDataModule):
    def __init__(self, num_train: int, num_test: int, noise: float, shuffle: bool, seed: int) -> None:
        super().__init__(shuffle, seed)
        check_counts(num_train=num_train, num_test=num_test)
        check_range("noise", noise, "[", 0, math.inf, ")")
        self.num_train, self.num_test, self.noise = num_train, num_test, noise

    def generate(self, size: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def make_splits(self) -> Splits:
        return Splits(self._draw(self.num_train, 0), self._draw(self.num_test, 1), self._draw(self.num_test, 2))

    def _draw(self, size: int, part: int) -> Rows:
        return as_rows(*self.generate(size, np.random.RandomState([self.seed, part, 1])))


class CubicDataModule(_GeneratedDataModule):
    """y = x³ + noise, for x uniform in [−4, 4].

    Args:
        num_train: Training rows.
        num_test: Test rows. There are as many again for validation.
        noise: The noise's standard deviation.
        shuffle: Whether to shuffle the rows, which are drawn in no order anyway.
        seed: Sets the rows and their order.
    """

    def __init__(
        self, *, num_train: int = 640, num_test: int = 160, noise: float = 3.0, shuffle: bool = True, seed: int = 0
    ) -> None:
        super().__init__(num_train, num_test, noise, shuffle, seed)

    def generate(self, size: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        x = random.uniform(-4, 4, size)
        return x, x**3 + random.normal(0, self.noise, size)


class MoonsDataModule(_GeneratedDataModule):
    """Two interleaved half circles, centred on the origin, which can go on to rotate.

    With rotations the stream keeps its order. Validation rows turn with it, and test rows have its last angle.

    Args:
        num_train: Training rows before the first rotation.
        num_test: Test rows. There are as many again for validation.
        noise: The standard deviation of the noise on both inputs.
        rotations: How many rotations follow.
        degrees: The angle of each.
        rows_per_rotation: Training rows after each.
        seed: Sets the rows and their order.
    """

    def __init__(
        self,
        *,
        num_train: int = 1350,
        num_test: int = 150,
        noise: float = 0.15,
        rotations: int = 0,
        degrees: float = 20.0,
        rows_per_rotation: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__(num_train, num_test, noise, shuffle=not rotations, seed=seed)
        check_range("rotations", rotations, "[", 0, math.inf, ")", whole=True)
        check_counts(rows_per_rotation=rows_per_rotation)
        check_range("degrees", degrees, "[", -360, 360, "]")
        self.rotations, self.degrees, self.rows_per_rotation = rotations, degrees, rows_per_rotation
        self._stream: RowStream | None = None

    def generate(self, size: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        labels, angles = random.permutation(size) % 2, random.uniform(0, np.pi, size)
        upper = np.stack([np.cos(angles) - 0.5, np.sin(angles) - 0.25], axis=1)
        return np.where(labels[:, None], -upper, upper) + random.normal(0, self.noise, (size, 2)), labels

    def rotate(self, rows: Rows, rotations: int) -> Rows:
        angle = math.radians(self.degrees * rotations)
        cos, sin = math.cos(angle), math.sin(angle)
        return Rows(rows.x @ rows.x.new_tensor([[cos, sin], [-sin, cos]]), rows.y)

    def make_splits(self) -> Splits:
        first, val, test = super().make_splits()
        turns = [self.rotate(self._draw(self.rows_per_rotation, 2 + n), n) for n in range(1, self.rotations + 1)]
        return Splits(Rows(*map(torch.cat, zip(first, *turns, strict=True))), val, self.rotate(test, self.rotations))

    def train_dataloader(self) -> Any:
        self._stream = super().train_dataloader()
        return self._stream

    def val_dataloader(self) -> Any:
        return HeldOutBatches(lambda: self.rotate(self.splits.val, self._rotations_so_far()))

    def _rotations_so_far(self) -> int:
        epoch, position = self._stream.cursor() if self._stream else (1, 0)
        return self.rotations if epoch else max(0, math.ceil((position - self.num_train) / self.rows_per_rotation))
