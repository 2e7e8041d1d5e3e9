"""ONNX Runtime's operators on weights of a few bits each, which are packed into bytes and scaled in blocks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ortclip.autodiff.late import one_after
from ortclip.autodiff.registry import gradient, lowering
from ortclip.files import Array
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.runtime_operators import RESULTS
from ortclip.graph.tensor import FLOAT, Call, Tensor, Unsupported

_PRODUCT = "com.microsoft::MatMulNBits"
_OF_BITSANDBYTES = "com.microsoft::MatMulBnb4"
# An output layer may be a good part of the whole model, so a large matrix is unpacked in pieces.
_MOST_UNPACKED, _MOST_PIECES = 2**22, 8


@lowering(_PRODUCT)
def bias_apart(op: Builder, x: Tensor, *packed: Tensor | None, **attributes: Any) -> Tensor | None:
    """So that it trains."""
    if len(packed) < 5:
        return None
    return op.emit(_PRODUCT, [x, *packed[:4]], attributes, [RESULTS[_PRODUCT](x, **attributes)])[0] + packed[4]


@gradient(_OF_BITSANDBYTES, settings=(1, 2))
def any_packed_matmul(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, *_: Any, call: Call, K: int, N: int, **__: Any
) -> Tensor:
    """Multiplying an identity matrix unpacks any format, but takes as long as K rows of the batch would."""
    if not call.attributes.get("transB", 1):
        raise Unsupported("its weight is not transposed; quantize the model with MatMulNBits")
    unit = op.cast(shapes.identity(op, op.constant([K])), FLOAT) * one_after(op, dy)
    operands, kind = [op.cast(unit, x.dtype), *call.inputs[1:]], Inferred(x.value.type, (K, N))
    [weights] = op.emit(call.operator, operands, call.attributes | {"accuracy_level": None}, [kind])
    return shapes.reshape_like(op, op.Gemm(shapes.as_matrix(op, dy), weights, transB=1), x)


@gradient(_PRODUCT, settings=(1, 2, 3, 4))
def packed_matmul(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    call: Call,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    **_: Any,
) -> Tensor:
    """The weights are unpacked when the gradient arrives, and dropped again."""
    if (
        groups is not None
        or 8 % bits
        or call.attributes.get("weight_prepacked")
        or (zero_points is not None and zero_points.is_float)
    ):
        return any_packed_matmul(op, dy, y, x, call=call, K=K, N=N)
    rows, blocks = shapes.as_matrix(op, dy), -(-K // block_size)
    zeros = op.constant(2.0 ** (bits - 1)) if zero_points is None else _unpacked(op, zero_points, bits, N, blocks)
    total, pieces = None, min(-(-N * K // _MOST_UNPACKED), _MOST_PIECES)
    for first, end in pairwise(np.linspace(0, N, pieces + 1).astype(int).tolist()):
        own, parts = rows, [packed, scales, zeros]
        if pieces > 1:
            own = op.Slice(rows, [first], [end], [1])
            parts = [op.Slice(op.Reshape(t, [N, -1]), [first], [end], [0]) if t.rank else t for t in parts]
        matrices = _fields(op, parts, bits, [end - first, blocks], one_after(op, dy if total is None else total))
        total = op.MatMul(own, matrices) if total is None else total + op.MatMul(own, matrices)
    # Interleaving the products moves less than interleaving the matrices would.
    interleaved = op.Flatten(op.Transpose(total, perm=[1, 2, 0]), axis=1)
    return shapes.reshape_like(op, op.Slice(interleaved, [0], [K], [1]) if K % block_size else interleaved, x)


def _places(bits: int, rank: int) -> Array:
    """What a 1 is worth in each field of a byte, along a new axis before those of a tensor of this rank."""
    return (2 ** np.arange(0, 8, bits, dtype=np.float32)).reshape(-1, *[1] * rank)


def _unpacked(op: Builder, zero_points: Tensor, bits: int, outputs: int, blocks: int) -> Tensor:
    places = _places(bits, 0)
    masked = op.BitwiseAnd(op.Reshape(zero_points, [outputs, -1, 1]), (places * (2**bits - 1)).astype(np.uint8))
    return op.Slice(op.Flatten(op.cast(masked, FLOAT) / places, axis=1), [0], [blocks], [1])


def _fields(op: Builder, parts: Sequence[Tensor], bits: int, sizes: list[int], one: Tensor) -> Tensor:
    """A float matrix for each field of the bytes. Nothing large is computed before `one` is.

    A field stays in its place, and its scale and zero point make up for that. `sizes` counts the outputs and blocks.
    """
    (packed, scales, zeros), fields = parts, 8 // bits
    if fields > 1:
        packed = op.BitwiseAnd(packed, op.cast(one * (_places(bits, packed.rank) * (2**bits - 1)), packed.dtype))
    zeros = op.Expand(op.cast(zeros * (one * _places(bits, 2)), packed.dtype), [fields, *sizes])
    scales = scales * (one / _places(bits, scales.rank))
    by_block = op.Reshape(packed, [fields * math.prod(sizes), -1])
    weights = op.DequantizeLinear(by_block, op.Reshape(scales, [-1]), op.Reshape(zeros, [-1]), axis=0)
    return op.Reshape(weights, [fields, sizes[0], -1])
