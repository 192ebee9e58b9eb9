"""Predictions as CSV. No text in the file opens as a formula in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pgf_lightning._utils.files import atomic_write
from pgf_lightning.distributions import BernoulliPrediction, ClassPrediction, Prediction
from pgf_lightning.tables.chunks import Chunk, name_key
from pgf_lightning.tables.schema import Column

_FORMULA = re.compile(r"(?![+-][\d.,]+([eE][+-]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def prediction_columns(prediction: Prediction, targets: list[Column], level: float) -> dict[str, np.ndarray]:
    """For each target its mean, standard deviation and interval, or its label and probabilities."""
    columns, size = {}, prediction.batch_shape[0]
    if isinstance(prediction, ClassPrediction):
        probs = prediction.probs.cpu().numpy()
        probs = np.stack([1 - probs, probs], axis=-1) if isinstance(prediction, BernoulliPrediction) else probs
        for target, table in zip(targets, probs.reshape(size, len(targets), -1).swapaxes(0, 1), strict=True):
            labels = target.categories or list(range(table.shape[1]))
            columns[f"{target.name}_label"] = np.array(labels, dtype=object)[table.argmax(1)]
            columns |= {f"{target.name}_prob_{label}": table[:, index] for index, label in enumerate(labels)}
            if len(labels) > 2 and all(str(label).removesuffix(".0").isdecimal() for label in labels):  # Maybe a count.
                columns[f"{target.name}_mean"] = table @ np.array(labels, float)
        return columns
    lower, upper = prediction.interval(level)
    parts = {"mean": prediction.mean, "std": prediction.stddev, "lower": lower, "upper": upper}
    for index, target in enumerate(targets):
        columns |= {
            f"{target.name}_{name}": part.reshape(size, -1)[:, index].cpu().numpy() for name, part in parts.items()
        }
    return columns


def write_csv(path: Path, parts: Iterable[tuple[Chunk, Mapping[str, np.ndarray]]]) -> int:
    """Write each chunk's own cells with the added columns beside them, all or nothing. Returns the row count."""
    count = 0
    with atomic_write(path) as file:
        for chunk, added in parts:
            text = io.StringIO()
            writer = csv.writer(text)
            if not count:
                if clash := {name_key(name) for name in chunk.names} & {name_key(name) for name in added}:
                    names = [name for name in chunk.names if name_key(name) in clash]
                    raise ValueError(f"the table already has the columns {names}. Rename or remove them")
                writer.writerow(map(_inert, [*chunk.names, *added]))
            writer.writerows(zip(*map(_cells, [*chunk.columns, *added.values()]), strict=True))
            file.write(text.getvalue().encode())
            count += chunk.size
    return count


def _cells(column: np.ndarray) -> list[Any]:
    missing = pd.isna(column)
    if column.dtype.kind in "fiu" and not missing.any():
        return column.tolist()
    return list(map(_inert, np.where(missing, "", pd.Series(column).to_numpy(object))))


def _inert(cell: Any) -> Any:
    text = str(cell)
    return "'" + text if _FORMULA.match(text) else text
