"""Gather pushdown: picks a position before the layers that treat positions alike, rather than after them.

A classifier that reads the first token needs most of the last block for that token alone, in both passes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ortclip.graph.axes import axis_holding, inputs_along
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, quotient
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import ELEMENTWISE, REDUCTIONS

# In a value's `meta`: its node only moves elements, forwards and backwards, and so needs no particular precision.
EXACT = "ortclip.exact"
# A pick before these changes the sizes that they are given. The last two count only where they leave a tensor as it
# is, as exporters often have them do.
_RESIZED = frozenset({"Reshape", "Flatten", "Expand", "Slice"})
# These stay right on fewer positions with no other change.
_SIZELESS = ELEMENTWISE | REDUCTIONS | {"Transpose", "Dropout", "MatMul", "Gemm", "LayerNormalization", "Softmax"}


def pick_early(source: Builder, results: Sequence[Tensor]) -> None:
    """Moves the picks that spare a matmul. Afterwards the graph is fit only to be replayed."""
    barred = set[Call]()
    while unfit := _unfit(narrowed := _sweep(source.calls, results, barred)):
        barred |= unfit
    if not narrowed:
        return
    edit = Editor(ir.Model(source.graph, ir_version=onnx.IR_VERSION))
    for call, (pick, axis, along) in narrowed.items():
        with edit.before(node := call.node):
            for index, x in _whole_inputs(call, narrowed).items():
                picked = edit.Gather(x.value, [pick.position], axis=along[index])
                picked.meta[EXACT] = True
                node.replace_input_with(index, picked)
            if call is pick.gather:
                _become(node, "Squeeze", edit.constant([axis]))
            elif call.operator in _RESIZED:
                _become(node, "Reshape", edit.constant(_narrowed_sizes(call.outputs[0], axis, pick.length)))
        for value in node.outputs:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))


def _become(node: ir.Node, op_type: str, setting: ir.Value) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(1, setting)


class _Pick(NamedTuple):
    gather: Call
    position: int
    length: Dim


class _Narrowed(NamedTuple):
    """A call whose results nothing but the pick needs."""

    pick: _Pick
    axis: int
    # Each input that runs along the positions, with its axis.
    along: Mapping[int, int]


def _sweep(calls: Sequence[Call], results: Iterable[Tensor], barred: Collection[Call]) -> dict[Call, _Narrowed]:
    """Goes backwards, with what the readers want of each tensor: a pick along an axis, or with None all of it."""
    wanted: dict[Tensor | None, set[tuple[_Pick, int] | None]] = defaultdict(set, {x: {None} for x in results})
    narrowed = {}
    for call in reversed(calls):
        if not (wishes := set().union(*(wanted[y] for y in call.outputs))):
            continue
        found = None if call in barred else _start(call) or _continued(call, wishes)
        if found is not None:
            narrowed[call] = found
        # New sizes are constants, so whatever computed the old ones may no longer read any shape.
        for i, x in enumerate(call.operands[:1] if found and call.operator in _RESIZED else call.operands):
            wanted[x].add((found.pick, found.along[i]) if found and i in found.along else None)
    return narrowed


def _start(call: Call) -> _Narrowed | None:
    x, index = call.inputs if call.operator == "Gather" else (None, None)
    if x is None or index is None or not x.is_float or x.known_dims is None or index.constant is None or index.rank:
        return None
    axis = call.attributes.get("axis", 0) % x.rank
    return None if x.dims[axis] == 1 else _Narrowed(_Pick(call, int(index.constant), x.dims[axis]), axis, {0: axis})


def _continued(call: Call, wishes: Collection[tuple[_Pick, int] | None]) -> _Narrowed | None:
    wish, *others = wishes
    if wish is None or others:
        return None
    pick, axis = wish
    along = _picked_inputs(call, axis, pick.length)
    return _Narrowed(pick, axis, along) if along else None


def _picked_inputs(call: Call, axis: int, length: Dim) -> dict[int, int]:
    """The axis of each input that runs along the positions. A reshape may have folded earlier axes into it."""
    inputs, y = {i: x for i, x in enumerate(call.inputs) if x is not None}, call.outputs[0]
    if any(x.known_dims is None for x in (*inputs.values(), y)):
        return {}
    if call.operator in _RESIZED:
        may_reverse = 4 in inputs and (inputs[4].constant is None or (inputs[4].constant < 0).any())
        is_view = call.operator in ("Reshape", "Flatten") or (inputs[0].dims == y.dims and not may_reverse)
        own = axis_holding(inputs[0], y, axis, length) if is_view and _narrowed_sizes(y, axis, length) else None
        return {} if own is None else {0: own}
    along = inputs_along(call, axis) if call.operator in _SIZELESS else {}
    along = {i: own for i, own in along.items() if inputs[i].dims[own] != 1}
    # A size that is not known to be the result's may turn out to be 1.
    return along if all(inputs[i].dims[own] == y.dims[axis] for i, own in along.items()) else {}


def _narrowed_sizes(x: Tensor, axis: int, length: Dim) -> list[int] | None:
    """A reshape's sizes for `x` with one position left, if at most one of them has to be -1."""
    dims = (*x.dims[:axis], quotient(x.dims[axis], length), *x.dims[axis + 1 :])
    sizes = [dim if isinstance(dim, int) else -1 for dim in dims]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _whole_inputs(call: Call, narrowed: Mapping[Call, _Narrowed]) -> dict[int, Tensor]:
    def is_whole(x: Tensor) -> bool:
        return x.producer is None or x.producer not in narrowed or x.producer.operator == "Gather"

    return {i: x for i in narrowed[call].along if (x := call.inputs[i]) is not None and is_whole(x)}


def _unfit(narrowed: Mapping[Call, _Narrowed]) -> set[Call]:
    """Picks that gain nothing, and calls that would have to pick from an axis that others are folded into."""
    gaining = {found.pick for call, found in narrowed.items() if call.operator in ("MatMul", "Gemm")}
    unfit = {found.pick.gather for found in narrowed.values() if found.pick not in gaining}
    for call, (pick, _, along) in narrowed.items():
        if any(x.dims[along[i]] != pick.length for i, x in _whole_inputs(call, narrowed).items()):
            unfit.add(call)
    return unfit
