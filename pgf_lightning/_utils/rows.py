"""Turning what users pass into checked float64 rows."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_LARGEST = 1e100  # Squares of larger values would overflow in the filter.
_FEW_VALUES = 32  # Python goes through these faster than torch starts a reduction.


class Rows(NamedTuple):
    """Inputs (n, ...) and targets (n, T)."""

    x: Tensor
    y: Tensor

    @property
    def size(self) -> int:
        return self.x.shape[0]

    def take(self, index: np.ndarray) -> "Rows":
        rows = torch.from_numpy(index).to(self.x.device)
        return Rows(self.x.index_select(0, rows), self.y.index_select(0, rows.to(self.y.device)))

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        """As a copy."""
        return cls(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))

    def part(self, start: int, stop: int | None = None) -> "Rows":
        return (
            self if not start and (stop is None or stop >= self.size) else Rows(self.x[start:stop], self.y[start:stop])
        )

    def digest(self) -> int:
        """A positive 63-bit fingerprint of the values."""
        return fingerprint([(self.x.flatten(1).cpu().numpy(), self.y.cpu().numpy())])

    def digests(self) -> list[int]:
        """The `digest` of each row by itself."""
        return [
            _shortened(hashlib.sha256(row).digest()) for row in torch.cat([self.x.flatten(1), self.y], 1).cpu().numpy()
        ]


def fingerprint(blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """The same for the same rows of x and y, however they are cut into blocks."""
    digest = hashlib.sha256()
    for x, y in blocks:
        digest.update(np.column_stack([x, y]).tobytes())
    return _shortened(digest.digest())


def _shortened(digest: bytes) -> int:
    return int.from_bytes(digest[:8]) >> 1 | 1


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


def as_inputs(x: Any, shape: torch.Size | None = None) -> Tensor:
    """Inputs as (n, ...). A vector is n rows of one input. `shape` is that of a row, if it is known."""
    return _as_rows(x, "x", shape)


def as_rows(x: Any, y: Any, x_shape: torch.Size | None = None, y_shape: torch.Size | None = None) -> Rows:
    """Inputs as (n, ...) and targets as (n, T)."""
    x, y = _as_rows(x, "x", x_shape), _as_rows(y, "y", y_shape)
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


def is_within(values: Tensor, limit: float) -> bool:
    """Whether all lie within ±limit, and none is NaN."""
    if values.numel() <= _FEW_VALUES:
        return all(-limit <= value <= limit for value in values.flatten().tolist())
    return torch.linalg.vector_norm(values, torch.inf).item() <= limit


def _as_rows(values: Any, name: str, shape: torch.Size | None) -> Tensor:
    given = as_tensor(values, name)
    rows = given.unsqueeze(1) if given.ndim == 1 else given
    if rows.ndim == 0 or 0 in rows.shape[1:] or (shape is not None and rows.shape[1:] != shape):
        expected = ", ".join(map(str, shape or ["columns"]))
        raise ValueError(f"{name} must have shape (n, {expected}) for n rows, not {tuple(given.shape)}")
    if not is_within(rows, _LARGEST):
        refuse_values(rows, ~(rows.abs() <= _LARGEST), name, f"values must be finite and within ±{_LARGEST:g}")
    return rows
