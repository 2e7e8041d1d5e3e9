"""The operators that only the GPU's lowering has, each defined by its formula in standard operators."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.fusion.canonical.intrinsics import FORMULAS
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import FLOAT, Tensor

PARTIAL_SUMS, WINDOWS = f"{DOMAIN}::PartialSums", f"{DOMAIN}::Windows"
OVER_TAPS, IMPLICIT_GEMM = f"{DOMAIN}::OverTaps", f"{DOMAIN}::ImplicitGemm"
# A part of a sum starts at a multiple of this, so that its loads are aligned.
PART_ALIGNMENT = 64


def partial_sums(op: Builder, x: Tensor, *, axes: Sequence[int], parts: int, centred: int = 0) -> Tensor:
    """[parts, kept elements]: sums over consecutive stretches of the given axes.

    If they are `centred`, they sum the squared distances from the stretch's own mean.
    """
    kept = [axis for axis in range(x.rank) if axis not in axes]
    x = shapes.transpose(op, x, [*axes, *kept])
    length, width = shapes.volume(op, x, 0, len(axes)), shapes.volume(op, x, len(axes))
    stretch, counts = stretches(op, length, parts)
    padded = shapes.pad(op, shapes.reshape(op, x, length, width), shapes.vector(op, 0, stretch * parts - length), [0])
    terms = shapes.reshape(op, padded, parts, stretch, width)
    if centred:
        counts = shapes.reshape(op, counts, parts, 1, 1)
        distances = terms - op.ReduceSum(terms, [1]) / op.cast(op.Max(counts, 1), x.dtype)
        terms = op.Where(op.Unsqueeze(shapes.positions(op, stretch), [1]) < counts, distances * distances, 0)
    return op.ReduceSum(terms, [1], keepdims=0)


def stretches(op: Builder, length: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """How far the parts of a sum lie apart, and how many terms each has."""
    stretch = (length + (parts * PART_ALIGNMENT - 1)) / (parts * PART_ALIGNMENT) * PART_ALIGNMENT
    return stretch, op.Max(op.Min(length - op.Range(0, parts, 1) * stretch, stretch), 0)


def windows(op: Builder, x: Tensor, sizes: Tensor, *, fill: float, **window: Sequence[int]) -> Tensor:
    """[batch, *sizes, *kernel, channels]: what a window covers at each of its places on a channels-last image."""
    rank, wide = x.rank - 2, op.cast(x, FLOAT)
    y = shapes.pad(op, wide, [0] * rank + [1] * rank, range(1, rank + 1), fill)
    for axis in reversed(range(rank)):
        taps = np.arange(window["kernel"][axis]) * window["dilations"][axis] - window["pads"][axis]
        places = op.Unsqueeze(shapes.positions(op, op.Gather(sizes, [axis])), [1]) * window["strides"][axis] + taps
        size = shapes.size(op, x, axis + 1)
        y = op.Gather(y, op.Where(places < 0, size, op.Min(places, size)), axis=axis + 1)
    order = [0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1]
    return op.cast(shapes.transpose(op, y, order), x.dtype)


def over_taps(op: Builder, x: Tensor, *, combine: str, to: int) -> Tensor:
    """Reduces the short second axis with a binary operator."""
    count = x.dims[1]
    assert isinstance(count, int)
    taps = (op.Gather(x, tap, axis=1) for tap in range(count))
    return op.cast(functools.reduce(functools.partial(op.arithmetic, combine), taps), ir.DataType(to))


def implicit_gemm(op: Builder, a: Tensor, b: Tensor, *, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A batch of matmuls that reads its operands through their views, and writes its result reshaped and transposed."""
    return shapes.transpose(op, op.Reshape(op.MatMul(a, b), list(shape)), order)


FORMULAS.update({PARTIAL_SUMS: partial_sums, WINDOWS: windows, OVER_TAPS: over_taps, IMPLICIT_GEMM: implicit_gemm})
