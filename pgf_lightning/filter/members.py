"""Taking members out of a state, and putting them together again.

Tensors and plain tuples hold one item for each member. Records and lists are gone through, and all else is shared.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Record = TypeVar("_Record")


def take_members(record: _Record, members: range) -> _Record:
    value: Any = record
    if isinstance(value, Tensor) or type(value) is tuple:
        return value[members.start : members.stop]  # type: ignore[return-value]
    if isinstance(value, tuple | list):
        return _rebuilt(value, [take_members(part, members) for part in value])
    return record


def join_members(records: Sequence[_Record]) -> _Record:
    values: Any = records
    if len(values) > 1 and isinstance(values[0], Tensor):
        return torch.cat(values)  # type: ignore[return-value]
    if type(values[0]) is tuple:
        return tuple(item for value in values for item in value)  # type: ignore[return-value]
    if isinstance(values[0], tuple | list):
        return _rebuilt(values[0], [join_members(parts) for parts in zip(*values, strict=True)])
    return records[0]


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    return parts if isinstance(like, list) else type(like)(*parts)
