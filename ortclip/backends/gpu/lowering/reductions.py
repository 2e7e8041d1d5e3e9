"""Split reductions: sums in the forms that a kernel can share among the device's processors."""

from collections.abc import Sequence

from ortclip.autodiff.gradient_types import widened
from ortclip.backends.gpu.schedule.intrinsics import PART_ALIGNMENT, PARTIAL_SUMS, stretches
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.intrinsics import intrinsic
from ortclip.fusion.canonical.trace import operand, operator_of, typical
from ortclip.fusion.regions import is_update
from ortclip.graph.dims import Dim, product
from ortclip.graph.tensor import Tensor

# About as many programs as keep a large GPU busy, and what each should have to do at least.
_PROGRAMS, _SHORTEST_COLUMN, _SHORTEST_ROW = 528, 64, 16384
# A row that is one axis long is likely a softmax's, whose passes are one kernel only while the row stays whole.
_FEWEST_WHOLE_ROWS = 32
# Neighbouring columns that one program sums.
COLUMNS = 64


def total(op: GpuTrace, x: Tensor, axes: Sequence[int], *, mean: bool = False) -> Tensor:
    """Keeps the axes. Few long sums are taken in two stages, each with a fixed order, so that results repeat."""
    axes = [axis for axis in axes if x.dims[axis] != 1]
    if not axes:
        return x
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    wide = widened(op, x)
    if not (parts := _parts(op, x, axes)):
        result = op.ReduceSum(wide, axes)
    elif (source := _squared_about_mean(op, wide, axes)) is not None:
        result = _sum_of_squares(op, source, axes, parts)
    elif (rest := _without_centred_terms(op, wide, axes)) is not None:
        result = rest
    else:
        result = op.ReduceSum(_partial_sums(op, wide, axes, parts), [0], keepdims=0)
    if mean:
        result /= op.cast(op.number(product(x.dims[axis] for axis in axes)), wide.dtype)
        op.means[result] = wide, axes
    return op.reshaped(op.cast(result, x.dtype), dims)


def part_count(length: Dim, most: int) -> int:
    """No part is left empty by their alignment."""
    if not isinstance(length, int) or most < 1:
        return most
    return -(-length // (-(-length // (most * PART_ALIGNMENT)) * PART_ALIGNMENT))


def _parts(op: GpuTrace, x: Tensor, axes: Sequence[int]) -> int:
    """The number of partial sums, or 0 for a sum in one stage."""
    length = product(x.dims[axis] for axis in axes)
    width = typical(product(dim for axis, dim in enumerate(x.dims) if axis not in axes))
    if not length or not width:
        return 0
    if product(x.dims[axes[-1] + 1 :]) != 1:
        parts = part_count(length, min(_PROGRAMS // -(-width // COLUMNS), typical(length) // _SHORTEST_COLUMN))
        return parts if parts >= 4 else 0
    parts = part_count(length, min(_PROGRAMS // width, -(-typical(length) // _SHORTEST_ROW)))
    if width == 1 and is_update(op.namespace) and operator_of(x) != "Concat":
        return max(parts, 2)  # every parameter alike, so that one launch serves all
    if len(axes) == 1:
        return parts if parts >= 8 and width <= _FEWEST_WHOLE_ROWS else 0
    return parts if parts >= 2 else 0


def _partial_sums(op: GpuTrace, x: Tensor, axes: Sequence[int], parts: int, **settings: int) -> Tensor:
    width = product(dim for axis, dim in enumerate(x.dims) if axis not in axes)
    return intrinsic(op, PARTIAL_SUMS, [x], x.dtype, [parts, width], axes=axes, parts=parts, **settings)


def _sum_of_squares(op: GpuTrace, x: Tensor, axes: Sequence[int], parts: int) -> Tensor:
    """The squared distances from the mean, summed in the pass that finds the mean (Chan, Golub and LeVeque, 1979)."""
    length = op.sizes((product(x.dims[axis] for axis in axes),))
    counts = op.reshaped(op.cast(stretches(op, length, parts)[1], x.dtype), [parts, 1])
    totals, within = _partial_sums(op, x, axes, parts), _partial_sums(op, x, axes, parts, centred=1)
    mean = op.ReduceSum(totals, [0], keepdims=0) / op.Max(op.cast(op.reshaped(length, ()), x.dtype), 1)
    between = totals / op.Max(counts, 1) - mean
    return op.ReduceSum(within + counts * between * between, [0], keepdims=0)


def _centred_source(op: GpuTrace, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """What `x` is, before its mean over these axes was taken from it."""
    if operator_of(x) != "Sub" or not _is_even(mean := operand(x, 1), x, axes, exactly=True):
        return None
    return operand(x) if op.means.get(operand(mean) if op.is_reshape(mean) else mean) == (operand(x), axes) else None


def _squared_about_mean(op: GpuTrace, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    is_square = operator_of(x) == "Mul" and operand(x) is operand(x, 1)
    return _centred_source(op, operand(x), axes) if is_square else None


def _without_centred_terms(op: GpuTrace, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """The sum, if some of its terms are multiples of centred values, which add up to 0.

    That makes a normalisation's gradient the closed form, whose sums all fit into one pass.
    """
    pending, terms = [operand(x) if operator_of(x) == "Neg" else x], []
    while pending:
        y = pending.pop()
        if operator_of(y) == "Add" and operand(y).dims == operand(y, 1).dims:
            pending += operand(y), operand(y, 1)
        else:
            terms.append(_factored(y, axes))
    rest = [(y, factor) for y, factor in terms if factor is None or _centred_source(op, y, axes) is None]
    if len(rest) != 1 or len(terms) == 1:
        return None
    ((y, factor),) = rest
    result = total(op, y, axes) if factor is None else total(op, y, axes) * factor
    return -result if operator_of(x) == "Neg" else result


def _factored(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """`x` as a tensor, times a factor that is the same for all terms of a sum."""
    for side in (0, 1) if operator_of(x) == "Mul" else ():
        y, factor = operand(x, side), operand(x, 1 - side)
        factor = operand(factor) if operator_of(factor) == "Expand" else factor
        if y.dims == x.dims and _is_even(factor, x, axes):
            return y, factor
    return x, None


def _is_even(factor: Tensor, x: Tensor, axes: Sequence[int], *, exactly: bool = False) -> bool:
    """Whether it is broadcast along these axes of `x`, and `exactly` along no other."""
    dims = (1,) * (x.rank - factor.rank) + factor.dims
    return all(size == 1 if axis in axes else not exactly or size == x.dims[axis] for axis, size in enumerate(dims))
