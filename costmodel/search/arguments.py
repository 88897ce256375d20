"""Checks of the numbers that users give to a search."""

import math
from numbers import Integral, Real
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}, but must be a whole number, {minimum} or more")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}, but must be a finite number, 0 or more")
    return float(value)
