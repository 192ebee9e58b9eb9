"""Telling the user of categories that the model does not know, since they may be misspelt."""

import warnings
from collections import Counter

from torch import Tensor

from pgf_lightning.model.features import Features
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.encoder import Encoder


class UnseenCategories:
    def __init__(self, encoder: Encoder, features: Features | None) -> None:
        self.encoder, self.features = encoder, features
        self._counts: Counter[str] = Counter()
        self._first: dict[str, ValueError] = {}

    def add(self, chunk: Chunk, cells: Tensor) -> None:
        if self.features:
            marks, places = self.features.unseen(cells), self.encoder.places(chunk)
            for column in marks.any(0).nonzero()[:, 0].tolist():
                name, rows = self.encoder.schema.inputs[column].name, marks[:, column].nonzero()
                self._counts[name] += len(rows)
                self._first.setdefault(
                    name, chunk.refuse(places[name], int(rows[0]), "is not among the model's categories")
                )

    def warn(self) -> None:
        for name, count in self._counts.items():
            warnings.warn(f"{self._first[name]}{f', nor are {count - 1:,} further cells' * (count > 1)}", stacklevel=2)
