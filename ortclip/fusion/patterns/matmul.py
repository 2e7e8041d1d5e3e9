"""A matmul's prologue and epilogue: the transposes, scales, casts and reshapes between it and memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ortclip.fusion.canonical.trace import Trace, operand, volume
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import ROUNDED


class Link(NamedTuple):
    """One call that a kernel could apply as it reads or writes."""

    call: Call
    source: Tensor
    # The single number by which a Mul scales.
    factor: Tensor | None = None

    @property
    def result(self) -> Tensor:
        return self.call.outputs[0]


def links_before(trace: Trace, x: Tensor) -> Iterator[Link]:
    """From an operand backwards."""
    while (link := _link(trace, x.producer)) is not None:
        yield link
        x = link.source


def links_after(trace: Trace, y: Tensor, only_reader: Callable[[Tensor], Call | None]) -> Iterator[Link]:
    """From a result onwards, for as long as nothing else reads it."""
    while (link := _link(trace, only_reader(y))) is not None and link.source is y:
        yield link
        y = link.result


def _link(trace: Trace, call: Call | None) -> Link | None:
    if call is None or call in trace.left_to_runtime or any(x is None or x.known_dims is None for x in call.inputs):
        return None
    y = call.outputs[0]
    for side in (0, 1) if call.operator == "Mul" else ():
        if volume(factor := operand(y, 1 - side)) == 1 and operand(y, side).dims == y.dims:
            return Link(call, operand(y, side), factor)
    moves = call.operator in ("Cast", ROUNDED, "Expand") or "perm" in call.attributes or trace.is_reshape(y)
    return Link(call, operand(y)) if moves and (call.operator == ROUNDED or not call.node.domain) else None
