"""Slices and gathers.

Scatters here are ScatterElements: on several threads, the CPU's ScatterND loses updates to repeated indices.
"""

from typing import Any

from ortclip.autodiff.gradient_types import widened
from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import BOOL, DOUBLE, INT64, Call, Tensor, Unsupported


def scatter_sum(op: Builder, values: Tensor, indices: Tensor, sizes: Tensor, axis: int) -> Tensor:
    """Adds `values` to zeros of the given sizes, in at least float32: a frequent token has thousands of terms."""
    wide = widened(op, values)
    zeros = shapes.full(op, sizes, 0, wide.dtype)
    return op.cast(op.ScatterElements(zeros, indices, wide, axis=axis, reduction="add"), values.dtype)


def scatter_rows(op: Builder, rows: Tensor, indices: Tensor, length: Tensor, axis: int) -> Tensor:
    """Adds slice i of `rows` along `axis` to slice `indices[i]` of zeros that are `length` long there."""
    sizes = shapes.vector(op, shapes.shape(op, rows, 0, axis), length, shapes.shape(op, rows, axis + 1))
    along_axis = [-1 if other == axis else 1 for other in range(rows.rank)]
    everywhere = op.Expand(op.Reshape(indices, along_axis), shapes.shape(op, rows))
    return scatter_sum(op, rows, everywhere, sizes, axis)


def flat_positions(op: Builder, x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, int]:
    """Turns GatherND's indices into positions along the leading axes of `x`, flattened, and counts those axes."""
    if not isinstance(depth := indices.dims[-1], int):
        raise Unsupported("the last size of its indices is not fixed")
    leading = batch_dims + depth
    numbered = shapes.reshape(
        op, shapes.positions(op, shapes.volume(op, x, 0, leading)), shapes.shape(op, x, 0, leading)
    )
    return op.Reshape(op.GatherND(numbered, op.cast(indices, INT64), batch_dims=batch_dims), [-1]), leading


@gradient("Gather")
def gather(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= x.rank
    count = op.Reshape(op.Size(indices), [1])
    sizes = shapes.vector(op, shapes.shape(op, x, 0, axis), count, shapes.shape(op, x, axis + 1))
    return scatter_rows(op, op.Reshape(dy, sizes, allowzero=1), indices, shapes.size(op, x, axis), axis)


@gradient("GatherElements")
def gather_elements(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return scatter_sum(op, dy, indices, shapes.shape(op, x), axis)


@gradient("GatherND")
def gather_nd(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    rows, leading = flat_positions(op, x, indices, batch_dims)
    dy = shapes.reshape(op, dy, shapes.shape(op, rows), shapes.volume(op, x, leading))
    return shapes.reshape_like(op, scatter_rows(op, dy, rows, shapes.volume(op, x, 0, leading), 0), x)


@gradient("Compress")
def compress(op: Builder, dy: Tensor, y: Tensor, x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    length = shapes.volume(op, x) if axis is None else shapes.size(op, x, axis)
    kept = op.Compress(shapes.positions(op, length), condition, axis=0)
    return shapes.reshape_like(op, scatter_rows(op, dy, kept, length, (axis or 0) % dy.rank), x)


@gradient("TopK")
def top_k(op: Builder, dy: Tensor, y: Tensor, x: Tensor, k: Tensor, *, axis: int, call: Call, **_: Any) -> Tensor:
    return op.ScatterElements(shapes.zeros_like(op, x), call.outputs[1], dy, axis=axis)


@gradient("Unique")
def unique(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int | None, sorted: int) -> Tensor:
    first_seen = op.emit("Unique", [x], {"axis": axis, "sorted": sorted}, outputs=4)[1]
    length = shapes.volume(op, x) if axis is None else shapes.size(op, x, axis)
    return shapes.reshape_like(op, scatter_rows(op, dy, first_seen, length, (axis or 0) % dy.rank), x)


@gradient("OneHot", settings=(0, 1))
def one_hot(
    op: Builder, dy: Tensor, y: Tensor, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int
) -> tuple[Tensor | None, ...]:
    hot = op.cast(op.OneHot(indices, depth, [0.0, 1.0], axis=axis), BOOL)
    sums = (op.ReduceSum(op.Reshape(part, [-1])) for part in (op.Where(hot, 0, dy), op.Where(hot, dy, 0)))
    return None, None, op.Concat(*sums, axis=0)


@gradient("Slice")
def slice_(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    sliced = range((starts.static_dims or (x.rank,))[0]) if axes is None else axes.integers()
    for i, axis in enumerate(axis % x.rank for axis in sliced):
        length = shapes.size(op, x, axis)
        start, end = (op.cast(op.Gather(bound, [i]), INT64) for bound in (starts, ends))
        step = op.constant([1]) if steps is None else op.cast(op.Gather(steps, [i]), INT64)
        if step.constant is not None and step.constant.item() == 1:
            before = op.Min(op.Max(op.Where(start < 0, start + length, start), 0), length)
            dy = shapes.pad(op, dy, shapes.vector(op, before, length - before - shapes.size(op, dy, axis)), [axis])
        else:  # slicing the positions themselves leaves every rule of clamping to Slice
            positions = op.Slice(shapes.positions(op, length), start, end, [0], step)
            dy = scatter_rows(op, dy, positions, length, axis)
        op.assume(dy, [x.dims[other] if other == axis else dim for other, dim in enumerate(y.dims)])
        y = dy
    return dy


@lowering("Pad")
def pad_every_axis(
    op: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str
) -> Tensor | None:
    return None if axes is None else shapes.pad(op, x, pads, axes.integers(), value, mode=mode)


@gradient("Pad")
def pad(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> tuple[Tensor | None, ...]:
    if axes is not None:
        raise Unsupported("its axes are computed while the model runs")
    d_value = None if value is None else shapes.zeros_like(op, value)
    if mode == "constant":
        if value is not None:
            added = op.Pad(shapes.zeros_like(op, x), pads, op.constant(1, x.dtype))
            d_value = shapes.reshape_like(op, shapes.total(op, op.Reshape(dy * added, [-1]), [0]), value)
        return op.Pad(dy, -pads), None, d_value
    for axis in range(x.rank):
        ends, length = op.Gather(pads, [axis, axis + x.rank]), shapes.size(op, x, axis)
        if ends.constant is None or ends.constant.any():
            # Padding the positions themselves says where each element came from. CUDA pads no integers.
            sources = op.Pad(op.cast(shapes.positions(op, length), DOUBLE), ends, mode=mode)
            dy = scatter_rows(op, dy, op.cast(sources, INT64), length, axis)
    return dy, None, d_value


@lowering("CenterCropPad")
def center_crop_pad(op: Builder, x: Tensor, sizes: Tensor, *, axes: list[int] | None) -> Tensor:
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    growth = op.cast(sizes, INT64) - op.Gather(shapes.shape(op, x), axes)
    before = growth / 2  # rounds towards zero, so the odd element is added or cut at the end
    return shapes.pad(op, x, shapes.vector(op, before, growth - before), axes)
