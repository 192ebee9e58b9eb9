"""The commands that take a checkpoint and a table, and need no Trainer."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from filelock import FileLock

from pgf_lightning.checkpoints.reading import read_checkpoint
from pgf_lightning.tables import updating
from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.inference import numeric_schema
from pgf_lightning.tables.reading import Table, open_table
from pgf_lightning.tables.spelling import Spelling
from pgf_lightning.tables.spool import Spool
from pgf_lightning.tables.unseen import UnseenCategories
from pgf_lightning.tables.writing import prediction_columns, write_csv
from pgf_lightning.training.progressive_net import ProgressiveNet


def run(arguments: argparse.Namespace, others: list[str]) -> None:
    command = arguments.command
    if arguments.path and others and not (len(others) == 2 and Path(others[1]).name == "table.yaml"):
        raise ValueError(f"{command} takes its settings from the checkpoint, and does not know {others[0]}")
    if arguments.output and arguments.path and _same_file(arguments.output, arguments.path):
        raise ValueError("--output would overwrite the table")
    if command != "update" and _same_file(arguments.output, arguments.ckpt_path):
        raise ValueError("--output would overwrite the checkpoint")
    if command == "predict":
        return _predict(arguments, others)
    return _query(arguments) if command == "query" else _update(arguments)


def _predict(arguments: argparse.Namespace, others: list[str]) -> None:
    model = _load(arguments)
    rows = None if arguments.path else _test_rows(model, [*others, "--ckpt_path", str(arguments.ckpt_path)])
    encoder, chunks = _open(model, arguments, rows)

    unseen = UnseenCategories(encoder, model.learner.current.encoding.features)

    def predicted(chunk: Chunk) -> tuple[Chunk, dict[str, np.ndarray]]:
        cells = torch.from_numpy(encoder.inputs(chunk))
        unseen.add(chunk, cells)
        return chunk, prediction_columns(model.predict(cells), encoder.schema.targets, arguments.level)

    print(f"Wrote {write_csv(arguments.output, map(predicted, chunks)):,} predictions to {arguments.output}")
    unseen.warn()


def _query(arguments: argparse.Namespace) -> None:
    if arguments.output.exists():
        raise ValueError(f"{arguments.output} exists, and may hold labels. Remove it, or pass another --output")
    model = _load(arguments)
    encoder, chunks = _open(model, arguments)
    pool = Chunk.join(list(chunks))
    pool = pool._replace(names=encoder.names(pool))
    targets = [target.name for target in encoder.schema.targets]
    lacking = [name for name in targets if name not in encoder.places(pool)]
    if not lacking:
        pool = pool.take(~np.isin(pool.places, encoder.labelled(pool).places))
    if not pool.size:
        raise ValueError(f"every row of {arguments.path} has its label already")
    picks = model.query(torch.from_numpy(encoder.inputs(pool)), min(arguments.n, pool.size), method=arguments.method)
    blanks = {name: np.full(len(picks), "", dtype=object) for name in lacking}
    write_csv(arguments.output, [(pool.take(picks.numpy()), blanks)])
    print(f"Wrote {len(picks)} rows to {arguments.output}. Fill in their labels, and pass the file to `pgf update`.")


def _update(arguments: argparse.Namespace) -> None:
    output = arguments.output or arguments.ckpt_path
    read_checkpoint(arguments.ckpt_path)  # Before leaving a lock file beside a wrong path.
    with FileLock(f"{output.resolve()}.lock"):  # Or one of two updates at once would be lost.
        model = _load(arguments)
        encoder, chunks = _open(model, arguments)
        before, spool = encoder.schema, Spool.of(encoder, chunks, grows=True).with_rows()
        model.tables, size = updating.absorb(
            model.learner, model.tables, encoder.schema, spool, not arguments.again, bool(arguments.shuffle)
        )
        if not size:
            raise ValueError(f"the model has already absorbed {arguments.path}. Pass --again to count its rows twice")
        model.save(output)
    if news := encoder.schema.describe_since(before):
        print(news)
    counts = {"had been absorbed before": spool.size - size, "had no target": spool.unlabelled}
    notes = "".join(f"; {count:,} {note}" for note, count in counts.items() if count)
    print(f"Absorbed {size:,} rows{notes}. {output} has now seen {model.rows_seen:,}.")


def _load(arguments: argparse.Namespace) -> ProgressiveNet:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none")
    device = "cuda" if arguments.device != "cpu" and torch.cuda.is_available() else "cpu"
    read_checkpoint(arguments.ckpt_path)
    return ProgressiveNet.load_from_checkpoint(arguments.ckpt_path, device)


def _open(model: ProgressiveNet, arguments: argparse.Namespace, rows: Any = None) -> tuple[Encoder, Iterator[Chunk]]:
    table = Table(rows or arguments.path, arguments.encoding, arguments.delimiter, arguments.sheet)
    widths = [shape.numel() for shape in model.learner.current.encoding.shapes]
    spelling = Spelling.of(arguments.decimal, arguments.dayfirst, yaml.safe_load(arguments.na_values or ""))
    return open_table(table, lambda first: model.tables.schema or numeric_schema(first.names, *widths), spelling)


def _test_rows(model: ProgressiveNet, options: list[str]) -> Iterator[pd.DataFrame]:
    if model.tables.schema or len(options) == 2:
        raise ValueError("predict needs --data.path")
    from pgf_lightning.cli.trainer_commands import Command

    for x, y in Command("test", options).datamodule.predict_dataloader():
        sizes = {"x": x.shape[1], "y": y.shape[1]}
        names = [f"{letter}{i}" if size > 1 else letter for letter, size in sizes.items() for i in range(size)]
        yield pd.DataFrame(torch.cat([x, y], dim=1).numpy(), columns=names)


def _same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
