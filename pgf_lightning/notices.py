"""Telling the user about rows that were not absorbed in full."""

import warnings
from collections.abc import Callable, Sequence

from pgf_lightning.learner import Tally

_LISTED = 10


class OutlierWarning(UserWarning):
    """A row was so far from the others that it was given almost no weight."""


class StepLimitWarning(UserWarning):
    """A row's progression ran out of steps."""


def warn_about_rows(before: Tally, after: Tally, name_rows: Callable[[Sequence[int]], list[str]]) -> None:
    """`name_rows` turns the model's row numbers into what the user calls those rows."""
    if fresh := [row for row in after.outliers if row not in before.outliers]:
        more = max(after.gated - before.gated, len(fresh)) - _LISTED
        names = ", ".join(name_rows(fresh[:_LISTED])) + (f" and {more} more" if more > 0 else "")
        message = f"Far from all other rows, and given almost no weight: {names}. Check for mistyped values."
        warnings.warn(message, OutlierWarning, stacklevel=3)
    if after.capped > before.capped:
        message = (
            f"{after.capped - before.capped} rows ran out of progression steps and were absorbed only in part. "
            "Raise max_steps_per_row, or check that noise_variance is not far too small."
        )
        warnings.warn(message, StepLimitWarning, stacklevel=3)
