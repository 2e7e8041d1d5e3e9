"""Follows one axis backwards through the operators that treat its positions alike.

A reshape may fold earlier axes into it, so an axis "runs along the positions" if its index modulo their number is one.
"""

from ortclip.graph.dims import Dim, product, quotient
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import ELEMENTWISE

# A pick before these changes the sizes that they are given. The last two count only where they leave a tensor as it
# is, as exporters often have them do.
RESIZED = frozenset({"Reshape", "Flatten", "Expand", "Slice"})


def axes_of_inputs(call: Call, axis: int, length: Dim) -> dict[int, int] | None:
    """For each input that runs along the positions, its axis. None if the call may mix positions."""
    inputs, y, operator = {i: x for i, x in enumerate(call.inputs) if x is not None}, call.outputs[0], call.operator
    if any(x.known_dims is None for x in (*inputs.values(), y)):
        return None
    if operator == "Transpose":
        return {0: call.attributes.get("perm", range(y.rank)[::-1])[axis]}
    if operator in RESIZED:
        may_reverse = 4 in inputs and (inputs[4].constant is None or (inputs[4].constant < 0).any())
        is_view = operator in ("Reshape", "Flatten") or (inputs[0].dims == y.dims and not may_reverse)
        return _before_reshape(inputs[0], y, axis, length) if is_view else None
    if operator in ELEMENTWISE or operator == "Dropout":
        return _broadcast(inputs, y, axis)
    if operator == "MatMul" and min(inputs[0].rank, inputs[1].rank) >= 2 and axis < y.rank - 1:
        return _broadcast({0: inputs[0]} if axis == y.rank - 2 else inputs, y, axis)
    if operator == "Gemm" and axis == 0 and not call.attributes.get("transA"):
        return _broadcast({i: x for i, x in inputs.items() if i != 1}, y, axis)
    if operator == "LayerNormalization" and axis < call.attributes.get("axis", -1) % y.rank:
        return _broadcast(inputs, y, axis)
    if operator == "Softmax" and axis != call.attributes.get("axis", -1) % y.rank:
        return {0: axis}
    if operator == "ReduceMean" and inputs[0].rank == y.rank and len(inputs) == 2:
        axes = inputs[1].constant
        return {0: axis} if axes is not None and axes.size and axis not in axes % y.rank else None
    return None


def narrowed_sizes(x: Tensor, axis: int, length: Dim) -> list[int] | None:
    """A reshape's sizes for `x` with one position left, if at most one of them has to be -1."""
    dims = (*x.dims[:axis], quotient(x.dims[axis], length), *x.dims[axis + 1 :])
    sizes = [dim if isinstance(dim, int) else -1 for dim in dims]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _broadcast(inputs: dict[int, Tensor], y: Tensor, axis: int) -> dict[int, int] | None:
    aligned = {i: axis - y.rank + x.rank for i, x in inputs.items()}
    along = {i: own for i, own in aligned.items() if own >= 0 and inputs[i].dims[own] != 1}
    # A size that is not known to be the result's may turn out to be 1.
    return along if all(inputs[i].dims[own] == y.dims[axis] for i, own in along.items()) else None


def _before_reshape(x: Tensor, y: Tensor, axis: int, length: Dim) -> dict[int, int] | None:
    if narrowed_sizes(y, axis, length) is None:
        return None
    for own in reversed(range(x.rank)):
        whole_multiple = own == 0 or quotient(x.dims[own], length) is not None
        if whole_multiple and product(x.dims[own + 1 :]) == product(y.dims[axis + 1 :]):
            return {0: own}
    return None
