"""Grouping and graph search, for items of any kind."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_K = TypeVar("_K")


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> defaultdict[_K, list[_T]]:
    """The items by key, in their order. Unlike `itertools.groupby`, it needs no sorting."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """The starts and all that `neighbours` leads to from them, each once, depth first."""
    found: dict[_T, None] = {}
    pending = list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found[item] = None
            pending += neighbours(item)
    return list(found)
