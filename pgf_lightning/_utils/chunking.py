"""Working through many rows a few at a time."""

from collections.abc import Callable, Sequence

from torch import Tensor


def in_chunks(function: Callable[[Tensor], Sequence[Tensor]], rows: Tensor, size: int, axis: int = 0) -> list[Tensor]:
    """`function(rows)`, whose results have one item for each row along `axis`.

    Results go straight to their place. Kept in a list, each would pin the freed memory around it: a
    million predictions took 15 GB that way.
    """
    first = function(rows[:size])
    if len(rows) <= size:
        return list(first)
    results = [part.new_empty(*part.shape[:axis], len(rows), *part.shape[axis + 1 :]) for part in first]
    for start in range(0, len(rows), size):
        for result, part in zip(results, function(rows[start : start + size]) if start else first, strict=True):
            result.narrow(axis, start, part.shape[axis]).copy_(part)
    return results
