"""What each column is, and how its cells become numbers.

A schema holds plain values only, so that a checkpoint can store it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from pgf_lightning.model.features import Kind
from pgf_lightning.tables.chunks import Chunk, key
from pgf_lightning.tables.spelling import Spelling


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # number, category, date, time, or empty so far.
    categories: list[Any] = field(default_factory=list)  # As first spelt: a target's classes, or some to show.
    optional: bool = False  # Whether a table may lack it, as the first one did, or had no cell in it.
    votes: list[int] | None = None  # Of categories that were taken on trust: how many cells were words, and numbers.

    def values(self, chunk: Chunk, index: int, spelling: Spelling, is_target: bool = False) -> np.ndarray:
        """One number for each cell, and NaN if it is missing. A class has its index, or −1 if it is unknown."""
        if self.kind == "empty":
            return np.full(chunk.size, np.nan)
        if self.kind != "category":
            return spelling.read(chunk, index, self.kind)
        codes, cells = spelling.categories(chunk.columns[index])
        if not is_target:
            return np.array([*map(category_code, cells), np.nan])[codes]
        known = {category_key(category): position for position, category in enumerate(self.categories)}
        return np.array([*(known.get(category_key(cell), -1) for cell in cells), np.nan])[codes]

    def describe(self) -> str:
        shown = ", ".join(map(str, self.categories[:6])) + (", …" if len(self.categories) > 6 else "")
        if self.kind == "category":
            return f"{len(self.categories)} categories ({shown})" if self.categories else "categories"
        return "empty so far" if self.kind == "empty" else self.kind


@dataclass(frozen=True)
class Schema:
    inputs: list[Column]
    targets: list[Column]
    left_out: dict[str, str]  # The reason for each name.
    names: list[str]  # All columns, in the order of the training table.
    spelling: Spelling
    delimiter: str | None = None
    key: str | None = None  # The column that tells rows apart.
    is_array: bool = False  # Whether the model knows nothing of columns, and takes the cells as its inputs.

    @property
    def classifies(self) -> bool:
        return any(target.kind == "category" for target in self.targets)

    @property
    def known_names(self) -> list[str]:
        return [*(column.name for column in (*self.inputs, *self.targets)), *self.left_out]

    @property
    def kinds(self) -> tuple[Kind, ...] | None:
        """As the model takes them."""
        kinds = (column.kind if column.votes is None else "text" for column in self.inputs)
        return None if self.is_array else cast(tuple[Kind, ...], tuple(kinds))

    def extends(self, other: Schema) -> bool:
        """Whether the numbers that it gives for the other's columns and classes are the other's."""
        if len(self.inputs) < len(other.inputs) or len(self.targets) != len(other.targets):
            return False
        inputs, targets = zip(self.inputs, other.inputs, strict=False), zip(self.targets, other.targets, strict=True)
        return all(own.name == old.name and old.kind in (own.kind, "empty") for own, old in inputs) and all(
            own.name == old.name and own.categories[: len(old.categories)] == old.categories for own, old in targets
        )

    def describe(self) -> str:
        return _table(f"Task: {'classification' if self.classifies else 'regression'}", self.descriptions)

    def describe_since(self, earlier: Schema) -> str:
        """What is new, if anything."""
        news = dict(item for item in self.descriptions.items() if item not in earlier.descriptions.items())
        return _table("New:", news) if news else ""

    @property
    def descriptions(self) -> dict[str, str]:
        return {
            **{column.name: f"target: {column.describe()}" for column in self.targets},
            **{column.name: column.describe() for column in self.inputs},
            **{name: f"left out: {reason}" for name, reason in self.left_out.items()},
        }


class Labelled(NamedTuple):
    """The rows of a chunk that have all their targets."""

    x: np.ndarray
    y: np.ndarray
    places: np.ndarray
    digests: np.ndarray  # By which a row is known when it comes again.


def _table(title: str, descriptions: dict[str, str]) -> str:
    width = max(map(len, descriptions))
    lines = [title, *(f"  {name:<{width}}  {text}" for name, text in descriptions.items())]
    # Cells are users' text: none may act as a terminal's control code.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def category_key(cell: Any) -> str:
    """The labels 1, 1.0 and "1.0" are the same, and so are "Oslo" and "Oslo."."""
    text = key(cell)
    text = text.removesuffix(".") if text[-2:-1].isalpha() else text
    text = text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text  # As our own files guard them.
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def category_code(cell: Any) -> float:
    """A number that stands for the category in every table, so that no list of them is needed."""
    return float(text_digest(category_key(cell), 40))


def as_id(cell: Any) -> str:
    """Unlike categories, ids can differ in their letter case alone."""
    text = str(cell).strip()
    return category_key(text) if text.endswith(".0") else text


def text_digest(text: str, bits: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) >> 64 - bits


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
