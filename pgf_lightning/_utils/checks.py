"""Refusing an impossible argument, by name."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_counts(**values: object) -> None:
    for name, value in values.items():
        check_range(name, value, "[", 1, math.inf, ")", whole=True)


def check_positive(**values: object) -> None:
    for name, value in values.items():
        check_range(name, value, "(", 0, math.inf, ")")


def check_range(name: str, value: Any, left: str, low: float, high: float, right: str, whole: bool = False) -> None:
    """`left` and `right` are the brackets of interval notation."""
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and (low < value < high or (value, left) == (low, "[") or (value, right) == (high, "]"))):
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{name} must be {kind} in {left}{low:,}, {high:,}{right}, not {value!r}")
