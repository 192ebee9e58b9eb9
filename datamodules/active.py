"""Active learning as a stream: the model chooses each row, and an oracle labels it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgf_lightning._utils.checks import check_choice, check_counts, check_range
from pgf_lightning._utils.rows import Rows, as_inputs, as_rows
from pgf_lightning.active.selection import METHODS
from pgf_lightning.model.features import Features

from .base import Splits, StreamDataModule


class ActiveDataModule(StreamDataModule):
    """Asks for labels during `Trainer.fit`. The charts' x axis is then the number of labels.

    `asked` and `labels` keep every answer. A later fit goes on from them, for another `budget`.

    Args:
        pool: Unlabelled rows, (n, ...).
        oracle: Takes a list of indices into the pool, and returns those rows' targets.
        validation: Labelled rows (x, y) to chart the progress on. They also serve `test`.
        budget: How many labels to ask for.
        rows_per_query: How many to ask for at once.
        first_rows: How many random rows a new model starts from.
        method: expected, epig, bald or random.
        seed: Sets the first rows, and the look-ahead's samples.
    """

    def __init__(
        self,
        pool: Any,
        oracle: Callable[[list[int]], Any],
        *,
        validation: Any = None,
        budget: int = 50,
        rows_per_query: int = 1,
        first_rows: int = 4,
        method: str = "expected",
        seed: int = 0,
    ) -> None:
        super().__init__(shuffle=False, seed=seed)
        self.pool, self.oracle = as_inputs(pool), oracle
        check_range("budget", budget, "[", 1, len(self.pool), "]", whole=True)
        check_counts(rows_per_query=rows_per_query, first_rows=first_rows)
        check_choice("method", method, METHODS)
        self.budget, self.rows_per_query, self.first_rows, self.method = budget, rows_per_query, first_rows, method
        self._validation = as_rows([], []) if validation is None else as_rows(*validation)
        self.val_fraction = 0 if validation is None else None
        self.asked: list[int] = []
        self.labels: list[Tensor] = []
        self._given_out = 0

    def make_splits(self) -> Splits:
        return Splits(as_rows([], []), self._validation, self._validation)

    def train_dataloader(self) -> Any:
        return _Questions(self)

    def next_row(self, most: int) -> Rows | None:
        """The next labelled row, after asking for up to `most` if none is waiting. None if the pool is used up."""
        if self._given_out == len(self.asked) < len(self.pool):
            self._ask(min(most, len(self.pool) - len(self.asked)))
        if self._given_out == len(self.asked):
            return None
        self._given_out += 1
        return Rows(self.pool[self.asked[self._given_out - 1]][None], self.labels[self._given_out - 1][None])

    def _ask(self, most: int) -> None:
        if self.trainer is None:
            raise ValueError("pass this to Trainer.fit as datamodule=, so that it can reach the model")
        model: Any = self.trainer.lightning_module
        is_new, left = model.learner.state is None, np.setdiff1d(np.arange(len(self.pool)), self.asked)
        if is_new:
            rows = np.random.RandomState(self.seed).permutation(left)[: min(self.first_rows, most)]
        else:
            seed = (self.seed * 7919 + len(self.asked)) % 2**32
            count = min(self.rows_per_query, most)
            rows = left[
                model.query(
                    self.pool[torch.from_numpy(left)], count, method=self.method, targets=self.pool, seed=seed
                ).numpy()
            ]
        _, labels = model.learner.checked(self.pool[rows], self.oracle(rows.tolist()))
        labels = labels.cpu()
        self.asked += rows.tolist()
        self.labels += labels
        if is_new:  # The whole pool gives the inputs' scales. The targets' come from these few.
            model.prepare(self.pool, labels[torch.arange(len(self.pool)) % len(labels)])


class SimulatedActiveDataModule(ActiveDataModule):
    """Hides the labels of another DataModule's training rows, and reveals those that are asked for.

    Args:
        source: Its training rows are the pool, and its test rows chart the progress.
    """

    def __init__(self, source: StreamDataModule, **options: Any) -> None:
        train, test = (rows.take(np.arange(rows.size)) for rows in (source.splits.train, source.splits.test))
        if schema := getattr(source, "schema", None):  # A table's cells are not yet a network's inputs.
            features = Features.of(schema.kinds, train.x)
            train, test = (Rows(features(rows.x), rows.y) for rows in (train, test))
        super().__init__(pool=train.x, oracle=train.y.__getitem__, validation=test, **options)


class _Questions:
    repeats = False

    def __init__(self, data: ActiveDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.budget

    def __iter__(self) -> Iterator[Rows]:
        for left in range(len(self), 0, -1):
            if (row := self.data.next_row(left)) is None:
                return
            yield row
