"""ONNX Runtime's operators on weights of a few bits each, which are packed into bytes and scaled in blocks."""

from itertools import pairwise
from typing import Any

import numpy as np

from ortclip.autodiff.late import one_after
from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import FLOAT, Call, Tensor, Unsupported

_PRODUCT, _LOOKUP = "com.microsoft::MatMulNBits", "com.microsoft::GatherBlockQuantized"
_OF_BITSANDBYTES = "com.microsoft::MatMulBnb4"
# An output layer may be a good part of the whole model, so a large matrix is unpacked in pieces.
_MOST_UNPACKED, _MOST_PIECES = 2**22, 8


def _stated(op: Builder, y: Tensor, *parts: Tensor | list[int]) -> Tensor:
    """ONNX cannot infer the sizes of these operators' results, so a Reshape states them."""
    sizes = shapes.vector(op, *parts)
    if sizes.static_dims is not None:
        op.assume(y, [symbol() for _ in range(sizes.static_dims[0])])
    return op.Reshape(y, sizes, allowzero=1)


@lowering(_LOOKUP)
def lookup_with_shape(
    op: Builder, table: Tensor, indices: Tensor, scales: Tensor, *zero_points: Tensor, **attributes: Any
) -> Tensor:
    kind = Inferred(scales.value.type, None)
    [y] = op.emit(_LOOKUP, [table, indices, scales, *zero_points], attributes, [kind])
    axis, sizes = attributes.get("gather_axis", 0) % table.rank, list(table.static_dims or ())
    if not sizes:
        raise Unsupported("the size of its table is not fixed")
    if table.dtype.bitwidth == 8:
        sizes[-1] *= 8 // attributes.get("bits", 4)
    return _stated(op, y, sizes[:axis], shapes.shape(op, indices), sizes[axis + 1 :])


@lowering(_PRODUCT, _OF_BITSANDBYTES)
def packed_matmul_with_shape(
    op: Builder, x: Tensor, *packed: Tensor | None, operator: str, **attributes: Any
) -> Tensor:
    """The bias is added apart, so that it trains."""
    [y] = op.emit(operator, [x, *packed[:4]], attributes, [Inferred(x.value.type, None)])
    y = _stated(op, y, shapes.shape(op, x, 0, -1), [attributes["N"]])
    return y + packed[4] if len(packed) > 4 else y


def _fields(op: Builder, packed: Tensor, bits: int, one: Tensor) -> list[Tensor]:
    """The numbers in each byte, from its lowest bits up. They are not computed before `one` is."""

    def late(number: int) -> Tensor:
        return op.cast(one * number, packed.dtype)

    fields = []
    for shift in range(0, 8, bits):
        field = op.BitShift(packed, late(shift), direction="RIGHT") if shift else packed
        fields.append(op.BitwiseAnd(field, late(2**bits - 1)) if shift + bits < 8 else field)
    return fields


def _interleaved(op: Builder, matrices: list[Tensor], columns: int) -> Tensor:
    """The first column of each matrix, then the second of each, and so on up to a number of columns."""
    joined = op.Flatten(op.Concat(*(op.Unsqueeze(x, [2]) for x in matrices), axis=2), axis=1)
    return joined if joined.dims[1] == columns else op.Slice(joined, [0], [columns], [1])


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
    if zero_points is None:
        zero_points = op.constant(2 ** (bits - 1), packed.dtype)
    else:
        zero_points = _interleaved(op, _fields(op, op.Reshape(zero_points, [N, -1]), bits, op.constant(1.0)), blocks)
    totals: list[Tensor] = []
    pieces = min(-(-N * K // _MOST_UNPACKED), _MOST_PIECES)
    for first, end in pairwise(np.linspace(0, N, pieces + 1).astype(int).tolist()):
        piece, steps, zeros, own = op.Reshape(packed, [N, -1]), op.Reshape(scales, [N, blocks]), zero_points, rows
        if pieces > 1:
            piece, steps, zeros = (op.Slice(t, [first], [end], [0]) if t.rank else t for t in (piece, steps, zeros))
            own = op.Slice(rows, [first], [end], [1])
        parts = _times_fields(op, own, piece, steps, zeros, bits, one_after(op, totals[-1] if totals else dy))
        totals = list(map(op.Add, totals, parts)) if totals else parts
    return shapes.reshape_like(op, _interleaved(op, totals, K), x)


def _times_fields(
    op: Builder, rows: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, bits: int, one: Tensor
) -> list[Tensor]:
    """Each field of the bytes is a matrix of its own. Interleaving their products moves less than interleaving them."""
    outputs, blocks = scales.static_dims or ()
    zeros = op.Reshape(zeros, [-1]) if zeros.rank else op.Expand(zeros, [outputs * blocks])
    fields = _fields(op, op.Reshape(packed, [outputs * blocks, -1]), bits, one)
    scales = op.Reshape(scales, [-1]) * one
    matrices = (op.DequantizeLinear(field, scales, zeros, axis=0) for field in fields)
    return [op.Gemm(rows, op.Reshape(matrix, [outputs, -1])) for matrix in matrices]
