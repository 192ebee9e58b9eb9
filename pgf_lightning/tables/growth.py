"""What later rows add to a schema: columns, the kinds of empty ones, and classes."""

from dataclasses import replace

import numpy as np

from pgf_lightning.tables.chunks import Chunk, match_columns, name_key
from pgf_lightning.tables.inference import MAX_CLASSES, is_nameless, kind_of, refuse_units, spelt
from pgf_lightning.tables.schema import Column, Schema, category_key
from pgf_lightning.tables.spelling import Spelling

_LEAST_VOTES, _ENOUGH_VOTES = 16, 128
_PREDICTED = ("mean", "std", "lower", "upper", "label")


def grown(schema: Schema, chunk: Chunk, spelling: Spelling) -> Schema:
    """The same object if nothing is new. Whatever is new comes last, in the order of its first cell."""
    if schema.is_array:
        return schema
    places = match_columns(chunk.names, schema.known_names)
    inputs = [_typed(column, chunk, places.get(column.name), spelling) for column in schema.inputs]
    firsts = {index: _first_cell(chunk, index, spelling) for index in _new_columns(schema, chunk, set(places.values()))}
    for index in sorted((index for index in firsts if firsts[index] < chunk.size), key=firsts.__getitem__):
        inputs.append(_typed(Column(chunk.names[index], "empty", optional=True), chunk, index, spelling))
    targets = schema.targets
    if len(targets) == 1 and schema.classifies and (place := places.get(targets[0].name)) is not None:
        targets = [_with_new_classes(targets[0], chunk, place, spelling)]
    return (
        schema
        if (inputs, targets) == (schema.inputs, schema.targets)
        else replace(schema, inputs=inputs, targets=targets)
    )


def _new_columns(schema: Schema, chunk: Chunk, known: set[int]) -> list[int]:
    """But no row numbers, and none of the columns that `pgf predict` writes."""
    new = [index for index in range(len(chunk.names)) if index not in known]
    targets = [name_key(target.name) for target in schema.targets] if new else []
    written, probabilities = (
        {target + end for target in targets for end in _PREDICTED},
        tuple(f"{t}prob" for t in targets),
    )
    return [
        index
        for index in new
        if not ((name := name_key(chunk.names[index])) in written or name.startswith(probabilities))
        and not is_nameless(chunk.names[index])
    ]


def _first_cell(chunk: Chunk, index: int, spelling: Spelling) -> int:
    return int(np.append(spelling.categories(chunk.columns[index])[0] >= 0, True).argmax())


def _typed(column: Column, chunk: Chunk, index: int | None, spelling: Spelling) -> Column:
    """A column's first cells give its kind. If those were words, the next ones must bear that out."""
    if index is None:
        return column
    if column.kind == "empty":
        kind = kind_of(chunk, index, spelling)
        column = replace(column, kind=kind, votes=[0, 0] if kind == "category" else None)
    if column.votes is None or sum(column.votes) >= _ENOUGH_VOTES:
        return column
    refuse_units(chunk, index, spelling)
    codes, cells = spelling.categories(chunk.columns[index])
    rows = np.flatnonzero(codes >= 0)[: _ENOUGH_VOTES - sum(column.votes)].tolist()
    others = [row for row in rows if spelling.kind_of(cells[codes[row]]) not in ("text", None)]
    votes = [column.votes[0] + len(rows) - len(others), column.votes[1] + len(others)]
    if others and sum(votes) >= _LEAST_VOTES and votes[1] > votes[0]:
        advice = "List the word in na_values, or the column in categorical"
        raise chunk.refuse(index, others[-1], f"is like most cells, but the column began with a word. {advice}")
    return replace(column, votes=votes)


def _with_new_classes(target: Column, chunk: Chunk, index: int, spelling: Spelling) -> Column:
    labels = {category_key(label): label for label in target.categories}
    are_whole = all(name.lstrip("-").isdigit() for name in labels)
    for cell in spelling.categories(chunk.columns[index])[1]:
        # Among whole numbers, anything else is a mistake. It stays unknown, and so is refused.
        if len(labels) < MAX_CLASSES and (category_key(cell).lstrip("-").isdigit() or not are_whole):
            labels.setdefault(category_key(cell), spelt(cell))
    return replace(target, categories=list(labels.values()))
