"""Sums in the forms that a kernel can share among the device's processors."""

from collections.abc import Sequence

from ortclip.fusion.intrinsics import PARTIAL_SUMS, intrinsic
from ortclip.fusion.regions import is_update
from ortclip.fusion.tracing import Trace, operand, operator_of, typical
from ortclip.graph.dims import product
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor

# About as many programs as keep a large GPU busy, and what each should have to do at least.
_PROGRAMS, _SHORTEST_COLUMN, _SHORTEST_ROW = 256, 64, 16384
# Neighbouring columns that one program sums.
COLUMNS = 64


def axes_of(x: Tensor, axes: Tensor | None, *, none_is_all: bool) -> list[int] | None:
    """None if they are not known before the step runs."""
    chosen = [] if axes is None else _undone_broadcast(x, axes) if axes.constant is None else axes.integers()
    if chosen is None or any(not -x.rank <= axis < x.rank for axis in chosen):
        return None
    return sorted({axis % x.rank for axis in chosen}) or (list(range(x.rank)) if none_is_all else [])


def _undone_broadcast(x: Tensor, axes: Tensor) -> list[int] | None:
    """A gradient is summed over the axes on which its tensor turns out to have one element.

    Where the two are known to be equally long, the sum would change nothing.
    """
    if operator_of(axes) != "Compress" or operator_of(test := operand(axes, 1)) != "Equal":
        return None
    doubtful, sizes, one = operand(axes).constant, operand(test).contents, operand(test, 1).constant
    if doubtful is None or sizes is None or one is None or one.tolist() != 1 or sizes.shape != doubtful.shape:
        return None
    pairs = [(axis, size) for axis, size in zip(doubtful.tolist(), sizes.tolist(), strict=True) if size != x.dims[axis]]
    return [axis for axis, size in pairs if size == 1] if all(isinstance(size, int) for _, size in pairs) else None


def total(op: Trace, x: Tensor, axes: Sequence[int], *, mean: bool = False) -> Tensor:
    """Keeps the axes. Few long sums are taken in two stages, each with a fixed order, so that results repeat."""
    axes = [axis for axis in axes if x.dims[axis] != 1]
    if not axes:
        return x
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    wide = op.cast(x, FLOAT) if x.dtype in HALF_TYPES else x
    if parts := _parts(op, x, axes):
        partial = intrinsic(op, PARTIAL_SUMS, [wide], wide.dtype, [parts, product(dims)], axes=axes, parts=parts)
        result = op.ReduceSum(partial, [0], keepdims=0)
    else:
        result = op.ReduceSum(wide, axes)
    if mean:
        result /= op.cast(op.reshaped(op.sizes((product(x.dims[axis] for axis in axes),)), ()), wide.dtype)
    return op.reshaped(op.cast(result, x.dtype), dims)


def _parts(op: Trace, x: Tensor, axes: Sequence[int]) -> int:
    """0 for one stage."""
    length = typical(product(x.dims[axis] for axis in axes))
    width = typical(product(dim for axis, dim in enumerate(x.dims) if axis not in axes))
    if not length or not width:
        return 0
    if product(x.dims[axes[-1] + 1 :]) != 1:
        parts = min(_PROGRAMS * COLUMNS // width, length // _SHORTEST_COLUMN, COLUMNS)
        return parts if parts >= 4 else 0
    parts = min(_PROGRAMS // width, -(-length // _SHORTEST_ROW))
    if width == 1 and is_update(op.namespace) and operator_of(x) != "Concat":
        return max(parts, 2)  # every parameter alike, so that one launch serves all
    return parts if parts >= 8 else 0
