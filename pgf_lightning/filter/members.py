"""Taking members out of a record, and putting them together again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pgf_lightning._utils.rows import Rows


def take_members[Record](record: Record, members: range) -> Record:
    part = slice(members.start, members.stop)
    return tree_map(lambda leaf: leaf[part] if _by_member(leaf) else leaf, record, is_leaf=_is_leaf)


def join_members[Record](records: Sequence[Record]) -> Record:
    def join(*leaves: Any) -> Any:
        if len(leaves) == 1 or not _by_member(leaves[0]):
            return leaves[0]
        return torch.cat(leaves)

    return tree_map(join, *records, is_leaf=_is_leaf)


def _is_leaf(value: object) -> bool:
    return _by_member(value) or isinstance(value, Rows)


def _by_member(value: object) -> bool:
    """Tensors hold one item for each member. Rows, and all other leaves, are shared."""
    return isinstance(value, Tensor)
