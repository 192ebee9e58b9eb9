"""What the DataModules have in common."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from lightning import LightningDataModule

from pgf_lightning.settings import check_range

from .stream import HeldOutBatches, Rows, RowStream


class Splits(NamedTuple):
    train: Rows
    val: Rows
    test: Rows


class StreamDataModule(LightningDataModule):
    """Subclasses write `make_splits`, which runs once, when the rows are first needed."""

    def __init__(self, shuffle: bool, seed: int) -> None:
        super().__init__()
        check_range("seed", seed, "[", 0, 2**32, ")", whole=True)
        self.shuffle, self.seed = bool(shuffle), int(seed)

    def make_splits(self) -> Splits:
        raise NotImplementedError

    def name_row(self, index: int) -> str:
        """What the user calls training row `index`."""
        return f"training row {index}"

    @cached_property
    def splits(self) -> Splits:
        """The rows as float64 tensors, such as `splits.test.x` and `splits.test.y`."""
        return self.make_splits()

    def train_dataloader(self) -> Any:
        if not len(self.splits.train.x):
            raise ValueError("there are no training rows")
        return RowStream(self.splits.train, self.shuffle, self.seed, self.name_row)

    def val_dataloader(self) -> Any:
        if not len(self.splits.val.x) and self.trainer and self.trainer.state.fn == "fit":
            return []
        return self._held_out("val")

    def test_dataloader(self) -> Any:
        return self._held_out("test")

    def predict_dataloader(self) -> Any:
        return self._held_out("test")

    def _held_out(self, split: str) -> HeldOutBatches:
        if not len(getattr(self.splits, split).x):
            raise ValueError(f"{type(self).__name__} has no {split} rows. Set {split}_fraction above 0")
        return HeldOutBatches(lambda: getattr(self.splits, split))


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    check_range("val_fraction", val_fraction, "[", 0, 1, ")")
    check_range("test_fraction", test_fraction, "[", 0, 1, ")")
    check_range("val_fraction + test_fraction", val_fraction + test_fraction, "[", 0, 1, ")")


def split_indices(size: int, val_fraction: float, test_fraction: float, seed: int | None) -> list[np.ndarray]:
    """Train, val and test indices, each ascending. Without a seed the last rows are held out."""
    order = np.arange(size) if seed is None else np.random.RandomState(seed).permutation(size)
    num_val, num_test = round(val_fraction * size), round(test_fraction * size)
    num_train = max(size - num_val - num_test, min(size, 1))
    return [np.sort(part) for part in np.split(order, [num_train, num_train + num_val])]
