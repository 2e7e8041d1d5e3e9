"""Refuses senseless settings by name, before any work is done."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from ortclip.errors import Error, listing

FLOAT32_MAX = 3.4028234663852886e38


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
    infinite: bool = False,
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise Error(f"{name} must be a number, not {value!r}.")
    given: Any = value
    if not (abs(given) <= FLOAT32_MAX or (infinite and given == math.inf)):
        raise Error(f"{name} must be a finite number that fits float32, not {value!r}.")
    for words, holds, limit in (
        ("greater than", operator.gt, above),
        ("at least", operator.ge, least),
        ("less than", operator.lt, below),
        ("at most", operator.le, most),
    ):
        if limit is not None and not holds(given, limit):
            raise Error(f"{name} must be {words} {limit}, not {value!r}.")
    return float(given)


def integer(name: str, value: Any, *, least: int = -(2**63)) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise Error(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise Error(f"{name} must be at least {least}, not {value!r}.")
    if int(value) >= 2**63:
        raise Error(f"{name} must fit 64 bits, and {value!r} does not.")
    return int(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise Error(f"{name} must be true or false, not {value!r}.")


def choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"{name} must be one of {listing(choices, most=20)}, not {value!r}.")


def instance(name: str, value: Any, *kinds: type) -> None:
    if not isinstance(value, kinds):
        raise Error(f"{name} must be a {' or '.join(kind.__name__ for kind in kinds)}, not {value!r}.")


def pair(name: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != 2:
        raise Error(f"{name} must be two numbers, not {value!r}.")
    return value[0], value[1]


def bounds(name: str, value: Any) -> tuple[float, float]:
    low, high = pair(name, value)
    low, high = number(f"{name}[0]", low, least=0), number(f"{name}[1]", high, above=0, infinite=True)
    if low > high:
        raise Error(f"{name} must be (lower, upper), but {low} is greater than {high}.")
    return low, high


def strings(name: str, value: Any) -> tuple[str, ...]:
    """One string counts as a list of one, not as a list of its letters."""
    items = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise Error(f"{name} must be a string or a list of strings, not {value!r}.")
    return tuple(items)
