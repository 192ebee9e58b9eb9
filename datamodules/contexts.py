"""Rows that come in groups, such as the images of one user or the readings of one machine."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning import LightningDataModule
from torch import Tensor

from pgf_lightning._utils.checks import check_counts
from pgf_lightning._utils.rows import Rows, as_rows

from .base import check_fractions, split_indices


class ContextDataModule(LightningDataModule):
    """Batches of contexts for `TwoPartNet`, each split into training and test rows. Whole contexts are held out.

    Args:
        x: Inputs, (n, columns).
        y: Targets, (n,) or (n, targets).
        contexts: Each row's context, as numbers or names. By default the rows are grouped at random.
        train_rows: How many of a context's rows the online update sees.
        test_rows: How many others are then predicted. They repeat in a context that has fewer.
        batch_size: Contexts in a batch.
        val_fraction: The share of the contexts held out for validation.
        test_fraction: The share held out for testing. They are the last to appear, unless shuffled.
        shuffle: Whether the held-out contexts are chosen at random.
        seed: Sets the split, and the rows drawn from each context.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        contexts: Any = None,
        *,
        train_rows: int = 5,
        test_rows: int = 15,
        batch_size: int = 16,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_counts(train_rows=train_rows, test_rows=test_rows, batch_size=batch_size)
        check_fractions(val_fraction, test_fraction)
        self.rows, self.seed = as_rows(x, y), seed
        self.train_rows, self.test_rows, self.batch_size = train_rows, test_rows, batch_size
        if contexts is None:
            count = max(self.rows.size // (train_rows + test_rows), 1)
            contexts = np.random.RandomState(seed).permutation(self.rows.size) % count
        if np.shape(contexts) != (self.rows.size,):
            raise ValueError(f"contexts must have shape ({self.rows.size},), not {np.shape(contexts)}")
        names, firsts, codes, counts = np.unique(
            np.asarray(contexts), return_index=True, return_inverse=True, return_counts=True
        )
        if counts.min() <= train_rows:
            raise ValueError(
                f"context {names[counts.argmin()]} has {counts.min()} rows, and needs more than train_rows={train_rows}"
            )
        members = np.split(np.argsort(codes, kind="stable"), counts.cumsum()[:-1])
        parts = split_indices(len(names), val_fraction, test_fraction, seed if shuffle else None)
        self._groups = [[members[code] for code in firsts.argsort()[part]] for part in parts]

    @property
    def training_rows(self) -> Rows:
        return self.rows.take(np.concatenate(self._groups[0]))

    def train_dataloader(self) -> Any:
        return _Episodes(self, self._groups[0], fresh=True)

    def val_dataloader(self) -> Any:
        return _Episodes(self, self._groups[1], fresh=False)

    def test_dataloader(self) -> Any:
        return _Episodes(self, self._groups[2], fresh=False)


class _Episodes:
    """With `fresh`, every pass splits each context anew."""

    def __init__(self, data: ContextDataModule, groups: list[np.ndarray], fresh: bool) -> None:
        self.data, self.groups, self.fresh, self._passes = data, groups, fresh, 0

    def __len__(self) -> int:
        return math.ceil(len(self.groups) / self.data.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        data, random = self.data, np.random.RandomState([self.data.seed, self._passes])
        self._passes += self.fresh
        order = random.permutation(len(self.groups))
        for start in range(0, len(order), data.batch_size):
            drawn = [random.permutation(self.groups[group]) for group in order[start : start + data.batch_size]]
            train = np.stack([rows[: data.train_rows] for rows in drawn])
            test = np.stack([np.resize(rows[data.train_rows :], data.test_rows) for rows in drawn])
            yield tuple(
                part.unflatten(0, index.shape) for index in (train, test) for part in data.rows.take(index.ravel())
            )
