"""What each column is, and how its cells become the network's inputs and targets.

A schema holds plain values only, so that a checkpoint can store it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pgf_lightning.tables.chunks import Chunk, find_columns, key, name_key
from pgf_lightning.tables.spelling import Spelling


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # number, category, date or time.
    categories: list[Any] = field(default_factory=list)  # As first spelt, in the order of their keys.
    periods: list[float] = field(default_factory=list)  # Of a date's or a time's cycles, in days.
    fill: list[float] = field(default_factory=list)  # The features of a cell that is missing or unseen.
    flagged: bool = False  # Whether it has a feature of its own to mark such cells.

    def values(self, chunk: Chunk, index: int, spelling: Spelling) -> np.ndarray:
        """One number for each cell: NaN if it is missing, and for categories their index, or −1 if unseen."""
        if self.kind != "category":
            return spelling.read(chunk, index, self.kind)
        codes, cells = spelling.categories(chunk.columns[index])
        known = {category_key(category): position for position, category in enumerate(self.categories)}
        return np.array([*(known.get(category_key(cell), -1) for cell in cells), np.nan])[codes]

    def features(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features (n, width) of known cells, and which cells are not known."""
        if self.kind == "category":
            first = int(len(self.categories) == 2)  # One feature says it all.
            return values[:, None] == np.arange(first, len(self.categories)), ~(values >= 0)
        angles = [2 * np.pi * np.round(values / period % 1, 7) for period in self.periods]
        cycles = [wave(angle).round(12) for angle in angles for wave in (np.sin, np.cos)]
        return np.stack(cycles if self.kind == "time" else [values, *cycles], axis=1), np.isnan(values)

    def describe(self) -> str:
        shown = ", ".join(map(str, self.categories[:6])) + (", …" if len(self.categories) > 6 else "")
        kind = f"{len(self.categories)} categories ({shown})" if self.kind == "category" else self.kind
        return kind + (", some cells missing or rare" if self.flagged else "")


@dataclass(frozen=True)
class Schema:
    inputs: list[Column]
    targets: list[Column]
    left_out: dict[str, str]  # The reason for each name.
    names: list[str]  # All columns, in the order of the training table.
    spelling: Spelling
    delimiter: str | None = None
    marks_surprises: bool = True

    @property
    def classifies(self) -> bool:
        return any(target.kind == "category" for target in self.targets)

    @property
    def num_features(self) -> int:
        """The last feature marks surprises: a cell that is missing or unseen, in a column where none was."""
        return sum(len(column.fill) + column.flagged for column in self.inputs) + self.marks_surprises

    def describe(self) -> str:
        rows = [
            *((column.name, f"target: {column.describe()}") for column in self.targets),
            *((column.name, column.describe()) for column in self.inputs),
            *((name, f"left out: {reason}") for name, reason in self.left_out.items()),
        ]
        width = max(len(name) for name, _ in rows)
        lines = [f"Task: {'classification' if self.classifies else 'regression'}"]
        lines += [f"  {name:<{width}}  {text}" for name, text in rows]
        # Cells are users' text: none may act as a terminal's control code.
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


class Labelled(NamedTuple):
    """The rows of a chunk that have all their targets."""

    x: np.ndarray
    y: np.ndarray
    places: np.ndarray


class Encoder:
    """Applies a schema to one table, which need not be spelt or ordered like the training table."""

    def __init__(self, schema: Schema, spelling: Spelling | None = None) -> None:
        self.schema, self._given = schema, spelling or Spelling()
        self._spelling: Spelling | None = None

    def look_at(self, sample: Chunk, delimiter: str | None = None) -> "Encoder":
        """Work out the spelling. Where the sample leaves it open, the training table's holds if it is alike."""
        schema, usual = self.schema, self.schema.spelling
        if delimiter != schema.delimiter:
            usual = replace(usual, decimal=usual_decimal(delimiter))
        typed = {name_key(column.name) for column in (*schema.inputs, *schema.targets) if column.kind != "category"}
        indices = [index for index, name in enumerate(self.names(sample)) if name_key(name) in typed]
        self._spelling = resolve_spelling(self._given, sample, indices, usual)
        return self

    def inputs(self, chunk: Chunk) -> np.ndarray:
        x, surprises = np.empty((chunk.size, self.schema.num_features)), np.zeros(chunk.size, dtype=bool)
        start = 0
        for column, (_, values) in zip(self.schema.inputs, self._read(chunk, self.schema.inputs), strict=True):
            features, unknown = column.features(values)
            block, start = x[:, start : start + len(column.fill)], start + len(column.fill) + column.flagged
            block[:], block[unknown] = features, column.fill
            if column.flagged:
                x[:, start - 1] = unknown
            else:
                surprises |= unknown
        if self.schema.marks_surprises:
            x[:, -1] = surprises
        return x

    def labelled(self, chunk: Chunk) -> Labelled:
        targets = self._read(chunk, self.schema.targets)
        for column, (index, values) in zip(self.schema.targets, targets, strict=True):
            if column.kind == "category" and (values < 0).any():
                raise chunk.refuse(index, int(np.argmax(values < 0)), f"is not one of the {column.describe()}")
        y = np.stack([values for _, values in targets], axis=1)
        keep = ~np.isnan(y).any(axis=1)
        return Labelled(self.inputs(chunk)[keep], y[keep], chunk.places[keep])

    def _read(self, chunk: Chunk, columns: Sequence[Column]) -> list[tuple[int, np.ndarray]]:
        """Each column's index in the chunk, and its values."""
        if self._spelling is None:
            self.look_at(chunk)
        assert self._spelling is not None
        indices = find_columns(self.names(chunk), [column.name for column in columns])
        return [(i, column.values(chunk, i, self._spelling)) for i, column in zip(indices, columns, strict=True)]

    def names(self, chunk: Chunk) -> list[str]:
        """A table without a header has the training table's columns, with or without its targets."""
        if not chunk.is_unnamed:
            return chunk.names
        targets = [target.name for target in self.schema.targets]
        for names in (self.schema.names, [name for name in self.schema.names if name not in targets]):
            if len(names) == len(chunk.names):
                return names
        raise ValueError(
            f"the table has no header and {len(chunk.names)} columns, but the model knows {self.schema.names}"
        )


def category_key(cell: Any) -> str:
    """The labels 1, 1.0 and "1.0" are the same."""
    text = key(cell)
    text = text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text  # As our own files guard them.
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def usual_decimal(delimiter: str | None) -> str | None:
    """Files with semicolons come from places that write 1.234 for a thousand."""
    return None if delimiter == ";" else "."


def resolve_spelling(given: Spelling, sample: Chunk, columns: Sequence[int], usual: Spelling) -> Spelling:
    """A decimal point is taken on trust only where no number has a comma: 3,750 needs proof or an option."""
    proven = given.resolved_by(sample, columns, replace(usual, decimal=None))
    texts = (sample.columns[index] for index in columns if sample.columns[index].dtype == object)
    if proven.decimal or (usual.decimal == "." and any("," in str(cell) for cells in texts for cell in cells)):
        return proven
    return given.resolved_by(sample, columns, usual)
