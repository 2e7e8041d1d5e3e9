"""Convolutions and MaxPool on channels-last images, as matmuls and reductions over windows that are never stored.

All functions take and give channels-last images. Weights are in ONNX's order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.rules.convolution import Window
from ortclip.backends.gpu.lowering import reductions
from ortclip.backends.gpu.lowering.channels_last import to_last
from ortclip.backends.gpu.schedule.intrinsics import IMPLICIT_GEMM, OVER_TAPS, WINDOWS
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.files import Array
from ortclip.fusion.canonical.intrinsics import intrinsic
from ortclip.fusion.canonical.matmul import gemm
from ortclip.graph.dims import Dim, Dims, product
from ortclip.graph.tensor import FLOAT, Tensor

# A kernel has a line of code for each tap that it reduces over.
MOST_TAPS = 64


def convolution(op: GpuTrace, x: Tensor, w: Tensor, window: Window, group: int, sizes: Dims) -> Tensor:
    """`sizes` are the result's spatial ones."""
    x, filters = _aligned(op, x, group), _aligned(op, to_last(op, w), group)
    filters = op.reshaped(filters, [group, _fixed(w.dims[0]) // group, math.prod(window.kernel), filters.dims[-1]])
    return op.reshaped(_filtered(op, x, filters, window, sizes), [x.dims[0], *sizes, w.dims[0]])


def transposed_convolution(op: GpuTrace, x: Tensor, w: Tensor, window: Window, group: int, sizes: Dims) -> Tensor:
    phases = _Phases.of(window, sizes)
    inner, outer = _fixed(w.dims[0]) // group, _fixed(w.dims[1])
    w = op.reshaped(w, [group, inner, outer, math.prod(window.kernel)])
    if phases.taps.ravel().tolist() != list(range(_fixed(w.dims[3]))):
        w = op.Gather(op.Pad(w, [0] * 7 + [1]), phases.taps.ravel(), axis=3)  # the tap -1 is a zero
    w = op.reshaped(w, [group, inner, outer, *phases.taps.shape])
    filters = op.reshaped(op.transposed(w, [0, 4, 2, 3, 1]), [group, phases.count * outer, len(phases.taps), inner])
    y = _filtered(op, x, filters, phases.window, phases.sizes)
    y = op.reshaped(y, [y.dims[0], group, phases.count, outer])
    y = op.reshaped(op.transposed(y, [0, 2, 1, 3]), [x.dims[0], *phases.sizes, *phases.counts, group * outer])
    return phases.interleaved(op, y, window.strides, sizes)


def weight_gradient(op: GpuTrace, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    places, taps = product(dy.dims[:-1]), math.prod(window.kernel)
    dims = [dy.dims[-1], _fixed(x.dims[-1]) // group, *window.kernel]
    x, dy, filters = _aligned(op, x, group), op.stored(dy), _fixed(dy.dims[-1]) // group
    patches, depth = _windows(op, x, window, dy.dims[1:-1]), _fixed(x.dims[-1]) // group
    if depth == 1 and taps <= MOST_TAPS:
        by_filter = op.transposed(op.reshaped(dy, [places, 1, group, filters]), [0, 1, 3, 2])
        terms = op.cast(op.reshaped(patches, [places, taps, 1, group]), FLOAT) * op.cast(by_filter, FLOAT)
        dw = op.cast(op.transposed(reductions.total(op, terms, [0]), [0, 3, 2, 1]), x.dtype)
        return op.stored(op.reshaped(dw, dims))
    if _is_plain_matmul(window, group):
        dw = op.Gemm(op.reshaped(dy, [places, filters]), op.reshaped(patches, [places, taps * depth]), transA=1)
        dw = op.transposed(op.reshaped(dw, [filters, taps, depth]), [0, 2, 1])
    else:
        by_filter = op.transposed(op.reshaped(dy, [places, group, filters]), [1, 2, 0])
        by_place = _by_group(op, patches, places, taps, group)
        dw = _implicit_gemm(op, by_filter, by_place, [group * filters, taps, depth], [0, 2, 1])
    return op.reshaped(dw if depth == dims[1] else op.Slice(dw, [0], [dims[1]], [1]), dims)


def max_pool(op: GpuTrace, x: Tensor, window: Window, sizes: Dims) -> Tensor:
    candidates = _taps_of(op, x, window, sizes, -math.inf)
    return op.reshaped(_over_taps(op, "Max", candidates, x.dtype), [x.dims[0], *sizes, x.dims[-1]])


def max_pool_gradient(op: GpuTrace, x: Tensor, dy: Tensor, window: Window, dtype: ir.DataType) -> Tensor:
    """Each element gathers from the windows that it has won. The first of a tie wins."""
    sizes, count = dy.dims[1:-1], math.prod(window.kernel)
    y = op.reshaped(max_pool(op, x, window, sizes), [product(dy.dims[:-1]), 1, dy.dims[-1]])
    is_largest = op.Equal(op.cast(_taps_of(op, x, window, sizes, math.nan), FLOAT), op.cast(y, FLOAT))
    numbers = op.reshaped(op.cast(op.Range(0, count, 1), FLOAT), [count, 1])
    winners = _over_taps(op, "Min", op.Where(is_largest, numbers, float(count)), ir.DataType.INT8)
    phases = _Phases.of(window, x.dims[1:-1])
    shape = [product([x.dims[0], *phases.sizes]), len(phases.taps), 1, x.dims[-1]]
    winners, shares = (
        op.reshaped(op.cast(_taps_of(op, image, phases.window, phases.sizes, 0), FLOAT), shape)
        for image in (op.reshaped(winners, dy.dims), dy)
    )
    has_won = op.Equal(winners, phases.taps[..., None].astype(np.float32))
    dx = _over_taps(op, "Add", op.Where(has_won, shares, 0), dtype)
    dx = op.reshaped(dx, [x.dims[0], *phases.sizes, *phases.counts, x.dims[-1]])
    return phases.interleaved(op, dx, window.strides, x.dims[1:-1])


@dataclass(frozen=True)
class _Phases:
    """The transpose of a strided window, as a plain window with one result for each remainder of the stride."""

    window: Window
    sizes: list[int]
    # Of the remainders along each axis, up to the last that any tap reaches.
    counts: list[int]
    # For each tap of the plain window and each phase, the number of the strided window's tap, or -1.
    taps: Array

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @classmethod
    def of(cls, strided: Window, sizes: Dims) -> "_Phases":
        table, firsts, steps, rank = np.zeros((), np.int64), [], [], len(sizes)
        for length, stride, dilation, pad in zip(
            strided.kernel, strided.strides, strided.dilations, strided.pads, strict=False
        ):
            shifts, phases = np.divmod(np.arange(length) * dilation - pad, stride)
            offsets = shifts.max() - shifts
            firsts.append(int(shifts.max()))
            steps.append(max(int(np.gcd.reduce(offsets)), 1))
            own = np.full((offsets.max() // steps[-1] + 1, phases.max() + 1), -1)
            own[offsets // steps[-1], phases] = np.arange(length)
            outer = table[..., None, None]
            table = np.where((outer < 0) | (own < 0), -1, outer * length + own)
        table = table.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        window = Window(list(table.shape[:rank]), [1] * rank, steps, firsts * 2)
        blocks = [-(-_fixed(size) // stride) for size, stride in zip(sizes, strided.strides, strict=True)]
        return cls(window, blocks, list(table.shape[rank:]), table.reshape(math.prod(window.kernel), -1))

    def interleaved(self, op: GpuTrace, y: Tensor, strides: Sequence[int], sizes: Dims) -> Tensor:
        """The image, put together from [batch, *blocks, *phases, channels]."""
        rank = len(sizes)
        if any(missing := [stride - count for stride, count in zip(strides, self.counts, strict=True)]):
            y = op.Pad(y, [0] * (y.rank + 1 + rank) + [*missing, 0])
        order = [axis for block in range(1, rank + 1) for axis in (block, block + rank)]
        covered = [blocks * stride for blocks, stride in zip(self.sizes, strides, strict=True)]
        y = op.reshaped(op.transposed(y, [0, *order, y.rank - 1]), [y.dims[0], *covered, y.dims[-1]])
        ends = list(map(_fixed, sizes))
        return y if covered == ends else op.Slice(y, [0] * rank, ends, list(range(1, rank + 1)))


def _filtered(op: GpuTrace, x: Tensor, filters: Tensor, window: Window, sizes: Sequence[Dim]) -> Tensor:
    """[places, groups, filters], from filters of [groups, filters, taps, channels of a group]."""
    (group, count, taps, depth), places = map(_fixed, filters.dims), product([x.dims[0], *sizes])
    patches = _windows(op, x, window, sizes)
    if depth == 1 and taps <= MOST_TAPS:
        weights = op.stored(op.transposed(op.reshaped(filters, [group, count, taps]), [2, 1, 0]))
        terms = op.cast(op.reshaped(patches, [places, taps, 1, group]), FLOAT) * op.cast(weights, FLOAT)
        return op.transposed(_over_taps(op, "Add", terms, x.dtype), [0, 2, 1])
    if _is_plain_matmul(window, group):
        rows, filters = op.reshaped(patches, [places, taps * depth]), op.reshaped(filters, [count, taps * depth])
        return gemm(op, rows, filters, False, True, op.cast)
    filters = op.reshaped(filters, [group, count, taps * depth])
    # Without tensor cores, neighbouring threads read neighbouring filters.
    columns = op.transposed(filters if x.dtype == FLOAT else op.stored(filters), [0, 2, 1])
    columns = op.stored(columns) if x.dtype == FLOAT else columns
    return _implicit_gemm(op, _by_group(op, patches, places, taps, group), columns, [group, places, count], [1, 0, 2])


def _is_plain_matmul(window: Window, group: int) -> bool:
    """Windows that do not overlap are no larger than the image, so the vendor's library can have them whole."""
    return group == 1 and all(length <= stride for length, stride in zip(window.kernel, window.strides, strict=True))


def _by_group(op: GpuTrace, patches: Tensor, places: Dim, taps: int, group: int) -> Tensor:
    depth = _fixed(patches.dims[-1]) // group
    apart = op.transposed(op.reshaped(patches, [places, taps, group, depth]), [2, 0, 1, 3])
    return op.reshaped(apart, [group, places, taps * depth])


def _aligned(op: GpuTrace, x: Tensor, group: int) -> Tensor:
    """Fills the channels up with zeros, so that they are loaded as vectors. Three colours become four."""
    channels = _fixed(x.dims[-1])
    missing = -channels % (4 if channels <= 4 else 8)
    return op.Pad(x, [0] * (2 * x.rank - 1) + [missing]) if missing and group == 1 and channels > 1 else x


def _windows(op: GpuTrace, x: Tensor, window: Window, sizes: Sequence[Dim], fill: float = 0) -> Tensor:
    dims, pads = [x.dims[0], *sizes, *window.kernel, x.dims[-1]], window.pads[: len(sizes)]
    if set(window.kernel + window.strides) == {1} and not any(pads) and tuple(sizes) == x.dims[1:-1]:
        return op.reshaped(op.stored(x), dims)
    settings = {"kernel": window.kernel, "strides": window.strides, "dilations": window.dilations, "pads": pads}
    return intrinsic(op, WINDOWS, [op.stored(x), op.sizes(tuple(sizes))], x.dtype, dims, fill=float(fill), **settings)


def _taps_of(op: GpuTrace, x: Tensor, window: Window, sizes: Sequence[Dim], fill: float) -> Tensor:
    shape = [product([x.dims[0], *sizes]), math.prod(window.kernel), x.dims[-1]]
    return op.reshaped(_windows(op, x, window, sizes, fill), shape)


def _over_taps(op: GpuTrace, operator: str, terms: Tensor, dtype: ir.DataType) -> Tensor:
    dims = [terms.dims[0], *terms.dims[2:]]
    return intrinsic(op, OVER_TAPS, [op.cast(terms, FLOAT)], dtype, dims, combine=operator, to=int(dtype))


def _implicit_gemm(op: GpuTrace, a: Tensor, b: Tensor, dims: Sequence[Dim], order: Sequence[int]) -> Tensor:
    shape = [dim if isinstance(dim, int) else -1 for dim in dims]
    return intrinsic(op, IMPLICIT_GEMM, [a, b], a.dtype, [dims[axis] for axis in order], shape=shape, order=order)


def _fixed(size: Dim) -> int:
    assert isinstance(size, int)
    return size
