"""Quantization, with the straight-through estimator of quantization-aware training. Scales stay as they are."""

from typing import Any

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import FLOAT, Tensor


def _per_element(op: Builder, setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    setting = op.cast(setting, FLOAT)
    if block_size:
        return op.Gather(setting, shapes.positions(op, shapes.size(op, x, axis)) / block_size, axis=axis)
    return op.Reshape(setting, []) if setting.dims in ((), (1,)) else shapes.along(op, setting, axis, x.rank)


@gradient("QuantizeLinear", settings=(1, 2))
def quantize(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int,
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


@gradient("DequantizeLinear", settings=(1, 2))
def dequantize(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, *_: Tensor, axis: int, block_size: int = 0, **__: Any
) -> Tensor:
    return op.cast(dy, FLOAT) * _per_element(op, scale, x, axis, block_size)


_PACKED_PRODUCT = "com.microsoft::MatMulNBits"


@lowering(_PACKED_PRODUCT)
def packed_matmul_with_shape(op: Builder, x: Tensor, *packed: Tensor | None, **attributes: Any) -> Tensor:
    """ONNX cannot infer this operator's sizes, so a Reshape states them. The bias is added apart, so that it trains."""
    [y] = op.emit(_PACKED_PRODUCT, [x, *packed[:4]], attributes, [Inferred(x.value.type, None)])
    y = shapes.reshape(op, y, shapes.shape(op, x, 0, -1), attributes["N"])
    return y + packed[4] if len(packed) > 4 else y


@gradient(_PACKED_PRODUCT, settings=(1, 2, 3, 4))
def packed_matmul(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *packed: Tensor | None, **attributes: Any) -> Tensor:
    """Multiplying an identity matrix unpacks the weights, whatever their format."""
    unit = op.cast(shapes.identity(op, op.constant([attributes["K"]])), x.dtype)
    kind = Inferred(x.value.type, (attributes["K"], attributes["N"]))
    [weights] = op.emit(_PACKED_PRODUCT, [unit, *packed], attributes | {"accuracy_level": None}, [kind])
    return shapes.reshape_like(op, op.Gemm(shapes.as_matrix(op, dy), weights, transB=1), x)
