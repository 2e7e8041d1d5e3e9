"""Sizes that are only known when the step runs.

Two symbols are equal only if the sizes are certain to be. The backward pass leaves out a reduction on
the strength of that, so anything doubtful becomes a fresh symbol.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Symbol:
    """A whole multiple of a product of unknown sizes, such as 12·batch·sequence."""

    powers: frozenset[tuple[Hashable, int]]
    coefficient: int = 1

    @property
    def atom(self) -> Hashable:
        """The one unknown that this symbol is, if it is no product."""
        (atom, power), *others = self.powers
        return atom if not others and power == self.coefficient == 1 else None

    @property
    def name(self) -> str | None:
        """The name that the model's inputs give this size."""
        return self.atom if isinstance(self.atom, str) else None

    def __repr__(self) -> str:
        return self.name or "?"


Dim: TypeAlias = int | Symbol
Dims: TypeAlias = tuple[Dim, ...]


def symbol(identity: Hashable = None) -> Symbol:
    """A size that equals those of the same identity. With none, it equals only itself."""
    return Symbol(frozenset({(object() if identity is None else identity, 1)}))


def product(dims: Iterable[Dim]) -> Dim:
    return _product(tuple(dims))


@functools.lru_cache(maxsize=8192)
def _product(dims: Dims) -> Dim:
    return _monomial(*_factors(dims))


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The exact quotient, or None if the division may leave a remainder."""
    (top, above), (bottom, below) = _factors([dividend]), _factors([divisor])
    if bottom == 0 or top % bottom or below - above:
        return None
    return _monomial(top // bottom, above - below)


def broadcast(*shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    aligned = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(_broadcast_axis(set(column) - {1}) for column in zip(*aligned, strict=True))


def broadcasts(dims: Dims, to: Dims) -> bool:
    return len(dims) <= len(to) and all(a in (1, b) for a, b in zip(reversed(dims), reversed(to), strict=False))


def _broadcast_axis(sizes: set[Dim]) -> Dim:
    if known := [size for size in sizes if isinstance(size, int)]:
        return known[0]
    # Remembering which sizes were joined makes joining any of them again a no-op, as in a residual stream.
    joined: set[Dim] = set()
    for size in sizes:
        joined |= size.atom if isinstance(size, Symbol) and isinstance(size.atom, frozenset) else {size}
    return symbol(frozenset(joined)) if len(joined) > 1 else next(iter(joined), 1)


def _factors(dims: Iterable[Dim]) -> tuple[int, Counter[Hashable]]:
    dims = list(dims)
    powers: Counter[Hashable] = Counter()
    for dim in dims:
        if isinstance(dim, Symbol):
            powers.update(dict(dim.powers))
    return math.prod(dim.coefficient if isinstance(dim, Symbol) else int(dim) for dim in dims), powers


def _monomial(coefficient: int, powers: Counter[Hashable]) -> Dim:
    return Symbol(frozenset(powers.items()), coefficient) if powers and coefficient else coefficient
