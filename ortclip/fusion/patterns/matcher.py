"""A small, exact matcher for trees of operators."""

from collections.abc import Iterator
from typing import TypeAlias

from ortclip.graph.tensor import Tensor

# A name, which is the same tensor wherever it stands; or ("name = Operator", *operands), where the name may be missing.
Pattern: TypeAlias = str | tuple["Pattern", ...]
Match: TypeAlias = dict[str, Tensor]


def match(pattern: Pattern, x: Tensor) -> Match | None:
    """The tensor for each name. Attributes and sizes are for the caller to check."""
    return next(_matches(pattern, x, {}), None)


def _matches(pattern: Pattern, x: Tensor | None, found: Match) -> Iterator[Match]:
    head, *operands = (f"{pattern} = ",) if isinstance(pattern, str) else pattern
    name, _, operator = str(head).rpartition(" = ")
    if x is None or found.get(name, x) is not x:
        return
    found = found | {name: x} if name else found
    if not operator:
        yield found
    elif (call := x.producer) is not None and call.operator == operator and len(call.inputs) == len(operands):
        for inputs in (call.inputs, call.inputs[::-1])[: 1 + (operator in ("Add", "Mul"))]:
            partial = [found]
            for inner, y in zip(operands, inputs, strict=True):
                partial = [more for some in partial for more in _matches(inner, y, some)]
            yield from partial
