"""Users' tables: from cells as people save them to rows of numbers, and predictions back out.

Every cell is read as it stands, and the columns are typed in one shared pass. Readers that guess types by
themselves misread about a third of real files without a word.
"""

from pgf_lightning.tables.chunks import Chunk, frame_chunk
from pgf_lightning.tables.inference import Hints, infer_schema, numeric_schema, sample_rows
from pgf_lightning.tables.reading import Table, open_table
from pgf_lightning.tables.schema import Encoder, Schema
from pgf_lightning.tables.spelling import Spelling

__all__ = [
    "Chunk",
    "Encoder",
    "Hints",
    "Schema",
    "Spelling",
    "Table",
    "frame_chunk",
    "infer_schema",
    "numeric_schema",
    "open_table",
    "sample_rows",
]
