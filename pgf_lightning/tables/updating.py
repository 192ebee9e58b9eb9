"""Teaching a model a further table."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgf_lightning.model import driver
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.stream import RowStream
from pgf_lightning.tables.known import KnownTables
from pgf_lightning.tables.reading import Table, open_table
from pgf_lightning.tables.schema import Schema
from pgf_lightning.tables.spool import Selection, Spool


class Outcome(NamedTuple):
    tables: KnownTables
    absorbed: int


def update_with_frame(learner: Learner, tables: KnownTables, table: Any, y: Any) -> KnownTables:
    """A caller passes the rows that are meant, so only an id can show that one is not new."""
    schema = tables.schema
    assert schema is not None
    if y is not None:
        raise ValueError(
            f"this model was trained on a table. Pass one that holds {schema.targets[0].name!r} too, without y"
        )
    encoder, chunks = open_table(Table(table), lambda _: schema)
    spool = Spool.of(encoder, chunks, grows=True)
    return absorb(learner, tables, encoder.schema, spool, skips_known=schema.key is not None).tables


def absorb(
    learner: Learner, tables: KnownTables, schema: Schema, spool: Spool, skips_known: bool, shuffle: bool = False
) -> Outcome:
    """The spool's rows: all of them, or none."""
    seen, places = learner.counters.rows, None
    learnt_at = np.full(spool.size, seen)
    if skips_known:
        places = tables.ledger.find(spool.digests, schema.key is not None)
        learnt_at = tables.ledger.learnt_at(places)
        learnt_at[: _earlier_prefix(tables, spool)] = 0
    rows = spool.select((learnt_at >= seen) & spool.is_first_with_key)
    stream = RowStream(rows, shuffle, learner.settings.seed, rows.name)
    with learner.all_or_nothing():
        if schema.kinds:
            learner.declare(schema.kinds)
        driver.update(learner, stream.blocks(0), stream.name_position)
    ledger = tables.ledger.entered(
        spool.digests, np.minimum(learnt_at, max(learner.counters.rows - 1, 0)), seen, places
    )
    tables = replace(tables, schema=tables.schema and schema, ledger=ledger)
    return Outcome(tables, rows.size)


def _earlier_prefix(tables: KnownTables, spool: Spool) -> int:
    """How many of the first rows make up a table that the model had absorbed when it was stored in format 1."""
    fingerprints, features = tables.earlier or ([], None)
    for size in sorted({size for size, _ in fingerprints if size <= spool.size}, reverse=True):
        if (size, Selection(spool, np.arange(size)).fingerprint(features)) in fingerprints:
            return size
    return 0
