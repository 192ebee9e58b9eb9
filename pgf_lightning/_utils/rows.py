"""Turning what users pass into checked float64 rows."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgf_lightning._utils.order import mix

_LARGEST = 1e100  # Squares of larger values would overflow in the filter.
_DIGESTED_ROWS = 4096
_FEW_VALUES = 32  # Python goes through these faster than torch starts a reduction.


class Rows(NamedTuple):
    """Inputs (n, ...) and targets (n, T)."""

    x: Tensor
    y: Tensor

    @property
    def size(self) -> int:
        return self.x.shape[0]

    def take(self, index: np.ndarray) -> Rows:
        rows = torch.from_numpy(index).to(self.x.device)
        return Rows(self.x.index_select(0, rows), self.y.index_select(0, rows.to(self.y.device)))

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        """As a copy."""
        return cls(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))

    def part(self, start: int, stop: int | None = None) -> Rows:
        return (
            self if not start and (stop is None or stop >= self.size) else Rows(self.x[start:stop], self.y[start:stop])
        )

    def without(self, marked: Tensor) -> Rows:
        return Rows(self.x[~marked], self.y[~marked]) if marked.any() else self

    def digest(self) -> int:
        """A positive 63-bit fingerprint of the values."""
        parts = (self.part(start, start + _DIGESTED_ROWS) for start in range(0, self.size, _DIGESTED_ROWS))
        return fingerprint((x.flatten(1).cpu().numpy(), y.cpu().numpy()) for x, y in parts)


def fingerprint(blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """The same for the same rows of x and y, however they are cut into blocks."""
    digest = hashlib.sha256()
    for x, y in blocks:
        digest.update(np.column_stack([x, y]).tobytes())
    return int.from_bytes(digest.digest()[:8]) >> 1 | 1


def row_digests(values: np.ndarray) -> np.ndarray:
    """A 63-bit fingerprint of each row of numbers. It ignores the last digits, which a spreadsheet may round."""
    bits = (np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64) + np.uint64(2**11)) >> np.uint64(12)
    salts = mix(np.arange(1, values.shape[1] + 1, dtype=np.uint64))
    return (mix(bits + salts).sum(1) >> np.uint64(1)).astype(np.int64)


def as_tensor(values: Any, name: str) -> Tensor:
    """A float64 tensor from a tensor, an array, a DataFrame or nested lists."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            values = torch.from_numpy(np.array(array, None if array.dtype.kind == "c" else np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if values.dtype is torch.float64 and not values.requires_grad:
        return values
    if values.is_complex():
        raise ValueError(f"{name} must hold real numbers, not complex ones")
    values = values.cpu() if values.is_mps else values  # Apple's GPUs have no float64.
    return (values.detach() if values.requires_grad else values).double()


def as_inputs(x: Any, shape: torch.Size | None = None, gaps: bool = False) -> Tensor:
    """Inputs as (n, ...). A vector is n rows of one input. `shape` is that of a row. With `gaps`, NaN is allowed."""
    return _as_rows(x, "x", shape, gaps)


def as_rows(
    x: Any, y: Any, x_shape: torch.Size | None = None, y_shape: torch.Size | None = None, gaps: bool = False
) -> Rows:
    """Inputs as (n, ...) and targets as (n, T)."""
    x, y = _as_rows(x, "x", x_shape, gaps), _as_rows(y, "y", y_shape)
    if y.ndim > 2:
        raise ValueError(f"y must have shape (n,) or (n, targets), not {tuple(y.shape)}")
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"x has {len(x)} rows but y has {len(y)}")
    return Rows(x, y)


def refuse_values(values: Tensor, wrong: Tensor, name: str, rule: str) -> None:
    """Raise for the first of `values` that is `wrong`, saying where it is and which rule it breaks."""
    if wrong.any():
        row, column = wrong.flatten(1).nonzero()[0].tolist()
        place = f"row {row}" if values[0].numel() == 1 else f"row {row}, column {column}"
        raise ValueError(f"{name} holds {values[row].flatten()[column].item():g} in {place}, but {rule}")


def _is_within(values: Tensor, limit: float) -> bool:
    """Whether all lie within ±limit, and none is NaN."""
    if values.numel() <= _FEW_VALUES:
        return all(-limit <= value <= limit for value in values.flatten().tolist())
    return torch.linalg.vector_norm(values, torch.inf).item() <= limit


def _as_rows(values: Any, name: str, shape: torch.Size | None, gaps: bool = False) -> Tensor:
    given = as_tensor(values, name)
    rows = given.unsqueeze(1) if given.ndim == 1 else given
    if rows.ndim == 0 or 0 in rows.shape[1:] or (shape is not None and rows.shape[1:] != shape):
        expected = ", ".join(map(str, shape or ["columns"]))
        raise ValueError(f"{name} must have shape (n, {expected}) for n rows, not {tuple(given.shape)}")
    if not _is_within(rows, _LARGEST):
        wrong = rows.abs() > _LARGEST if gaps else ~(rows.abs() <= _LARGEST)
        refuse_values(rows, wrong, name, f"values must be finite and within ±{_LARGEST:g}")
    return rows
