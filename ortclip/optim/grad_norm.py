"""Gradient norms. They are taken in float64, where no finite float32 gradient overflows or rounds the sum away."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.graph import functions
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import DOUBLE, FLOAT, Tensor


@dataclass(frozen=True)
class GlobalNorm:
    # The norm of the true gradients, in float64 and in float32.
    exact: Tensor
    reported: Tensor
    # Each scaled gradient's sum of squares, and the scalar by which those gradients are too large.
    squares: Mapping[str, Tensor]
    divisor: Tensor


def sum_of_squares(op: Builder, x: Tensor) -> Tensor:
    wide = op.Cast(x, to=DOUBLE)
    return op.assume(op.ReduceSum(wide * wide, keepdims=0), ())


def sum_of_squares_function(opset: int) -> ir.Function:
    return functions.traced("SumOfSquares", sum_of_squares, opset, x=FLOAT)


def squared_norm(op: Builder, x: Tensor) -> Tensor:
    function = op.functions.get("SumOfSquares") or sum_of_squares_function(op.opset)
    return functions.call(op, function, [x], [Inferred(ir.TensorType(DOUBLE), ())])[0]


def total(op: Builder, scalars: Sequence[Tensor], reduction: str = "ReduceSum") -> Tensor:
    """Reduces scalars, though not by Sum or Max, whose float64 kernels some providers lack for many inputs."""
    if len(scalars) == 1:
        return scalars[0]
    joined = op.Concat(*(op.Unsqueeze(scalar, [0]) for scalar in scalars), axis=0)
    return op.emit(reduction, [joined], {"keepdims": 0})[0]


def p_norm(op: Builder, tensors: Sequence[Tensor], p: float, l2_norm: Tensor) -> Tensor:
    if p == 2:
        return l2_norm
    magnitudes = [op.Abs(x) for x in tensors if 0 not in x.dims]
    largest = total(op, [op.ReduceMax(x, keepdims=0) for x in magnitudes], "ReduceMax")
    norm = op.Cast(largest, to=DOUBLE)
    if p != math.inf:
        unit = op.Where(largest > 0, largest, 1)  # so that no power overflows, however large p is
        powers = [op.ReduceSum(op.Pow(op.Cast(x / unit, to=DOUBLE), p), keepdims=0) for x in magnitudes]
        norm = norm * op.Pow(total(op, powers), op.constant(1 / p, DOUBLE))
    # ReduceMax drops NaN at most positions. The sum of squares never does.
    return op.Where(l2_norm < math.inf, norm, l2_norm)
