"""Which nodes can be computed element by element inside another's loop, and from which of their inputs."""

from collections.abc import Callable, Collection, Sequence

from ortclip.backends.gpu.schedule.intrinsics import IMPLICIT_GEMM, OVER_TAPS, PARTIAL_SUMS, WINDOWS
from ortclip.fusion.canonical.intrinsics import UNIFORM
from ortclip.fusion.canonical.trace import Trace, is_plain, maker_of, operand, operator_of
from ortclip.graph.dims import Symbol, broadcasts
from ortclip.graph.tensor import DOUBLE, FLOAT, Call, Tensor

REDUCTIONS = {"ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min", PARTIAL_SUMS: "sum"}
# Every input of a Concat is computed for every element.
_MOST_JOINED = 8


def data_inputs(trace: Trace, call: Call, arithmetic: Collection[str]) -> Sequence[Tensor] | None:
    """The inputs whose elements a kernel would read. None if the node stays with the runtime.

    That is so wherever the sizes do not prove the node valid: the runtime then checks it, as in the portable step.
    """
    # A scalar's shape is an empty vector.
    inputs = [x for x in call.inputs[: 1 if call.operator in ("Reshape", "Expand", UNIFORM) else None] if x is not None]
    is_ours = len(call.outputs) == 1 and call not in trace.left_to_runtime
    if not is_ours or not all(is_plain(trace, x) for x in (*inputs, *call.outputs)):
        return None
    y = call.outputs[0]
    if call.operator in arithmetic:
        is_rare = call.operator == ("Mod" if y.is_float else "Pow") or call.attributes.get("fmod")
        return inputs if all(broadcasts(x.dims, y.dims) for x in inputs) and not is_rare else None
    if call.operator not in _ACCEPTED or not _ACCEPTED[call.operator][0](trace, y, *call.inputs, **call.attributes):
        return None
    return [x for x in call.inputs[_ACCEPTED[call.operator][1]] if x is not None]


def is_known(trace: Trace, x: Tensor) -> bool:
    """Whether each of its elements is a constant or a measured size."""
    if x.contents is None or x.contents.dtype != object:
        return x.contents is not None
    return all(isinstance(size, int | Symbol) for size in x.contents.flat) and trace.knows(x.contents.flat)


def cuts_of(call: Call) -> list[tuple[int, int, int]] | None:
    """For each axis that a Slice cuts: the axis, the first position and the step."""
    x, y = operand(call.outputs[0]), call.outputs[0]
    starts, _, axes, steps = (*call.inputs[1:], None, None)[:4]
    if starts is None or any(bound is not None and bound.constant is None for bound in (starts, axes, steps)):
        return None
    firsts, cuts = starts.integers(), []
    for i, axis in enumerate(range(len(firsts)) if axes is None else axes.integers()):
        size, step = x.dims[axis], 1 if steps is None else steps.integers()[i]
        if step < 1 or (firsts[i] < 0 and not isinstance(size, int)):
            return None
        if size != y.dims[axis] and not (isinstance(size, int) and isinstance(y.dims[axis], int)):
            return None
        first = max(firsts[i] + size, 0) if firsts[i] < 0 and isinstance(size, int) else firsts[i]
        cuts.append((axis % x.rank, first, step))
    return cuts


def _expand(trace: Trace, y: Tensor, x: Tensor, sizes: Tensor) -> bool:
    wanted = tuple(sizes.contents.tolist()) if sizes.contents is not None and is_known(trace, sizes) else None
    return wanted is not None and broadcasts(x.dims, y.dims) and broadcasts(wanted, y.dims)


def _concat(trace: Trace, y: Tensor, *parts: Tensor, axis: int) -> bool:
    fits = all(isinstance(x.dims[axis], int) and _alike_but_for(axis, x, y) for x in parts)
    return fits and len(parts) <= _MOST_JOINED


def _pad(trace: Trace, y: Tensor, x: Tensor, pads: Tensor, *rest: Tensor | None, mode: str = "constant") -> bool:
    if mode != "constant" or pads.constant is None or len(rest) > 1 or min(pads.integers(), default=0) < 0:
        return False
    padded = {axis % x.rank for axis, amount in enumerate(pads.integers()) if amount}
    fits = all(
        isinstance(size, int) or (axis not in padded and size == y.dims[axis]) for axis, size in enumerate(x.dims)
    )
    return fits and all(fill is None or (fill.constant is not None and fill.constant.size == 1) for fill in rest)


def _alike_but_for(axis: int, a: Tensor, b: Tensor) -> bool:
    pairs = enumerate(zip(a.dims, b.dims, strict=False))
    return a.rank == b.rank and all(first == second for other, (first, second) in pairs if other != axis % a.rank)


def _scatter(
    trace: Trace, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> bool:
    one_per_row = indices.dims[axis] == 1 and y.is_float
    fits = indices.dims == updates.dims and _alike_but_for(axis, x, indices)
    return fits and reduction == "add" and (one_per_row or y.dtype == FLOAT)


def _reduction(trace: Trace, y: Tensor, x: Tensor, given: Tensor | None = None, **settings: int) -> bool:
    fixed = "axes" not in settings and (given is None or given.constant is not None)
    skips = settings.get("noop_with_empty_axes") and (given is None or given.dims == (0,))
    return fixed and not skips and y.dtype in (FLOAT, DOUBLE)


def _range(trace: Trace, y: Tensor, *bounds: Tensor) -> bool:
    return not y.is_float and all(is_known(trace, x) for x in bounds)


def _always(*_: object, **__: object) -> bool:
    return True


# For each operator: when a kernel can do it, and which of its inputs are data.
_ACCEPTED: dict[str, tuple[Callable[..., bool], slice]] = {
    "Reshape": (lambda trace, y, *_, **__: trace.is_reshape(y), slice(1)),
    "Identity": (_always, slice(1)),
    "Transpose": (lambda *_, perm=None: perm is not None, slice(1)),
    "Expand": (_expand, slice(1)),
    "Slice": (lambda _, y, *__: cuts_of(y.producer) is not None, slice(1)),
    "Concat": (_concat, slice(None)),
    "Pad": (_pad, slice(1)),
    "Trilu": (lambda _, y, x, k=None, **__: k is None or k.constant is not None, slice(1)),
    "Gather": (_always, slice(2)),
    "GatherElements": (lambda _, y, x, indices, axis=0: _alike_but_for(axis, x, indices), slice(2)),
    "GatherND": (lambda _, y, x, indices, batch_dims=0: not batch_dims and isinstance(indices.dims[-1], int), slice(2)),
    "ScatterElements": (_scatter, slice(3)),
    "Range": (_range, slice(0, 3, 2)),
    "ConstantOfShape": (lambda trace, y, sizes, **_: is_known(trace, sizes), slice(0)),
    UNIFORM: (_always, slice(1)),
    PARTIAL_SUMS: (_always, slice(1)),
    WINDOWS: (_always, slice(1)),
    OVER_TAPS: (_always, slice(1)),
    IMPLICIT_GEMM: (_always, slice(2)),
    **dict.fromkeys(("ReduceSum", "ReduceMax", "ReduceMin"), (_reduction, slice(1))),
}


def scatters_many(x: Tensor) -> bool:
    """A scatter with one index in each row is a comparison. Any other needs a loop over its updates."""
    return operator_of(x) == "ScatterElements" and operand(x, 1).dims[maker_of(x).attributes.get("axis", 0)] != 1
