"""What happens in the update when a gradient is not finite."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortclip.graph.traits import COMPARISONS, COPIES, VIEWS


class Fate(NamedTuple):
    """Sets of sources, as bits: if any one of them is not finite, the value is surely not finite, true or false."""

    spoilt: int = 0
    true: int = 0
    false: int = 0


# ReduceMax, Min and their like are missing on purpose: they may drop a NaN.
_SPREADING = VIEWS | {"Add", "Sub", "Sum", "Mul", "Abs", "Neg", "Sqrt", "Pow", "Concat", "MatMul"}
_SPREADING |= {"ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2"}


def fates(nodes: Iterable[ir.Node], sources: Sequence[ir.Value], *, nan: bool) -> dict[ir.Value | None, Fate]:
    """What follows from a NaN in each source, or else from an infinity."""
    found: dict[ir.Value | None, Fate] = {value: Fate(1 << bit) for bit, value in enumerate(sources)}
    for node in nodes:
        inputs = [found.get(value, Fate()) for value in node.inputs]
        if any(map(any, inputs)) and any(fate := _fate(node.op_type, inputs, nan)):
            found[node.outputs[0]] = fate
    return found


def _fate(name: str, inputs: Sequence[Fate], nan: bool) -> Fate:
    x, y, z, *_ = (*inputs, Fate(), Fate())
    if name in COPIES:
        return x
    if name in _SPREADING:
        return Fate(functools.reduce(operator.or_, (fate.spoilt for fate in inputs)))
    if name in COMPARISONS and nan:
        return Fate(false=x.spoilt | y.spoilt)
    return {
        "Div": Fate(x.spoilt),
        "Less": Fate(false=x.spoilt),
        "Greater": Fate(false=y.spoilt),
        "IsNaN" if nan else "IsInf": Fate(true=x.spoilt),
        "Not": Fate(true=x.false, false=x.true),
        "And": Fate(true=x.true & y.true, false=x.false | y.false),
        "Or": Fate(true=x.true | y.true, false=x.false & y.false),
        "Where": Fate(x.true & y.spoilt | x.false & z.spoilt | y.spoilt & z.spoilt),
    }.get(name, Fate())


def kept(written: ir.Value | None, old: ir.Value, known: Mapping[ir.Value | None, Fate]) -> int:
    """The sources for which `written` is surely `old` itself."""
    if written is old:
        return -1
    node = None if written is None else written.producer()
    if node is None or node.op_type not in ("Where", "Identity"):
        return 0
    if node.op_type == "Identity":
        return kept(node.inputs[0], old, known)
    condition, yes, no = known.get(node.inputs[0], Fate()), *(kept(x, old, known) for x in node.inputs[1:])
    return condition.true & yes | condition.false & no | yes & no
