"""ONNX Runtime's operators on weights of a few bits each, which are packed into bytes and scaled in blocks."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ortclip.autodiff.barriers import constant_after, gate, one_after
from ortclip.autodiff.registry import gradient, lowering
from ortclip.files import Array
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.runtime_operators import RESULTS
from ortclip.graph.tensor import FLOAT, Call, Tensor, Unsupported

_NBITS = "com.microsoft::MatMulNBits"
_OF_BITSANDBYTES = "com.microsoft::MatMulBnb4"
# An output layer may be a good part of the whole model, so a large matrix is unpacked in pieces.
_MOST_UNPACKED, _MOST_PIECES = 2**22, 8


class _Packed(NamedTuple):
    levels: Tensor
    scales: Tensor
    # As floats, one for each block. None stands for the middle level.
    zeros: Tensor | None


@lowering(_NBITS)
def bias_apart(op: Builder, x: Tensor, *packed: Tensor | None, **attributes: Any) -> Tensor | None:
    """Splits the bias off the quantized matmul, so that it trains."""
    if len(packed) < 5:
        return None
    return op.emit(_NBITS, [x, *packed[:4]], attributes, [RESULTS[_NBITS](x, **attributes)])[0] + packed[4]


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


@gradient(_NBITS, settings=(1, 2, 3, 4))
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
    has_float_zeros = zero_points is not None and zero_points.is_float
    if groups is not None or 8 % bits or call.attributes.get("weight_prepacked") or has_float_zeros:
        return any_packed_matmul(op, dy, y, x, call=call, K=K, N=N)
    rows, blocks = shapes.as_matrix(op, dy), -(-K // block_size)
    zeros = None if zero_points is None else _unpacked(op, zero_points, bits, N, blocks)
    total, pieces = None, min(-(-N * K // _MOST_UNPACKED), _MOST_PIECES)
    for first, end in pairwise(np.linspace(0, N, pieces + 1).astype(int).tolist()):
        late = partial(constant_after, op, gate(op, dy if total is None else total))
        own, weights = rows, _Packed(packed, scales, zeros)
        if pieces > 1:
            own, start = op.Slice(rows, [first], [end], [1]), late(np.array([first]))
            cut = partial(_piece, op, N, start, range(first, end))
            weights = _Packed(cut(packed), cut(scales), None if zeros is None else cut(zeros))
        matmul = op.MatMul(own, _fields(op, weights, bits, [end - first, blocks], late))
        total = matmul if total is None else total + matmul
    # Interleaving the results moves less than interleaving the matrices would.
    interleaved = op.Transpose(total, perm=[1, 2, 0])
    if K % block_size:
        interleaved = op.Slice(op.Flatten(interleaved, axis=1), [0], [K], [1])
    return shapes.reshape_like(op, interleaved, x)


def _piece(op: Builder, count: int, start: Tensor, outputs: range, x: Tensor) -> Tensor:
    """`start` is the first of the outputs, but known too late for the runtime to keep a copy of the piece."""
    x = x if x.dims[0] == count else op.Reshape(x, [count, -1])
    return op.Reshape(op.Slice(x, start, [outputs.stop], [0]), [len(outputs), *(x.static_dims or ())[1:]])


def _places(bits: int, rank: int) -> Array:
    """What a 1 is worth in each field of a byte, along a new axis before those of a tensor of this rank."""
    return (2 ** np.arange(0, 8, bits, dtype=np.uint8)).reshape(-1, *[1] * rank)


def _unpacked(op: Builder, zero_points: Tensor, bits: int, outputs: int, blocks: int) -> Tensor:
    places = _places(bits, 0)
    masked = op.BitwiseAnd(op.Reshape(zero_points, [outputs, -1, 1]), places * (2**bits - 1))
    return op.Slice(op.Flatten(op.cast(masked, FLOAT) / places.astype(np.float32), axis=1), [0], [blocks], [1])


def _fields(op: Builder, weights: _Packed, bits: int, sizes: list[int], late: Callable[[Array], Tensor]) -> Tensor:
    """A float matrix for each field of the bytes. `sizes` counts the outputs and the blocks.

    A field stays in its place in the byte, and its scale and zero point make up for that.
    """
    (levels, scales, zeros), fields = weights, 8 // bits
    if fields > 1:
        levels = op.BitwiseAnd(levels, late(_places(bits, levels.rank) * (2**bits - 1)))
    if zeros is None:
        zeros = op.Expand(late(_places(bits, 2) * 2 ** (bits - 1)), [fields, *sizes])
    else:
        zeros = op.cast(zeros * late(_places(bits, 2).astype(np.float32)), levels.dtype)
    scales *= late((1 / _places(bits, scales.rank)).astype(scales.dtype.numpy()))
    by_block = op.Reshape(levels, [fields * math.prod(sizes), -1])
    matrices = op.DequantizeLinear(by_block, op.Reshape(scales, [-1]), op.Reshape(zeros, [-1]), axis=0)
    return op.Reshape(matrices, [fields, sizes[0], -1])
