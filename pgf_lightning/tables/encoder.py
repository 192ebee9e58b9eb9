"""Reading chunks of cells by a schema."""

from dataclasses import replace

import numpy as np

from pgf_lightning._utils.rows import row_digests
from pgf_lightning.tables.chunks import Chunk, match_columns, places_of
from pgf_lightning.tables.growth import grown
from pgf_lightning.tables.schema import Labelled, Schema, as_id, resolve_spelling, text_digest, usual_decimal
from pgf_lightning.tables.spelling import Spelling


class Encoder:
    """Applies a schema to one table, which need not be spelt or ordered like the training table."""

    def __init__(self, schema: Schema, spelling: Spelling | None = None) -> None:
        self.schema, self._given = schema, spelling or Spelling()
        self._spelling: Spelling | None = None
        self._delimiter: str | None = None

    def look_at(self, sample: Chunk, delimiter: str | None = None) -> Encoder:
        """Work out the spelling. Where the sample leaves it open, the training table's holds if it is alike."""
        schema, usual, self._delimiter = self.schema, self.schema.spelling, delimiter
        if delimiter != schema.delimiter:
            usual = replace(usual, decimal=usual_decimal(delimiter))
        places, columns = self.places(sample), (*schema.inputs, *schema.targets)
        indices = [places[column.name] for column in columns if column.kind != "category" and column.name in places]
        self._spelling = resolve_spelling(self._spelling or self._given, sample, indices, usual)
        return self

    def grow(self, chunk: Chunk) -> Encoder:
        """Take up the columns and classes that are new in a chunk which is to be learnt."""
        before = self.schema
        self.schema = grown(before, chunk._replace(names=self.names(chunk)), self._spelling_of(chunk))
        return self if self.schema is before else self.look_at(chunk, self._delimiter)

    def inputs(self, chunk: Chunk) -> np.ndarray:
        columns, spelling, names = self.schema.inputs, self._spelling_of(chunk), self.names(chunk)
        found, x = self.places(chunk), np.full((chunk.size, len(columns)), np.nan)
        places = [place for place, column in enumerate(columns) if not column.optional or column.name in found]
        for place, index in zip(
            places, places_of(found, [columns[place].name for place in places], names), strict=True
        ):
            x[:, place] = columns[place].values(chunk, index, spelling)
        return x

    def targets(self, chunk: Chunk) -> np.ndarray:
        columns = self.schema.targets
        y = np.empty((chunk.size, len(columns)))
        for place, index in enumerate(
            places_of(self.places(chunk), [column.name for column in columns], self.names(chunk))
        ):
            y[:, place] = columns[place].values(chunk, index, self._spelling_of(chunk), is_target=True)
            if columns[place].kind == "category" and (unknown := y[:, place] < 0).any():
                raise chunk.refuse(index, int(unknown.argmax()), f"is not one of the {columns[place].describe()}")
        return y

    def labelled(self, chunk: Chunk) -> Labelled:
        y = self.targets(chunk)
        keep = ~np.isnan(y).any(axis=1)
        x = self.inputs(chunk)[keep]
        # A column that came late may since have been filled in.
        identity = np.column_stack([x[:, [not column.optional for column in self.schema.inputs]], y[keep]])
        if self.schema.key is not None:
            return Labelled(x, y[keep], chunk.places[keep], self._keys(chunk.take(keep), self.schema.key))
        return Labelled(x, y[keep], chunk.places[keep], row_digests(identity))

    def places(self, chunk: Chunk) -> dict[str, int]:
        """Where the chunk has the schema's columns."""
        return match_columns(self.names(chunk), self.schema.known_names)

    def names(self, chunk: Chunk) -> list[str]:
        """A table without a header has the training table's columns, with or without its targets."""
        if not chunk.is_unnamed or {column.name for column in self.schema.inputs} <= set(chunk.names):
            return chunk.names
        targets = [target.name for target in self.schema.targets]
        for names in (self.schema.names, [name for name in self.schema.names if name not in targets]):
            if len(names) == len(chunk.names):
                return names
        raise ValueError(
            f"the table has no header and {len(chunk.names)} columns, but the model knows {self.schema.names}"
        )

    def _keys(self, chunk: Chunk, name: str) -> np.ndarray:
        (index,) = places_of(self.places(chunk), [name], self.names(chunk))
        codes, cells = self._spelling_of(chunk).categories(chunk.columns[index])
        if (codes < 0).any():
            raise chunk.refuse(index, int(codes.argmin()), "is missing, but each row needs its id")
        return np.array([text_digest(as_id(cell), 63) for cell in cells], np.int64)[codes]

    def _spelling_of(self, chunk: Chunk) -> Spelling:
        spelling = self._spelling or self.look_at(chunk)._spelling  # noqa: SLF001
        assert spelling is not None
        return spelling
