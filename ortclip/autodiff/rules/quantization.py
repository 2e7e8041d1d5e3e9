"""Quantization, with the straight-through estimator of quantization-aware training. Scales stay as they are."""

from functools import partial
from typing import Any

from ortclip.autodiff.barriers import one_after
from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.reverse_mode import through
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT, Call, Tensor


def _per_element(op: Builder, setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    setting = op.cast(setting, FLOAT)
    if block_size:
        return op.Gather(setting, shapes.positions(op, shapes.size(op, x, axis)) / block_size, axis=axis)
    return op.Reshape(setting, []) if setting.dims in ((), (1,)) else shapes.along(op, setting, axis, x.rank)


@gradient("QuantizeLinear", "com.microsoft::QuantizeLinear", settings=(1, 2))
def quantize(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **_: Any,
) -> Tensor:
    step = _per_element(op, scale, x, axis, block_size)
    level = op.cast(x, FLOAT) / step
    level = level if y.dtype.is_floating_point() else op.Round(level)
    if zero_point is not None:
        level += _per_element(op, zero_point, x, axis, block_size)
    saturated = (level < float(y.dtype.min)) | (level > float(y.dtype.max))
    return op.cast(op.Where(saturated, 0, dy / step), x.dtype)


@gradient("DequantizeLinear", "com.microsoft::DequantizeLinear", settings=(1, 2))
def dequantize(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    *_: Tensor,
    axis: int = 1,
    block_size: int = 0,
    **__: Any,
) -> Tensor:
    return op.cast(dy, FLOAT) * _per_element(op, scale, x, axis, block_size)


@gradient("DynamicQuantizeLinear", several_outputs=True)
def quantize_dynamically(op: Builder, dys: tuple[Tensor | None, ...], ys: tuple[Tensor, ...], x: Tensor) -> Tensor:
    """The scale cancels when the result is dequantized, so it counts as a constant."""
    return shapes.zeros_like(op, x) if dys[0] is None else dys[0] / ys[1]


def _levels(op: Builder, x: Tensor, zero_point: Tensor | None, axis: int, dy: Tensor) -> Tensor:
    """The integers as floats. A vector of zero points lies along `axis`."""
    levels = op.DequantizeLinear(x, one_after(op, dy))
    if zero_point is None:
        return levels
    return levels - (op.cast(zero_point, FLOAT) if zero_point.rank > 1 else _per_element(op, zero_point, x, axis, 0))


@gradient("MatMulInteger", settings=(2, 3))
def integer_matmul(
    op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> list[Tensor | None]:
    return through(op, dy, op.MatMul, _levels(op, a, a_zero, -2, dy), _levels(op, b, b_zero, -1, dy))


@gradient("ConvInteger", settings=(2, 3))
def integer_conv(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    call: Call,
    **_: Any,
) -> list[Tensor | None]:
    conv = partial(op.Conv, **call.attributes)
    return through(op, dy, conv, _levels(op, x, x_zero, 1, dy), _levels(op, w, w_zero, 0, dy))


@lowering("com.microsoft::MatMulIntegerToFloat")
def scaled_integer_matmul(
    op: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = op.cast(op.MatMulInteger(a, b, a_zero, b_zero), FLOAT) * (a_scale * b_scale)
    return y if bias is None else y + bias


@lowering("com.microsoft::DynamicQuantizeMatMul")
def dynamic_integer_matmul(op: Builder, x: Tensor, b: Tensor, b_scale: Tensor, *rest: Tensor | None) -> Tensor:
    a, a_scale, a_zero = op.emit("DynamicQuantizeLinear", [x], outputs=3)
    return scaled_integer_matmul(op, a, b, a_scale, b_scale, a_zero, *rest)
