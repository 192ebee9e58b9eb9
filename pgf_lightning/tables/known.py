"""What a model knows of the tables that it was trained on."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from pgf_lightning.model.features import Features
from pgf_lightning.tables.ledger import Ledger

if TYPE_CHECKING:  # pandas loads slowly, so its users are imported only once there is a table.
    from pgf_lightning.tables.schema import Schema


class WholeTables(NamedTuple):
    """All that format 1 recorded of its tables: their sizes, and fingerprints of their features and targets."""

    fingerprints: list[tuple[int, int]]
    features: Features | None


@dataclass(frozen=True)
class KnownTables:
    schema: Schema | None = None
    ledger: Ledger = field(default_factory=Ledger)
    earlier: WholeTables | None = None

    def inputs(self, x: Any) -> Any:
        """Read a table's cells. Tensors are read already, and so is everything where there is no schema."""
        if (schema := self.schema) is None or x is None or isinstance(x, Tensor):
            return x
        from pgf_lightning.tables.reading import Table, open_table

        encoder, chunks = open_table(Table(x), lambda _: schema)
        return np.concatenate([encoder.inputs(chunk) for chunk in chunks])
