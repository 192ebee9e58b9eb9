"""Telling the user about rows that were not absorbed in full."""

import warnings
from collections.abc import Callable

from pgf_lightning.model.state import Counters

_LISTED = 10


class OutlierWarning(UserWarning):
    """A row was so far from the others that it was given almost no weight."""


class StepLimitWarning(UserWarning):
    """A row's progression ran out of steps."""


def warn_about_rows(before: Counters, after: Counters, name_row: Callable[[int], str], first_row: int) -> None:
    """`name_row` says what the user calls a row, counted from the model's row `first_row`."""
    if fresh := [row - first_row for row in after.outliers if row not in before.outliers]:
        more = max(after.gated - before.gated, len(fresh)) - _LISTED
        # A warm-up can find an outlier among the rows of earlier calls.
        listed = [name_row(row) if row >= 0 else f"the row {-row} before these" for row in fresh[:_LISTED]]
        names = ", ".join(listed) + (f" and {more} more" if more > 0 else "")
        message = f"Far from all other rows, and given almost no weight: {names}. Check for mistyped values."
        warnings.warn(message, OutlierWarning, stacklevel=4)
    if after.capped > before.capped:
        message = (
            f"{after.capped - before.capped} rows ran out of progression steps and were absorbed only in part. "
            "Raise max_steps_per_row, or check that noise_variance is not far too small."
        )
        warnings.warn(message, StepLimitWarning, stacklevel=4)
