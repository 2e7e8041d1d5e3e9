"""Positions in tensors whose sizes are symbolic, as sums of the digits of a kernel's loop variables.

Splitting a position into axes and joining it again gives back what went in. So the planner can tell that two nodes
touch the same element, and a chain of reshapes costs a kernel nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortclip.graph.dims import Dim, Dims, product, quotient
from ortclip.iterables import grouped


class Variable(NamedTuple):
    """A number in [0, bound): a loop's variable by name, an index that cannot be taken apart, or a computed value."""

    source: Hashable
    bound: Dim


class Digit(NamedTuple):
    """variable // step % size"""

    variable: Variable
    step: Dim
    size: Dim

    @property
    def is_highest(self) -> bool:
        return product([self.step, self.size]) == self.variable.bound


@dataclass(frozen=True)
class Index:
    """A constant, plus each digit times its stride."""

    terms: frozenset[tuple[Digit, Dim]] = frozenset()
    constant: int = 0

    def shifted(self, by: int, bound: Dim) -> Index:
        """The index plus `by`. Where that is outside [0, bound), the caller must not use it."""
        moved = Index(self.terms, self.constant + by)
        return moved if moved.constant >= 0 and _is_below(moved, bound) else whole(moved, bound)


ZERO = Index()
Position = tuple[Index, ...]


def whole(source: Hashable, bound: Dim) -> Index:
    return _sum([(Digit(Variable(source, bound), 1, bound), 1)])


def combined(parts: Iterable[tuple[Index, Dim]]) -> Index:
    """The sum of indices, each times a stride."""
    parts = list(parts)
    terms = [(digit, product([own, stride])) for index, stride in parts for digit, own in index.terms]
    constant = 0
    for index, stride in parts:
        if isinstance(stride, int):
            constant += index.constant * stride
        elif index.constant:
            fixed = whole(Index(constant=index.constant), index.constant + 1)
            terms += [(digit, stride) for digit, _ in fixed.terms]
    return _sum(terms, constant)


def flattened(position: Sequence[Index], dims: Dims) -> Index:
    index = combined((index, product(dims[axis + 1 :])) for axis, index in enumerate(position))
    for digit, stride in index.terms:  # an index that could not be taken apart is whole again
        inner = digit.variable.source
        if isinstance(inner, Index) and not inner.constant and digit.size == digit.variable.bound:
            index = combined([(Index(index.terms - {(digit, stride)}, index.constant), 1), (inner, stride)])
    return index


def unflattened(index: Index, dims: Dims) -> Position:
    axes = [axis for axis, size in enumerate(dims) if size != 1]
    position = [ZERO] * len(dims)
    for axis in reversed(axes[1:]):
        parts = _divided(index, dims[axis]) or _divided(whole(index, product(dims[: axis + 1])), dims[axis])
        assert parts is not None
        index, position[axis] = parts
    for axis in axes[:1]:
        position[axis] = index
    return tuple(position)


def _divided(index: Index, divisor: Dim) -> tuple[Index, Index] | None:
    """The quotient and the remainder, if no carry can pass between them."""
    high, low = [], []
    for digit, stride in index.terms:
        within = quotient(divisor, stride)
        if (times := quotient(stride, divisor)) is not None:
            high.append((digit, times))
        elif within is not None and (rest := quotient(digit.size, within)) is not None:
            low.append((digit._replace(size=within), stride))
            high.append((Digit(digit.variable, product([digit.step, within]), rest), 1))
        else:
            low.append((digit, stride))
    above, below = divmod(index.constant, divisor) if isinstance(divisor, int) else (0, index.constant)
    remainder = _sum(low, below)
    return (_sum(high, above), remainder) if _is_below(remainder, divisor) else None


def _is_below(index: Index, limit: Dim) -> bool:
    fixed, symbolic = index.constant + 1, []
    for digit, stride in index.terms:
        if isinstance(digit.size, int) and isinstance(stride, int):
            fixed += (digit.size - 1) * stride
        else:
            symbolic.append((stride, digit.size))
    bound: Dim = fixed
    while symbolic:  # as in a number system: each digit's stride must cover all the digits below it
        fitting = [term for term in symbolic if _at_most(bound, term[0])]
        lowest = next((a for a in fitting if all(_at_most(a[0], b[0]) for b in fitting)), None)
        if lowest is None:
            return False
        symbolic.remove(lowest)
        bound = product(lowest)
    return _at_most(bound, limit)


def _at_most(a: Dim, b: Dim) -> bool:
    """A size of 0 does not count: a tensor that has it has no positions."""
    first, second = (dim if isinstance(dim, int) else dim.coefficient for dim in (a, b))
    return first <= second and quotient(product([b, first]), a) is not None


def _sum(terms: Iterable[tuple[Digit, Dim]], constant: int = 0) -> Index:
    by_variable = grouped((term for term in terms if term[0].size != 1), lambda term: term[0].variable)
    joined = [term for digits in by_variable.values() for term in _joined(digits)]
    if len(set(joined)) < len(joined):  # a set would lose one of two equal terms
        joined = [(digit, product([stride, joined.count((digit, stride))])) for digit, stride in set(joined)]
        return _sum(joined, constant)
    return Index(frozenset(joined), constant)


def _joined(digits: list[tuple[Digit, Dim]]) -> list[tuple[Digit, Dim]]:
    """Neighbouring digits of one variable become one, where their strides follow on too."""
    for low, low_stride in digits:
        for high, high_stride in digits:
            if high.step == product([low.step, low.size]) and high_stride == product([low_stride, low.size]):
                rest = list(digits)
                rest.remove((low, low_stride))
                rest.remove((high, high_stride))
                return _joined([*rest, (low._replace(size=product([low.size, high.size])), low_stride)])
    return digits
