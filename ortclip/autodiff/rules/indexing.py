"""Slices and gathers.

Scatters here are ScatterElements: on several threads, the CPU's ScatterND loses updates to repeated indices.
"""

from ortclip.autodiff.registry import gradient
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor, Unsupported


def scatter_rows(op: Builder, rows: Tensor, indices: Tensor, length: Tensor, axis: int) -> Tensor:
    """Adds slice i of `rows` along `axis` to slice `indices[i]` of zeros that are `length` long there."""
    sizes = shapes.vector(op, shapes.shape(op, rows, 0, axis), length, shapes.shape(op, rows, axis + 1))
    along_axis = [-1 if other == axis else 1 for other in range(rows.rank)]
    everywhere = op.Expand(op.Reshape(indices, along_axis), shapes.shape(op, rows))
    return op.ScatterElements(shapes.full(op, sizes, 0, rows.dtype), everywhere, rows, axis=axis, reduction="add")


@gradient("Gather")
def gather(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= x.rank
    count = op.Reshape(op.Size(indices), [1])
    sizes = shapes.vector(op, shapes.shape(op, x, 0, axis), count, shapes.shape(op, x, axis + 1))
    return scatter_rows(op, op.Reshape(dy, sizes, allowzero=1), indices, shapes.size(op, x, axis), axis)


@gradient("GatherElements")
def gather_elements(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return op.ScatterElements(shapes.zeros_like(op, x), indices, dy, axis=axis, reduction="add")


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
            dy = op.Pad(dy, shapes.vector(op, before, length - before - shapes.size(op, dy, axis)), None, [axis])
        else:  # slicing the positions themselves leaves every rule of clamping to Slice
            positions = op.Slice(op.Range(0, op.Squeeze(length), 1), start, end, [0], step)
            dy = scatter_rows(op, dy, positions, length, axis)
        op.assume(dy, [x.dims[other] if other == axis else dim for other, dim in enumerate(y.dims)])
        y = dy
    return dy


@gradient("Pad")
def pad(op: Builder, dy: Tensor, y: Tensor, x: Tensor, pads: Tensor, *rest: Tensor | None, mode: str) -> Tensor:
    if mode != "constant":
        raise Unsupported(f"its mode {mode!r} is not supported")
    return op.Pad(dy, -pads, None, *rest[1:])
