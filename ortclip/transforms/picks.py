"""Picks a position before the layers that treat positions alike, rather than after them.

A classifier that reads the first token needs most of the last block for that token alone, in both passes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim
from ortclip.graph.flow import ancestors
from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import Call, Tensor
from ortclip.transforms.positions import RESIZED, axes_of_inputs, narrowed_sizes


@dataclass(frozen=True)
class EarlyPick:
    """What one node does about it."""

    position: int
    # The inputs that still have every position, each with the axis to pick from.
    inputs: Mapping[int, int]
    # A reshape's new sizes, or the axis that the original Gather now only drops.
    sizes: Sequence[int] | None = None
    dropped: int | None = None


class PickingEarly(Replay):
    early_picks: Mapping[ir.Node, EarlyPick] = {}

    def compute(self, source: Builder, results: Sequence[Tensor]) -> None:
        """Replays what `results` need. That is no longer whatever gave a narrowed reshape its sizes."""
        self.early_picks = _plan(source.calls, results)
        resized = {node for node, pick in self.early_picks.items() if pick.sizes is not None}
        values = [*(x.value for x in results), *(x for node in resized for x in node.inputs[:1] if x is not None)]
        needed = ancestors(values, resized.__contains__) | resized
        self.run(node for node in source.graph if node in needed)

    def inputs_of(self, node: ir.Node) -> Inputs:
        if (pick := self.early_picks.get(node)) is None or pick.sizes is None or node.inputs[0] is None:
            return super().inputs_of(node)
        return [self[node.inputs[0]]]

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        if (pick := self.early_picks.get(node)) is None:
            return super().apply(node, inputs)
        picked = {i: self.op.Gather(inputs[i], [pick.position], axis=axis) for i, axis in pick.inputs.items()}
        inputs = [picked.get(i, x) for i, x in enumerate(inputs)]
        if pick.dropped is not None:
            return [self.op.Squeeze(inputs[0], [pick.dropped])]
        return super().apply(node, inputs) if pick.sizes is None else [self.op.Reshape(inputs[0], pick.sizes)]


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


def _plan(calls: Sequence[Call], results: Sequence[Tensor]) -> dict[ir.Node, EarlyPick]:
    """A pick only moves if that spares a matrix product."""
    barred = set[Call]()
    while unfit := _unfit(narrowed := _sweep(calls, results, barred)):
        barred |= unfit
    plan = {}
    for call, (pick, axis, along) in narrowed.items():
        whole = {i: along[i] for i in _whole_inputs(call, narrowed)}
        sizes = narrowed_sizes(call.outputs[0], axis, pick.length) if call.operator in RESIZED else None
        plan[call.node] = EarlyPick(pick.position, whole, sizes, axis if call is pick.gather else None)
    return plan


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
        for i, x in enumerate(call.operands[:1] if found and call.operator in RESIZED else call.operands):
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
    along = axes_of_inputs(call, axis, pick.length)
    return _Narrowed(pick, axis, along) if along else None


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
