"""The UCI regression benchmark, with the standard splits of Hernández-Lobato & Adams (2015)."""

from pathlib import Path

import numpy as np

from pgf_lightning._utils.checks import check_choice, check_range
from pgf_lightning._utils.rows import as_rows

from . import uci_files
from .base import Splits, StreamDataModule, check_fractions, split_indices


class UCIDataModule(StreamDataModule):
    """One split of one set.

    Args:
        name: concrete, energy, kin8nm, naval, power, protein, wine or yacht. energy predicts the heating
            load; energy_cooling predicts the cooling load.
        split: From 0 to 19, and for protein to 4.
        data_dir: A folder that holds the original file. By default it is downloaded once and cached.
        val_fraction: The share of the split's training rows to hold out for validation.
        test_fraction: The standard splits use 0.1.
        shuffle: Whether to shuffle the training rows.
        seed: Sets their order.
    """

    def __init__(
        self,
        name: str = "concrete",
        split: int = 0,
        data_dir: str | Path | None = None,
        *,
        val_fraction: float = 0.0,
        test_fraction: float = 0.1,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(shuffle, seed)
        check_choice("name", name, uci_files.SOURCES)
        check_range("split", split, "[", 0, uci_files.SOURCES[name].splits, ")", whole=True)
        check_fractions(val_fraction, test_fraction)
        self.source, self.split, self.test_fraction = uci_files.SOURCES[name], split, test_fraction
        self.val_fraction: float = val_fraction
        self.data_dir = None if data_dir is None else Path(data_dir).expanduser()

    def make_splits(self) -> Splits:
        rows = as_rows(*uci_files.load(self.source, self.data_dir))
        random = np.random.RandomState(1)
        order = [random.permutation(len(rows.x)) for _ in range(self.split + 1)][-1]
        train, test = np.split(order, [round((1 - self.test_fraction) * len(order))])
        kept, val, _ = split_indices(len(train), self.val_fraction, 0.0, seed=None)
        return Splits(rows.take(train[kept]), rows.take(train[val]), rows.take(test))
