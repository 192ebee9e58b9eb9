"""What the DataModules have in common."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from lightning import LightningDataModule

from pgf_lightning._utils.checks import check_range
from pgf_lightning._utils.order import shuffled
from pgf_lightning.model.stream import HeldOutBatches, RowStream


class Splits(NamedTuple):
    """Each is a `RowStore`. Except for tables, it is `Rows` with tensors `x` and `y`."""

    train: Any
    val: Any
    test: Any


class StreamDataModule(LightningDataModule):
    """Subclasses write `make_splits`, which runs once, when the rows are first needed."""

    val_fraction: float | None = None  # None where validation rows are generated.

    def __init__(self, shuffle: bool, seed: int) -> None:
        super().__init__()
        check_range("seed", seed, "[", 0, 2**32, ")", whole=True)
        self.shuffle, self.seed = bool(shuffle), int(seed)
        self._val_limit: Any = None

    def setup(self, stage: str) -> None:
        """Without validation rows, switch validation off for this fit. Lightning warns of an empty loader."""
        if stage == "fit" and self.trainer and self.val_fraction == 0:
            self._val_limit, self.trainer.limit_val_batches = self.trainer.limit_val_batches, 0

    def teardown(self, stage: str) -> None:
        if self.trainer and self._val_limit is not None:
            self.trainer.limit_val_batches, self._val_limit = self._val_limit, None

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # The model moves rows itself, to a device that has float64.

    def make_splits(self) -> Splits:
        raise NotImplementedError

    def name_row(self, index: int) -> str:
        """What the user calls training row `index`."""
        return f"training row {index}"

    @cached_property
    def splits(self) -> Splits:
        return self.make_splits()

    def train_dataloader(self) -> Any:
        if not self.splits.train.size:
            raise ValueError("there are no training rows")
        return RowStream(self.splits.train, self.shuffle, self.seed, self.name_row)

    def val_dataloader(self) -> Any:
        return self._held_out("val")

    def test_dataloader(self) -> Any:
        return self._held_out("test")

    predict_dataloader = test_dataloader

    def _held_out(self, split: str) -> HeldOutBatches:
        if not getattr(self.splits, split).size:
            raise ValueError(f"{type(self).__name__} has no {split} rows. Set {split}_fraction above 0")
        return HeldOutBatches(lambda: getattr(self.splits, split))


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    check_range("val_fraction", val_fraction, "[", 0, 1, ")")
    check_range("test_fraction", test_fraction, "[", 0, 1, ")")
    check_range("val_fraction + test_fraction", val_fraction + test_fraction, "[", 0, 1, ")")


def split_of(rows: np.ndarray, size: int, val_fraction: float, test_fraction: float, seed: int | None) -> np.ndarray:
    """For each of these rows 0 (train), 1 (val) or 2 (test). Without a seed the last rows are held out."""
    num_val, num_test = round(val_fraction * size), round(test_fraction * size)
    num_train = max(size - num_val - num_test, 1)
    ranks = rows if seed is None else shuffled(rows, size, seed, purpose=0)
    return np.searchsorted([num_train, num_train + num_val], ranks, side="right")


def split_indices(size: int, val_fraction: float, test_fraction: float, seed: int | None) -> list[np.ndarray]:
    parts = split_of(np.arange(size), size, val_fraction, test_fraction, seed)
    return [np.flatnonzero(parts == part) for part in range(3)]
