"""Rows that are already in memory."""

from typing import Any

from pgf_lightning._utils.rows import as_rows

from .base import Splits, StreamDataModule, check_fractions, split_indices


class ArrayDataModule(StreamDataModule):
    """Streams arrays or tensors.

    Args:
        x: Inputs, (n, ...).
        y: Targets, (n,) or (n, targets).
        val_fraction: The share of rows held out for validation.
        test_fraction: The share held out for testing.
        shuffle: Set it to false for a time series. Then the order is kept, and the last rows are held out.
        seed: Sets the split and the order.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        val_fraction: float = 0.0,
        test_fraction: float = 0.0,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(shuffle, seed)
        check_fractions(val_fraction, test_fraction)
        rows = as_rows(x, y)
        self._indices = split_indices(len(rows.x), val_fraction, test_fraction, seed if shuffle else None)
        self._splits = Splits(*map(rows.take, self._indices))
        self.val_fraction = val_fraction if self._splits.val.size else 0

    def make_splits(self) -> Splits:
        return self._splits

    def name_row(self, index: int) -> str:
        return f"row {self._indices[0][index]}"
