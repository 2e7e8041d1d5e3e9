"""The fusion plan: the regions of a graph that a backend has kernels for."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import onnx_ir as ir

from ortclip.fusion.regions import Region

R = TypeVar("R", bound=Region)
# Finds one kind of region. It is given those found so far, whose outputs it must leave to them.
Finder: TypeAlias = Callable[[ir.Graph, Sequence[R]], Iterable[R]]


def plan(graph: ir.Graph, finders: Iterable[Finder[R]]) -> list[R]:
    """Changes nothing. A backend lists its finders with the most particular first."""
    regions: list[R] = []
    for find in finders:
        regions += find(graph, tuple(regions))
    return regions
