"""Grouping and graph search, for items of any kind."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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


def postorder(roots: Iterable[_T], sources: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """A topological order of an acyclic graph: the roots in their order, each after the sources that it needs."""
    seen: set[_T] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        item, has_its_sources = pending.pop()
        if has_its_sources:
            yield item
        elif item not in seen:
            seen.add(item)
            pending += (item, True), *((source, False) for source in reversed(list(sources(item))))
