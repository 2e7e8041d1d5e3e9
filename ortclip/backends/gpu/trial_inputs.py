"""The sizes and the random values on which a kernel is tried."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from ortclip.backends.gpu.schedule.inlining import REDUCTIONS, is_known
from ortclip.files import Array
from ortclip.fusion.canonical.trace import Trace, atoms_of, operand, operator_of, typical, value_of, volume
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import BOOL, Call, Tensor
from ortclip.graph.traits import GATHERS

Sizes = Mapping[Hashable, int]

MOST_ELEMENTS = 2**20
# A larger input repeats after about this many elements, so the host never holds it whole.
_PERIOD = 2**16 + 1


def sizes_for(tensors: Sequence[Tensor]) -> list[Sizes]:
    """Odd, different sizes to try, largest first. The innermost spans several tiles, if the tensors stay small."""
    axes = [(axis, atom) for x in tensors for axis, dim in enumerate(x.dims) for atom in atoms_of([dim])]
    atoms = list(dict.fromkeys(atom for _, atom in sorted(axes, key=lambda pair: -pair[0])))
    fixed = {atom: (3, 5, 7)[index % 3] for index, atom in enumerate(atoms) if index}
    options: list[Sizes] = [dict.fromkeys(atoms, longest) | fixed for longest in (131, 37, 9, 3)]
    small = [sizes for sizes in options if all(value_of(volume(x), sizes) <= MOST_ELEMENTS for x in tensors)]
    return small if small and atoms else options[-1:]


def shape_of(x: Tensor, sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_of(dim, sizes) for dim in x.dims)


def declared(op: Builder, index: int, x: Tensor, sizes: Sizes) -> Tensor:
    """What stands for `x` in a trial's graph."""
    shape = shape_of(x, sizes)
    tensor = op.input(f"input{index}", x.dtype, fed := _fed_shape(index, shape))
    tensor.contents = x.constant  # the body may take it for a setting too
    if fed == shape:
        return tensor
    repeated = op.Expand(tensor, [-(-math.prod(shape) // fed[0]), 1])
    return op.Reshape(op.Slice(op.Reshape(repeated, [-1]), [0], [math.prod(shape)]), list(shape))


def values_for(
    trace: Trace,
    body: Builder,
    read: Sequence[Tensor],
    sizes: Sizes,
    *,
    signed: bool,
    scale: float = 1.0,
    blank: Collection[Tensor] = (),
) -> dict[str, Array]:
    """Sums and single numbers stay positive, since roots and logarithms are often taken of them.

    Signed values are multiplied by `scale`. The `blank` tensors are what masks are made from, and get values that
    are likely to hide nothing.
    """
    rows = min([100, *(size for call in body.calls for size in _sizes_indexed(call))])
    quotients = (call.outputs[0] for call in body.calls if call.operator in ("Div", "Mod"))
    divides = any(not y.is_float and operand(y, 1).constant is None for y in quotients)
    random, feeds = np.random.default_rng(signed), {}
    for index, x in enumerate(read):
        shape = _fed_shape(index, shape_of(x, sizes))
        if x.contents is not None and is_known(trace, x):
            data = np.reshape(
                [size if x.constant is not None else value_of(size, sizes) for size in x.contents.flat], shape
            )
        elif x in blank:
            data = np.full(shape, not x.is_float and (rows > 1 or x.dtype == BOOL))
        elif not x.is_float:
            is_set = random.random(shape) < 0.75 if math.prod(shape) > 1 else np.full(shape, not signed)
            data = is_set if x.dtype == BOOL else (is_set | divides) * random.integers(rows > 1, rows, shape)
        else:
            data = 0.25 + 0.5 * random.random(shape, np.float32)
            if signed and math.prod(shape) > 1 and operator_of(x) not in REDUCTIONS:
                data *= random.choice(np.array([-scale, scale], np.float32), shape)
        feeds[f"input{index}"] = np.asarray(data).astype(x.dtype.numpy())
    return feeds


def _fed_shape(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Each input has a period of its own, or the terms of a long sum of products would repeat too."""
    period = _PERIOD + 2 * index
    return shape if math.prod(shape) <= period else (period,)


def _sizes_indexed(call: Call) -> list[int]:
    y = call.outputs[0]
    if call.operator not in (*GATHERS, "ScatterElements") or y.contents is not None:
        return []
    dims = operand(y).static_dims or ()
    is_nd = call.operator == "GatherND"
    return list(dims[: typical(operand(y, 1).dims[-1])] if is_nd else dims[call.attributes.get("axis", 0) :][:1])
