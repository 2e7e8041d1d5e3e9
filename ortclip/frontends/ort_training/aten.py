"""The operators that ORTModule leaves to PyTorch, in standard ones. Their settings arrive as inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.graph.editor import Editor
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Unsupported
from ortclip.graph.traits import COPIES, constant_of

# Takes an editor that is placed before a node, and the node's inputs and attributes. Returns its first outputs anew.
Rule = Callable[..., ir.Value | Sequence[ir.Value]]

# Scaled by this, every float32 between 1e-17 and 1e14 is a whole number.
_WHOLE = np.float32(2.0**80)


def aten(
    op: Editor, *inputs: ir.Value | None, operator: str, overload_name: str = "", **_: Any
) -> ir.Value | Sequence[ir.Value]:
    if operator not in _RULES:
        raise Unsupported(f"it calls PyTorch's {operator!r}")
    return _RULES[operator](op, *inputs)


def fixed(value: ir.Value | None) -> Any:
    """The contents, as Python numbers, of an input that configures its operator. None if it is left out."""
    node = None if value is None else value.producer()
    if value is None or (node is not None and node.op_type == "Optional" and not any(node.inputs)):
        return None
    if (data := constant_of(value, defaults=True)) is not None:
        return data.tolist()
    if node is not None and node.op_type in COPIES:
        return fixed(node.inputs[0])
    if node is not None and node.op_type in ("Unsqueeze", "Concat"):
        return np.hstack([fixed(x) for x in node.inputs[: 1 if node.op_type == "Unsqueeze" else None]]).tolist()
    raise Unsupported(f"its setting {value.name!r} is computed while it runs")


def _embedding(
    op: Editor, table: ir.Value, ids: ir.Value, padding: ir.Value, by_frequency: ir.Value, sparse: ir.Value
) -> ir.Value:
    if fixed(by_frequency):
        raise Unsupported("its embedding has scale_grad_by_freq")
    rows = op.Gather(table, ids)
    if (index := fixed(padding)) < 0:
        return rows
    # The padding row gets no gradient from here. Round passes its value on, and has none.
    row = op.Cast(op.Gather(table, index), to=int(FLOAT))
    detached = op.like(op.Div(op.Round(op.Mul(row, _WHOLE)), _WHOLE), table)
    return op.Where(op.Unsqueeze(op.Equal(op.Cast(ids, to=int(INT64)), index), [-1]), detached, rows)


def _pair(setting: ir.Value) -> list[int]:
    return [int(size) for size in np.broadcast_to(fixed(setting), 2)]


def _window(kernel: ir.Value, stride: ir.Value, padding: ir.Value, ceil_mode: ir.Value) -> dict[str, Any]:
    return {
        "kernel_shape": _pair(kernel),
        "strides": _pair(stride if fixed(stride) else kernel),
        "pads": _pair(padding) * 2,
        "ceil_mode": int(fixed(ceil_mode)),
    }


def _max_pool(
    op: Editor, x: ir.Value, kernel: ir.Value, stride: ir.Value, padding: ir.Value, dilation: ir.Value, ceil: ir.Value
) -> ir.Value:
    return op.MaxPool(x, dilations=_pair(dilation), **_window(kernel, stride, padding, ceil))


def _average_pool(
    op: Editor,
    x: ir.Value,
    kernel: ir.Value,
    stride: ir.Value,
    padding: ir.Value,
    ceil: ir.Value,
    count_padding: ir.Value,
    divisor: ir.Value | None = None,
) -> ir.Value:
    if fixed(divisor) is not None:
        raise Unsupported("its avg_pool2d has divisor_override")
    return op.AveragePool(x, count_include_pad=int(fixed(count_padding)), **_window(kernel, stride, padding, ceil))


def _adaptive_average_pool(op: Editor, x: ir.Value, size: ir.Value) -> ir.Value:
    height, width = _pair(size)
    if height == width == 1:
        return op.GlobalAveragePool(x)

    def averaging(axis: int, cells: int) -> ir.Value:
        """Row i averages the positions p whose span [p, p + 1) meets the i-th of `cells` equal parts."""
        length, cell = op.Gather(op.Shape(x), axis), np.arange(cells, dtype=np.int64)[:, None]
        starts = op.Mul(op.Range(0, length, 1), cells)
        ends, first, last = op.Add(starts, cells), op.Mul(length, cell), op.Mul(length, cell + 1)
        weights = op.like(op.And(op.Less(starts, last), op.Greater(ends, first)), x)
        return op.Div(weights, op.ReduceSum(weights, [1]))

    return op.MatMul(op.MatMul(averaging(-2, height), x), op.Transpose(averaging(-1, width)))


def _extreme(
    kind: str, op: Editor, x: ir.Value, axis: ir.Value | None = None, keep: ir.Value | None = None
) -> Sequence[ir.Value]:
    if axis is None:
        return op.emit(f"Reduce{kind}", [x], {"keepdims": 0})
    # Along an axis, PyTorch gives the whole gradient to one of equal elements.
    indices = op.emit(f"Arg{kind}", [x], {"axis": fixed(axis), "keepdims": 1})[0]
    results = [op.GatherElements(x, indices, axis=fixed(axis)), indices]
    return results if fixed(keep) else [op.Squeeze(result, [fixed(axis)]) for result in results]


def _argmax(op: Editor, x: ir.Value, axis: ir.Value | None = None, keep: ir.Value | None = None) -> ir.Value:
    if fixed(axis) is not None:
        return op.ArgMax(x, axis=fixed(axis), keepdims=int(bool(fixed(keep))))
    if fixed(keep):
        raise Unsupported("its argmax keeps all axes")
    return op.ArgMax(op.Reshape(x, [-1]), keepdims=0)


def _bitwise_or(op: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    if {a.dtype, b.dtype} - {BOOL, None}:
        raise Unsupported("its bitwise_or is of integers")
    return op.Or(a, b)


def _group_norm(op: Editor, x: ir.Value, scale: ir.Value, bias: ir.Value, *settings: ir.Value) -> ir.Value:
    groups, epsilon = map(fixed, settings[-2:])
    ones, zeros = (op.like(op.constant(np.full(groups, n, np.float32)), x) for n in (1, 0))
    normalized = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), ones, zeros, epsilon=float(epsilon))
    by_channel = op.Reshape(normalized, op.Shape(op.Reshape(x, [0, 0, -1])))
    return op.Reshape(op.Add(op.Mul(by_channel, op.Unsqueeze(scale, [1])), op.Unsqueeze(bias, [1])), op.Shape(x))


def _resize(op: Editor, x: ir.Value, size: ir.Value | None, factors: ir.Value | None, **mode: Any) -> ir.Value:
    if factors is not None and fixed(factors):
        return op.Resize(x, None, np.array([1, 1, *fixed(factors)], np.float32), **mode)
    return op.Resize(x, None, None, op.Concat(op.Slice(op.Shape(x), [0], [2]), size, axis=0), **mode)


def _nearest(op: Editor, x: ir.Value, size: ir.Value | None, factors: ir.Value | None = None) -> ir.Value:
    mode = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(op, x, size, factors, **mode)


def _bicubic(
    op: Editor, x: ir.Value, size: ir.Value | None, align_corners: ir.Value, factors: ir.Value | None = None
) -> ir.Value:
    coordinates = "align_corners" if fixed(align_corners) else "half_pixel"
    return _resize(op, x, size, factors, mode="cubic", coordinate_transformation_mode=coordinates)


_RULES: dict[str, Rule] = {
    "embedding": _embedding,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": _adaptive_average_pool,
    "max": partial(_extreme, "Max"),
    "min": partial(_extreme, "Min"),
    "argmax": _argmax,
    "bitwise_or": _bitwise_or,
    "numpy_T": lambda op, x: op.Transpose(x),
    "native_group_norm": _group_norm,
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    "upsample_bicubic2d": _bicubic,
}
