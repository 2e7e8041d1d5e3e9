"""Dimensional analysis: if some inputs were multiplied by k, by which power of k would each value be multiplied?"""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.graph.dataflow import reads
from ortclip.graph.traits import COMPARISONS, MATMULS, SHAPE_READERS, constant_of, linear_inputs, scalar_of


class Special(enum.Enum):
    # Zero, infinity and NaN, which no factor changes.
    ANY = enum.auto()
    # No power describes it, as for k·x + 1.
    MIXED = enum.auto()
    # It passed an operator that is not known here.
    UNKNOWN = enum.auto()


Degree: TypeAlias = float | Special
ANY, MIXED, UNKNOWN = Special

# Not linear, but a positive factor passes through them all the same: from the first input, or from all together.
_LIKE_FIRST = frozenset({"Abs", "Relu", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"})
_LIKE_ALL = frozenset({"Max", "Min", "Clip"})
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}
_INDIFFERENT = SHAPE_READERS | {"Sign", "IsNaN", "IsInf"}
# Not Log: a sum in log space, followed by Exp, is linear again.
_NONLINEAR = frozenset({"Exp", "Tanh", "Sigmoid", "Erf", "Softmax", "Sin", "Cos", "Round", "Floor", "Ceil"})
_LARGEST_READ = 2**20


class Degrees:
    """`given` fixes the degree of some values, whatever computes them.

    `like` may name, for a node, a value whose degree its result is taken to have.
    """

    def __init__(
        self,
        nodes: Iterable[ir.Node],
        given: Mapping[ir.Value, Degree],
        like: Callable[[ir.Node], ir.Value | None] = lambda _: None,
    ) -> None:
        self._known = dict(given)
        self._blame: dict[ir.Value, ir.Node] = {}
        for node in nodes:
            if node.op_type != "Constant":
                degree = self._of_node(node) if (model := like(node)) is None else self[model]
                blamed = next((self._blame[value] for value in reads(node) if value in self._blame), node)
                for value in (value for value in node.outputs if value not in given):
                    is_mask = node.op_type == "Dropout" and value is not node.outputs[0]
                    self._known[value] = 0.0 if is_mask and degree not in (MIXED, UNKNOWN) else degree
                    if degree in (MIXED, UNKNOWN):
                        self._blame[value] = blamed

    def __getitem__(self, value: ir.Value | None) -> Degree:
        if value is None:
            return ANY
        if value not in self._known:
            # An initializer with axes may be a parameter, which will not stay zero.
            may_change = value.const_value is not None and len(value.const_value.shape) > 0
            data = None if may_change and value.is_initializer() else constant_of(value, _LARGEST_READ, defaults=True)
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
        if operator in _LIKE_FIRST:
            return degrees[0]
        if operator in _LIKE_ALL:
            return _agreed(degrees)
        if operator in COMPARISONS:
            return agreed if (agreed := _agreed(degrees)) in (MIXED, UNKNOWN) else 0.0
        if operator in MATMULS or operator == "Mul":
            count = len(degrees) if operator == "Einsum" else 2
            return _agreed([_product(degrees[:count], [1] * count), *degrees[count:]])
        if operator == "Div":
            return _product(degrees, [1, -1])
        power = scalar_of(node.inputs[1]) if operator == "Pow" else _POWERS.get(operator)
        if power:
            return _product(degrees[:1], [power])
        linear = linear_inputs(node)
        held = [] if operator == "CastLike" else [d for i, d in enumerate(degrees) if i not in linear]
        if linear:  # with indices, sizes or a condition that depend on the factor, nothing can be said
            verdict = _agreed([degrees[index] for index in linear])
            return verdict if _agreed([*held, 0.0]) == 0 else MIXED if MIXED in (verdict, *held) else UNKNOWN
        others = {self[value] for value in reads(node)} - {0.0, ANY}
        if not others and operator == "ConstantOfShape":
            return 0.0 if "value" in node.attributes and node.attributes["value"].as_tensor().numpy().any() else ANY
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
