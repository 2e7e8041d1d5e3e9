"""The types and sizes of results that ONNX cannot infer: those of the runtime's own operators that a step keeps."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import Tensor, Unsupported, qualified_name


def _product(x: Tensor, *_: Tensor | None, N: int = 0, **__: Any) -> Inferred:
    return Inferred(x.value.type, x.known_dims and (*x.dims[:-1], N))


def _lookup(
    table: Tensor, indices: Tensor, scales: Tensor, *_: Tensor | None, gather_axis: int = 0, bits: int = 4, **__: Any
) -> Inferred:
    if not table.static_dims or indices.known_dims is None:
        return Inferred(scales.value.type, None)
    per_element = 8 // bits if table.dtype.bitwidth == 8 else 1
    sizes, axis = (*table.static_dims[:-1], table.static_dims[-1] * per_element), gather_axis % table.rank
    return Inferred(scales.value.type, (*sizes[:axis], *indices.dims, *sizes[axis + 1 :]))


def _quantized(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, **_: Any) -> Inferred:
    return Inferred(ir.TensorType(ir.DataType.UINT8 if zero_point is None else zero_point.dtype), x.known_dims)


def _dequantized(x: Tensor, scale: Tensor, *_: Tensor | None, **__: Any) -> Inferred:
    return Inferred(scale.value.type, x.known_dims)


RESULTS: dict[str, Callable[..., Inferred]] = {
    "com.microsoft::MatMulNBits": _product,
    "com.microsoft::MatMulBnb4": _product,
    "com.microsoft::GatherBlockQuantized": _lookup,
    "com.microsoft::QuantizeLinear": _quantized,
    "com.microsoft::DequantizeLinear": _dequantized,
}


def result_of(node: ir.Node, inputs: Sequence[Tensor | None]) -> Inferred:
    if len(inputs) < 2 + (node.op_type == "GatherBlockQuantized") or None in inputs[:2]:
        raise Unsupported("it lacks an input")
    return RESULTS[qualified_name(node)](*inputs, **{name: given.value for name, given in node.attributes.items()})
