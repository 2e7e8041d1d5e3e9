"""Other forms of the operators that some provider lacks, or would do on the host."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.backends.rewrites.pooling import PoolWindows, is_dilated_and_padded, pads_unevenly
from ortclip.backends.rewrites.widening import data_type
from ortclip.fusion.patterns.nodes import source_of
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.splice import Rewrite, rewrite
from ortclip.graph.tensor import DOUBLE, FLOAT, INT64, Tensor
from ortclip.graph.traits import constant_of


@rewrite("ConvTranspose", when=lambda node: pads_unevenly(node) and "output_shape" not in node.attributes)
def even_pads(op: Builder, node: ir.Node, *inputs: Tensor) -> Tensor:
    """The pads of a ConvTranspose cut its result, and cuDNN and MIOpen cut only evenly."""
    before, after = np.reshape(node.attributes["pads"].value, (2, -1))
    even = np.minimum(before, after)
    whole = op.ConvTranspose(*inputs, **{**node.attributes, "pads": even.tolist() * 2})
    ends = [-rest or 2**31 - 1 for rest in (after - even).tolist()]
    return op.Slice(whole, (before - even).tolist(), ends, list(range(2, 2 + len(even))))


@rewrite("Clip", when=lambda node: any(x is not None and constant_of(x) is None for x in node.inputs[1:]))
def clip_on_device(
    op: Builder, node: ir.Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    """Clip may read its bounds on the host. These selects keep a NaN, as Clip does."""
    x = x if low is None else op.Where(x < low, low, x)
    return x if high is None else op.Where(x > high, high, x)


@rewrite("Size")
def size_by_shape(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    """The host waits for the device before it reads the result of a Size, though not that of a Shape."""
    return op.ReduceProd(shapes.vector(op, op.Shape(x), 1), keepdims=0)


@rewrite("IsNaN")
def nan_by_comparison(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    return ~(op.Abs(x) <= math.inf)


@rewrite("IsInf")
def inf_by_comparison(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    positive, negative = (node.attributes.get_int(f"detect_{sign}", 1) for sign in ("positive", "negative"))
    return op.Equal(x, math.inf if positive else math.nan) | op.Equal(x, -math.inf if negative else math.nan)


TESTS_BY_COMPARISON = (nan_by_comparison, inf_by_comparison)


@rewrite("Pad", when=lambda node: len(node.inputs) > 3 and constant_of(node.inputs[3]) is not None)
def pad_every_axis(op: Builder, node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor) -> Tensor:
    return shapes.pad(op, x, pads, axes.integers(), value, mode=node.attributes.get_string("mode", "constant"))


@rewrite("MaxPool", when=lambda node: len(node.outputs) > 1 and not node.attributes.get_int("storage_order"))
def max_pool_by_taps(op: Builder, node: ir.Node, x: Tensor) -> Sequence[Tensor]:
    """Finds the indices by comparing the maximum with each tap of the window. The first of a tie wins."""
    window = PoolWindows(op, node, x)
    kernel, strides, spans, taps = window.kernel, window.strides, window.spans, window.taps
    y, axes = op.MaxPool(x, **node.attributes), list(range(2, x.rank))
    sizes, reach = shapes.shape(op, x, 2), (shapes.shape(op, y, 2) - 1) * strides + 1
    excess = op.Max(reach + (spans - 1) - sizes, 0)
    halves = {"SAME_UPPER": excess / 2, "SAME_LOWER": excess - excess / 2}
    before = halves.get(node.attributes.get_string("auto_pad", ""), window.before)
    pads = shapes.vector(op, 0, 0, before, 0, 0, excess)
    # NaN equals nothing, so padding never wins. Where the maximum itself is NaN, element 0 stands in.
    values = op.Pad(x, pads, math.nan)
    winner = op.constant(0)
    for number, tap in reversed(list(enumerate(taps))):
        winner = op.Where(op.Equal(op.Slice(values, tap, reach + tap, axes, strides), y), number, winner)
    planes = shapes.positions(op, shapes.volume(op, x, 0, 2))
    index = shapes.reshape(op, planes, shapes.shape(op, x, 0, 2), [1] * len(kernel))
    for i, axis in enumerate(axes):
        starts = shapes.positions(op, shapes.size(op, y, axis)) * int(strides[i]) - op.Gather(before, [i])
        place = shapes.along(op, starts, axis, x.rank) + op.Gather(op.constant(taps[:, i]), winner)
        index = index * shapes.size(op, x, axis) + op.Max(place, 0)
    return y, op.cast(index, INT64)


dilated_max_pool_by_taps = Rewrite(
    lambda node: max_pool_by_taps.applies(node) and is_dilated_and_padded(node), max_pool_by_taps.formula
)


def _sums_everything_in_double(node: ir.Node) -> bool:
    whole = len(node.inputs) == 1 and not node.attributes.get_int("noop_with_empty_axes")
    return whole and data_type(node) == DOUBLE and not node.attributes.get_int("keepdims", 1)


@rewrite("ReduceSum", when=_sums_everything_in_double)
def double_sum_by_matmul(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    """MIOpen reduces no doubles, but hipBLAS multiplies them."""
    rows = op.Flatten(op.Unsqueeze(x, [0]), axis=-1)
    if rows.known_dims is None:  # as in a function that was inlined
        rows = op.assume(rows, (symbol(), symbol()))
    sums = op.MatMul(rows, shapes.full(op, shapes.vector(op, shapes.size(op, rows, 1), 1), 1, DOUBLE))
    ones = shapes.full(op, shapes.vector(op, 1, shapes.size(op, rows, 0)), 1, DOUBLE)
    return op.Squeeze(op.MatMul(ones, sums), [0, 1])


def squared_float(node: ir.Node) -> ir.Value | None:
    """The float32 tensor whose squares this node sums in double, if that is what it does."""
    square = source_of(node, "Mul") if node.op_type == "ReduceSum" and _sums_everything_in_double(node) else None
    cast = source_of(square, "Cast") if square and square.inputs[0] is square.inputs[1] else None
    return cast.inputs[0] if cast and data_type(cast) == FLOAT else None


def scaled_sum_of_squares(op: Builder, node: ir.Node, x: Tensor, _: Tensor) -> Tensor:
    """Dividing by the largest magnitude keeps float32 in range, so only two scalars need a double."""
    if 0 in x.dims:
        return op.constant(0, DOUBLE)
    largest = op.ReduceMax(op.Abs(x), keepdims=0)
    # Shaders divide by multiplying with a reciprocal, which must be a normal number too. An inf stays an inf.
    unit = op.Where(largest > 2.0**-100, op.Where(largest < 2.0**100, largest, 2.0**100), 2.0**-100)
    scaled = x / unit
    rows = op.ReduceSum(scaled * scaled, [-1], keepdims=0) if x.rank > 1 else scaled * scaled
    return op.cast(op.ReduceSum(rows, keepdims=0), DOUBLE) * op.cast(unit, DOUBLE) * op.cast(unit, DOUBLE)
