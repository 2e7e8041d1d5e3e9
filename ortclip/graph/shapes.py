"""Idioms for shapes that may be dynamic. Each emits constants where the sizes are fixed."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, product, symbol
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Operand, Tensor


def shape(op: Builder, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    """The sizes of axes start:end, as a vector."""
    if x.known_dims is not None and all(isinstance(dim, int) for dim in x.dims[start:end]):
        return op.constant(np.array(x.dims[start:end], np.int64))
    return op.Shape(x, start=start or None, end=end)


def size(op: Builder, x: Tensor, axis: int) -> Tensor:
    """The size of one axis, as a vector of one element."""
    return shape(op, x, axis % x.rank, axis % x.rank + 1)


def is_empty(x: Tensor) -> bool:
    """Whether it is certain to have no elements."""
    return 0 in (x.known_dims or ())


def vector(op: Builder, *parts: Tensor | Sequence[int] | int) -> Tensor:
    """Joins sizes and vectors of sizes."""
    pieces = [p if isinstance(p, Tensor) else op.constant(np.array(p, np.int64).reshape(-1)) for p in parts]
    known = [piece.constant for piece in pieces if piece.constant is not None]
    if len(known) == len(pieces):
        return op.constant(np.concatenate([np.empty(0, np.int64), *known]))
    return pieces[0] if len(pieces) == 1 else op.Concat(*pieces, axis=0)


def reshape_like(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    if like.known_dims is not None:
        if x.known_dims == like.dims:
            return x
        sizes = [dim if isinstance(dim, int) else -1 for dim in like.dims]
        if sizes.count(-1) <= 1 and 0 not in sizes:  # reading the shape would keep `like` in memory
            return op.assume(op.Reshape(x, sizes), like.dims)
    return op.assume(op.Reshape(x, shape(op, like), allowzero=1), like.known_dims)


def expand_like(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    if like.known_dims is not None and x.known_dims == like.dims:
        return x
    return op.assume(op.Expand(x, shape(op, like)), like.known_dims)


def full(op: Builder, sizes: Tensor, value: float, dtype: ir.DataType) -> Tensor:
    # Not ConstantOfShape, which lacks 16-bit types on some providers.
    return op.Expand(op.constant(value, dtype), sizes)


def zeros_like(op: Builder, x: Tensor) -> Tensor:
    return op.assume(full(op, shape(op, x), 0, x.dtype), x.known_dims)


def as_matrix(op: Builder, x: Tensor) -> Tensor:
    """Folds all axes but the last into one."""
    return op.Flatten(x, axis=-1) if x.known_dims is None else x if x.rank == 2 else op.Flatten(x, axis=x.rank - 1)


def swap_axes(op: Builder, x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return op.Transpose(x, perm=order)


def total(op: Builder, x: Tensor, axes: Sequence[int] | Tensor, *, keepdims: bool = False) -> Tensor:
    """A sum that accumulates in at least float32. With no axes it sums nothing."""
    if not isinstance(axes, Tensor) and not axes:
        return x
    wide = op.cast(x, FLOAT) if x.dtype in HALF_TYPES else x
    maybe_empty = isinstance(axes, Tensor) or None
    return op.cast(op.ReduceSum(wide, axes, keepdims=keepdims, noop_with_empty_axes=maybe_empty), x.dtype)


def element_count(op: Builder, x: Tensor, axes: Sequence[int], dtype: ir.DataType) -> Tensor:
    """How many elements lie along `axes`, as a scalar."""
    count = product(x.dims[axis] for axis in axes)
    if isinstance(count, int):
        return op.constant(count, dtype)
    return op.cast(op.ReduceProd(op.Gather(op.Shape(x), list(axes)), keepdims=0), dtype)


def sum_to(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    """Undoes broadcasting: sums `x` down to the shape of `like`."""
    if x.known_dims is None or like.known_dims is None:
        return _sum_to_at_any_rank(op, x, like)
    if x.dims == like.dims:
        return x
    added = x.rank - like.rank
    differing = [axis for axis, dim in enumerate(like.dims) if dim != x.dims[added + axis]]
    ones = [added + axis for axis in differing if like.dims[axis] == 1]
    x = total(op, x, [*range(added), *ones], keepdims=bool(ones))
    if ones and added:
        x = op.Squeeze(x, list(range(added)))
    # A dynamic size may turn out to be 1, and then it was broadcast.
    if doubtful := [axis for axis in differing if not isinstance(like.dims[axis], int)]:
        were_one = op.Equal(op.Gather(op.Shape(like), doubtful), 1)
        dims: list[Dim] = [symbol() if axis in doubtful else dim for axis, dim in enumerate(x.dims)]
        x = op.assume(total(op, x, op.Compress(doubtful, were_one, axis=0), keepdims=True), dims)
    return op.assume(x, like.dims)


def _sum_to_at_any_rank(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    rank, wanted = op.Shape(op.Shape(x)), shape(op, like)
    aligned = op.Pad(wanted, vector(op, rank - op.Shape(wanted), 0), 1)
    axes = op.Compress(positions(op, rank), op.Equal(aligned, 1), axis=0)
    return op.assume(op.Reshape(total(op, x, axes, keepdims=True), wanted, allowzero=1), like.known_dims)


def positions(op: Builder, length: Tensor) -> Tensor:
    """0, 1, ... up to a length, which is a vector of one element."""
    return op.Range(0, op.Squeeze(length), 1)


def volume(op: Builder, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    """The product of the sizes of axes start:end, as a vector of one element."""
    count = product(x.dims[start:end])
    return op.constant([count]) if isinstance(count, int) else op.ReduceProd(shape(op, x, start, end))


def reshape(op: Builder, x: Tensor, *parts: Tensor | Sequence[int] | int) -> Tensor:
    """Reshapes to the joined sizes. A size of 0 means 0, so none may be -1."""
    return op.Reshape(x, vector(op, *parts), allowzero=1)


def along(op: Builder, x: Tensor, axis: int, rank: int) -> Tensor:
    """Turns a vector so that it broadcasts along one axis of a tensor of the given rank."""
    trailing = list(range(1, rank - axis % rank))
    return op.Unsqueeze(x, trailing) if trailing else x


def transpose(op: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == list(range(x.rank)) else op.Transpose(x, perm=list(order))


def split(op: Builder, x: Tensor, parts: int, axis: int) -> tuple[Tensor, ...]:
    """Equal parts."""
    return (x,) if parts == 1 else op.emit("Split", [x], {"axis": axis, "num_outputs": parts}, parts)


def identity(op: Builder, length: Tensor) -> Tensor:
    """A square matrix of booleans that is true on its diagonal."""
    numbers = positions(op, length)
    return op.Equal(op.Unsqueeze(numbers, [1]), numbers)


def pad(
    op: Builder, x: Tensor, pads: Tensor | Sequence[int], axes: Sequence[int], value: Operand = None, **mode: str
) -> Tensor:
    """Pads some axes, without Pad's own `axes`, which the runtime overlooks when it moves a Transpose past the node."""
    places = {axis % x.rank: index for index, axis in enumerate(axes)}
    order = [places[axis] + half if axis in places else -1 for half in (0, len(axes)) for axis in range(x.rank)]
    every = op.Gather(vector(op, pads, 0), order)
    return op.Pad(x, every if every.constant is None else every.constant, value, **mode)
