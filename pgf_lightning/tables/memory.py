"""What a model remembers of the tables that it was trained on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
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
        if self.schema is None or x is None or isinstance(x, Tensor):
            return x
        encoder, chunks, _ = _open(x, self.schema)
        return np.concatenate([encoder.inputs(chunk) for chunk in chunks])

    def labelled(self, x: Any, y: Any) -> tuple[Any, Any, Callable[[int], str]]:
        """Inputs and targets, and what the user calls each row. Rows without a target are left out."""
        if self.schema is None or isinstance(x, Tensor):
            if y is None:
                raise ValueError("y is missing. Only a model that was trained on a table finds the targets by itself")
            return x, y, "row {}".format
        if y is not None:
            raise ValueError(
                f"this model was trained on a table. Pass one that holds {self.schema.targets[0].name!r} too, without y"
            )
        encoder, chunks, unit = _open(x, self.schema)
        x, y, places = map(np.concatenate, zip(*map(encoder.labelled, chunks), strict=True))
        return x, y, lambda row: f"{unit} {places[row]}"


def _open(source: Any, schema: "Schema") -> tuple[Any, Iterator[Any], str]:
    """An encoder that has seen how the first chunk is spelt, all the chunks, and what their places count."""
    from pgf_lightning.tables.reading import Table
    from pgf_lightning.tables.schema import Encoder

    first = next(chunks := iter(table := Table(source)))
    return Encoder(schema).look_at(first, table.delimiter), chain([first], chunks), table.unit
