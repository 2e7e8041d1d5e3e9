"""Dimensional analysis: if some inputs were multiplied by k, by which power of k would each value be multiplied?"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.flow import reads
from ortclip.graph.traits import SHAPE_READERS


class Special(enum.Enum):
    # Zero, infinity and NaN, which no factor changes.
    ANY = enum.auto()
    # No power describes it, as for k·x + 1.
    MIXED = enum.auto()
    # It passed an operator that is not known here.
    UNKNOWN = enum.auto()


Degree: TypeAlias = float | Special
ANY, MIXED, UNKNOWN = Special

# The result has the elements of the first input, moved, selected or summed.
LAYOUT = frozenset({"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
_LIKE_FIRST = LAYOUT | {"Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "Trilu"}
_LIKE_FIRST |= {"Neg", "Abs", "Relu", "CumSum", "AveragePool", "GlobalAveragePool", "Resize", "Col2Im", "MaxUnpool"}
_LIKE_FIRST |= {f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2")}
# The inputs at these positions must agree, and the result is like them.
_SUMS: dict[str, slice] = dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Clip", "Concat"), slice(None))
_SUMS |= {"Where": slice(1, 3)} | dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, 3, 2))
_PRODUCTS = frozenset({"Mul", "MatMul", "Einsum", "Gemm", "Conv", "ConvTranspose"})
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}
COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"})
_INDIFFERENT = SHAPE_READERS | {"Sign", "IsNaN", "IsInf"}
# Not Log: a sum in log space, followed by Exp, is linear again.
_NONLINEAR = frozenset({"Exp", "Tanh", "Sigmoid", "Erf", "Softmax", "Sin", "Cos", "Round", "Floor", "Ceil"})
_LARGEST_READ = 2**20


def literal(value: ir.Value | None) -> Array | None:
    """The contents of a numeric constant, seen through casts."""
    while value is not None and (node := value.producer()) is not None and node.op_type in ("Cast", "Identity"):
        value = node.inputs[0]
    data = None if value is None else ir.convenience.get_const_tensor(value)
    if data is None or data.dtype == ir.DataType.STRING or data.size > _LARGEST_READ:
        return None
    return data.numpy().astype(np.float64)


def scalar(value: ir.Value | None) -> float | None:
    return float(array.item()) if (array := literal(value)) is not None and array.size == 1 else None


def clamped_maximum(node: ir.Node) -> ir.Value | None:
    """The largest magnitude of a tensor, if the node keeps it between constants.

    A norm divides by this to stay in range, and multiplies by it afterwards, so the constants cancel.
    """
    if node.op_type not in ("Where", "Min", "Max", "Clip"):
        return None
    free = [x for x in node.inputs[node.op_type == "Where" :] if x is not None and scalar(x) is None]
    if len(free) != 1 or (producer := free[0].producer()) is None:
        return None
    return free[0] if producer.op_type == "ReduceMax" else clamped_maximum(producer)


def is_ones(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        return "value" in node.attributes and bool((node.attributes["value"].as_tensor().numpy() == 1).all())
    data = literal(node.inputs[0] if node is not None and node.op_type == "Expand" else value)
    return data is not None and bool((data == 1).all())


class Degrees:
    """`given` fixes the degree of some values, whatever computes them."""

    def __init__(self, nodes: Iterable[ir.Node], given: Mapping[ir.Value, Degree]) -> None:
        self._known = dict(given)
        self._blame: dict[ir.Value, ir.Node] = {}
        for node in nodes:
            if node.op_type != "Constant":
                degree = self._of_node(node)
                blamed = next((self._blame[value] for value in reads(node) if value in self._blame), node)
                for value in (value for value in node.outputs if value not in given):
                    self._known[value] = degree
                    if degree in (MIXED, UNKNOWN):
                        self._blame[value] = blamed

    def __getitem__(self, value: ir.Value | None) -> Degree:
        if value is None:
            return ANY
        if value not in self._known:
            large = value.const_value is not None and value.const_value.size > 1
            data = None if large else literal(value)
            self._known[value] = ANY if data is not None and ((data == 0) | ~np.isfinite(data)).all() else 0.0
        return self._known[value]

    def fits(self, value: ir.Value, degree: float) -> bool:
        return _agreed([self[value], degree]) not in (MIXED, UNKNOWN)

    def blame(self, value: ir.Value) -> ir.Node | None:
        """The first node on the way to `value` whose result has no degree."""
        return self._blame.get(value)

    def _of_node(self, node: ir.Node) -> Degree:
        operator, degrees = "" if node.domain else node.op_type, [self[value] for value in node.inputs]
        if operator in _INDIFFERENT:
            return 0.0
        if operator == "ConstantOfShape":
            return 0.0 if "value" in node.attributes and node.attributes["value"].as_tensor().numpy().any() else ANY
        if operator in _LIKE_FIRST:
            return degrees[0]
        if (largest := clamped_maximum(node)) is not None:
            return self[largest]
        if operator in _SUMS:
            return MIXED if operator == "Where" and degrees[0] is MIXED else _agreed(degrees[_SUMS[operator]])
        if operator in COMPARISONS:
            return agreed if (agreed := _agreed(degrees)) in (MIXED, UNKNOWN) else 0.0
        if operator in _PRODUCTS:
            count = len(degrees) if operator == "Einsum" else 2
            return _agreed([_product(degrees[:count], [1] * count), *degrees[count:]])
        if operator == "Div":
            return _product(degrees, [1, -1])
        power = scalar(node.inputs[1]) if operator == "Pow" else _POWERS.get(operator)
        if power is not None:
            return _product(degrees[:1], [power])
        others = {self[value] for value in reads(node)} - {0.0, ANY}
        if not others:
            return ANY if operator == "SequenceEmpty" else 0.0
        return MIXED if MIXED in others or (operator in _NONLINEAR and UNKNOWN not in others) else UNKNOWN


def _agreed(degrees: Sequence[Degree]) -> Degree:
    numbers = [degree for degree in degrees if not isinstance(degree, Special)]
    if MIXED in degrees or any(not math.isclose(n, numbers[0], abs_tol=1e-6) for n in numbers):
        return MIXED
    return UNKNOWN if UNKNOWN in degrees else next(iter(numbers), ANY)


def _product(degrees: Sequence[Degree], powers: Sequence[float]) -> Degree:
    special = next((kind for kind in (MIXED, ANY, UNKNOWN) if kind in degrees), None)
    return special or sum(d * p for d, p in zip(degrees, powers, strict=True) if not isinstance(d, Special))
