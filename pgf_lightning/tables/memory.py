"""What a model remembers of the tables that it was trained on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:  # pandas loads slowly, so its users are imported only once there is a table.
    from pgf_lightning.tables.schema import Schema

_REMEMBERED = 200


@dataclass
class TableMemory:
    schema: "Schema | None" = None
    absorbed: list[tuple[int, int]] = field(default_factory=list)  # The latest tables' sizes and fingerprints.

    def remember(self, size: int, digest: int) -> None:
        self.absorbed = [*(table for table in self.absorbed if table != (size, digest)), (size, digest)][-_REMEMBERED:]

    def inputs(self, x: Any) -> Any:
        """Encode a table's cells. Tensors are encoded already, and so is everything where there is no schema."""
        if (schema := self.schema) is None or x is None or isinstance(x, Tensor):
            return x
        from pgf_lightning.tables.reading import Table, open_table

        encoder, chunks = open_table(Table(x), lambda _: schema)
        return np.concatenate([encoder.inputs(chunk) for chunk in chunks])

    def labelled(self, x: Any, y: Any) -> tuple[Any, Any, Callable[[int], str]]:
        """Inputs and targets, and what the user calls each row. Rows without a target are left out."""
        if (schema := self.schema) is None or isinstance(x, Tensor):
            if y is None:
                raise ValueError("y is missing. Only a model that was trained on a table finds the targets by itself")
            return x, y, "row {}".format
        if y is not None:
            raise ValueError(
                f"this model was trained on a table. Pass one that holds {schema.targets[0].name!r} too, without y"
            )
        from pgf_lightning.tables.reading import Table, open_table

        encoder, chunks = open_table(table := Table(x), lambda _: schema)
        x, y, places = map(np.concatenate, zip(*map(encoder.labelled, chunks), strict=True))
        return x, y, lambda row: f"{table.unit} {places[row]}"
