"""Deciding what each column is, from a sample of the rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from pgf_lightning.model.features import is_identifier
from pgf_lightning.tables.chunks import Chunk, key, listed, match_columns, name_key
from pgf_lightning.tables.schema import Column, Schema, category_key, resolve_spelling, usual_decimal
from pgf_lightning.tables.spelling import Spelling

MAX_CLASSES = 100
_SAMPLE_ROWS = 20_000
_VOTING_CELLS = 2_000
_NAMELESS = re.compile(r"(unnamed: \d+)?")
_MEASUREMENT = re.compile(r"[+-]?\d[\d.,]* ?[^\d\s.,].{0,7}")

Name = str | int


@dataclass(frozen=True)
class Hints:
    """What the user has said about the columns. `targets=None` means the last one."""

    targets: Sequence[Name] | None = None
    task: str | None = None
    categorical: Sequence[Name] = ()
    numeric: Sequence[Name] = ()
    ignore: Sequence[Name] = ()
    key: Name | None = None

    @classmethod
    def of(cls, target: Any, task: str | None, categorical: Any, numeric: Any, ignore: Any, key: Name | None) -> Hints:
        """Each but the key may be one name, several or None."""
        return cls(listed(target) or None, task, listed(categorical), listed(numeric), listed(ignore), key)

    def with_task(self, task: str | None) -> Hints:
        """The task that a model's likelihood implies."""
        if task and self.task and task != self.task:
            raise ValueError(f"the task is {self.task}, but the model's likelihood is for {task}")
        return replace(self, task=self.task or task)

    def check_targets(self, sample: Chunk, schema: Schema) -> None:
        """Raise if these hints name other targets, or another id, than a trained model has."""
        known = [target.name for target in schema.targets]
        named = [sample.names[_find(sample, name)] for name in self.targets or ()]
        places = match_columns(sample.names, schema.known_names)
        if named and named != [sample.names[places[name]] if name in places else name for name in known]:
            raise ValueError(f"the model was trained to predict {known}, not {named}")
        if self.key is not None and name_key(sample.names[_find(sample, self.key)]) != name_key(schema.key):
            raise ValueError(
                f"the id is set by a model's first fit, and this one's is {schema.key!r}, not {self.key!r}"
            )


def sample_rows(chunks: Iterable[Chunk]) -> Chunk:
    """A bounded sample, evenly spread, with a row for every value of the columns that have few."""
    parts: list[Chunk] = []
    marks: list[np.ndarray] = []  # For each kept row: its position, or 0 if it is kept for a new value.
    seen: dict[int, set[Any]] = {}
    stride, total = 1, 0
    for chunk in chunks:
        mark = np.arange(total, total + chunk.size)
        for index, cells in enumerate(chunk.columns):
            if len(known := seen.setdefault(index, set())) <= MAX_CLASSES:
                for row, cell in pd.Series(cells, dtype=cells.dtype).drop_duplicates()[: MAX_CLASSES + 1].items():
                    if str(cell) not in known:
                        known.add(str(cell))
                        mark[row] = 0
        total += chunk.size
        parts.append(chunk)
        marks.append(mark)
        while total > stride * _SAMPLE_ROWS:
            stride *= 2
        keep = [mark % stride == 0 for mark in marks]
        parts = [Chunk.join([part.take(rows) for part, rows in zip(parts, keep, strict=True)])]
        marks = [np.concatenate([mark[rows] for mark, rows in zip(marks, keep, strict=True)])]
    return parts[0]


def infer_schema(
    sample: Chunk, hints: Hints, given: Spelling, delimiter: str | None = None, is_start: bool = False
) -> Schema:
    """If the sample `is_start` of a stream, it decides only the targets. Inputs get their kinds as they come."""
    categorical, numeric, ignored = (
        {_find(sample, name) for name in names} for names in (hints.categorical, hints.numeric, hints.ignore)
    )
    key_name = None if hints.key is None else sample.names[_find(sample, hints.key)]
    ignored |= set() if key_name is None else {sample.names.index(key_name)}
    kinds = {
        index: "category" if index in categorical else "number" if index in numeric else kind_of(sample, index, given)
        for index in range(len(sample.names))
        if index not in ignored
    }
    filled = [index for index, kind in kinds.items() if kind != "empty"]
    targets = filled[-1:] if hints.targets is None else [_find(sample, name) for name in hints.targets]
    if len(set(targets) - ignored) != len(targets):
        raise ValueError("a target is named twice, or is also ignored or the id")
    # Numbers that a DataFrame calls categories are codes.
    codes = {at for at in filled if sample.names[at] in sample.categorical and kinds[at] == "number"} - numeric
    categorical |= codes - set(targets)
    kinds |= dict.fromkeys(categorical & kinds.keys(), "category")
    typed = [index for index in filled if kinds[index] in ("number", "date")]
    spelling = resolve_spelling(given, sample, typed, Spelling(usual_decimal(delimiter)))

    inputs, left_out = (
        [],
        {sample.names[index]: "the id" if sample.names[index] == key_name else "ignored" for index in sorted(ignored)},
    )
    for index in (index for index in kinds if index not in targets):
        insist = index in categorical | numeric
        if is_start and not insist:
            inputs.append(Column(sample.names[index], "empty", optional=kinds[index] == "empty"))
            continue
        column = _input(sample, index, kinds[index], spelling, insist)
        if isinstance(column, Column):
            inputs.append(column)
        else:
            left_out[sample.names[index]] = column
    if not inputs or (not is_start and all(column.kind == "empty" for column in inputs)):
        raise ValueError(
            f"the table has no column to predict from. Its columns are {sample.names}, and left out: {left_out}"
        )
    columns = [_target(sample, index, kinds[index], spelling, hints.task, alone=len(targets) == 1) for index in targets]
    if len(columns) > 1 and {len(column.categories) for column in columns} not in ({0}, {2}):
        raise ValueError("several targets must all be numbers, or all have two classes")
    return Schema(inputs, columns, left_out, sample.names, spelling, delimiter, key_name)


def _find(sample: Chunk, name: Name) -> int:
    """A column by its name, or else by its position from 0."""
    if found := match_columns(sample.names, [str(name)]):
        return found[str(name)]
    if re.fullmatch(r"-?\d+", str(name)) and -len(sample.names) <= int(name) < len(sample.names):
        return int(name) % len(sample.names)
    close = get_close_matches(str(name), sample.names, 1)
    raise ValueError(
        f"there is no column {name!r}. " + (f"Did you mean {close[0]!r}?" if close else f"There are {sample.names}")
    )


def kind_of(sample: Chunk, index: int, spelling: Spelling) -> str:
    """Most cells decide. A stray cell among numbers is refused later: it never makes them categories."""
    cells = sample.columns[index]
    if cells.dtype != object:
        return "empty" if pd.isna(cells).all() else "date" if cells.dtype.kind == "M" else "number"
    codes, distinct = spelling.categories(cells[:: len(cells) // _VOTING_CELLS + 1])
    if not distinct:
        codes, distinct = spelling.categories(cells)
    votes: Counter[str | None] = Counter()
    for cell, count in zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
        votes[spelling.kind_of(cell)] += count
    text, _ = votes.pop("text", 0), votes.pop(None, 0)
    if votes and votes.most_common(1)[0][1] >= text:
        return str(votes.most_common(1)[0][0])
    return "category" if distinct else "empty"


def is_nameless(name: str) -> bool:
    """As the row numbers are that pandas and R write."""
    return bool(_NAMELESS.fullmatch(key(name)))


def refuse_units(sample: Chunk, index: int, spelling: Spelling) -> None:
    """Cells such as "12 kg" would pass for categories."""
    codes, cells = spelling.categories(sample.columns[index])
    if len(cells) > 20 and sum(bool(_MEASUREMENT.fullmatch(key(cell))) for cell in cells) > 0.9 * len(cells):
        advice = "Remove the units, or list the column in categorical or ignore"
        raise sample.refuse(index, int(np.argmax(codes >= 0)), f"is a number with a unit. {advice}")


def spelt(cell: Any) -> Any:
    """As a plain value."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return cell if isinstance(cell, int | float) else str(cell).strip()


def _input(sample: Chunk, index: int, kind: str, spelling: Spelling, insist: bool) -> Column | str:
    """The column, or the reason to leave it out."""
    column = Column(sample.names[index], kind, optional=kind == "empty")
    if kind == "category":
        counts = _count_categories(sample, index, spelling)
        if not insist:
            refuse_units(sample, index, spelling)
            if is_identifier(len(counts), sum(count for _, count in counts)):
                return "an identifier or free text"
        return replace(column, categories=[cell for cell, _ in counts])
    values = column.values(sample, index, spelling)
    if kind == "number" and not insist and is_nameless(column.name):
        return "row numbers" if len(np.unique(values)) == len(values) > 20 and (values % 1 == 0).all() else column
    return column


def _target(sample: Chunk, index: int, kind: str, spelling: Spelling, task: str | None, alone: bool) -> Column:
    name = sample.names[index]
    if kind in ("empty", "date", "time"):
        raise ValueError(
            f"the target {name!r} must hold numbers or labels, but it is {'empty' if kind == 'empty' else 'a ' + kind}"
        )
    if task == "regression":
        return Column(name, "number")
    if kind == "number" and task is None:
        values = spelling.read(sample, index, kind)
        distinct = np.unique(values[~np.isnan(values)])
        codes = 2 <= len(distinct) <= (10 if alone else 2) and distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
        if not ((codes or distinct.tolist() == [-1, 1]) and len(values) >= 3 * len(distinct)):
            return Column(name, "number")
    labels = [cell for cell, _ in _count_categories(sample, index, spelling)]
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise ValueError(f"classification needs 2 to {MAX_CLASSES} classes, but the target {name!r} has {len(labels)}")
    return Column(name, "category", labels)


def _count_categories(sample: Chunk, index: int, spelling: Spelling) -> list[tuple[Any, int]]:
    """Each category as it was first spelt, with its count, in an order that no spelling changes."""
    codes, cells = spelling.categories(sample.columns[index])
    labels: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for cell, count in zip(cells, np.bincount(codes + 1)[1:].tolist(), strict=True):
        labels.setdefault(category_key(cell), spelt(cell))
        counts[category_key(cell)] += count
    return [
        (labels[name], counts[name]) for name in sorted(labels, key=lambda name: (len(name) * name.isdigit(), name))
    ]


def numeric_schema(names: list[str], num_inputs: int, num_targets: int) -> Schema:
    """For a model that was trained on arrays: its inputs in order, then its targets if they are there."""
    if len(names) not in (num_inputs, num_inputs + num_targets):
        raise ValueError(
            f"the model was trained on arrays, so the table needs its {num_inputs} inputs in order, "
            f"and then its {num_targets} targets or nothing. It has {len(names)} columns"
        )
    targets = names[num_inputs:] or [f"y{index}" if num_targets > 1 else "y" for index in range(num_targets)]
    inputs = [Column(name, "number") for name in names[:num_inputs]]
    return Schema(inputs, [Column(name, "number") for name in targets], {}, names, Spelling(), is_array=True)
