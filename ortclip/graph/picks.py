"""Picks a position before the layers that treat positions alike, rather than after them.

A classifier that reads the first token needs the last block's output layers for that token alone, in both passes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import Call, Tensor

_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Dropout", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Exp", "Erf"}
    | {"Relu", "LeakyRelu", "Gelu", "Tanh", "Sigmoid", "HardSigmoid", "Softplus", "Where", "Greater", "Less"}
)
# None stands for whoever reads the results.
_Readers: TypeAlias = dict[Tensor | None, set[Call | None]]


@dataclass(frozen=True)
class EarlyPick:
    """What one node does about it. The axis counts from the end, as broadcasting does."""

    axis: int
    position: int
    # The inputs that still have every position.
    inputs: tuple[int, ...] = ()
    is_last: bool = False


class PickingEarly(Replay):
    early_picks: Mapping[ir.Node, EarlyPick] = {}

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        if (pick := self.early_picks.get(node)) is None:
            return super().apply(node, inputs)
        if pick.is_last:
            return [self.op.Squeeze(inputs[0], [pick.axis])]
        picked = {i: self.op.Gather(inputs[i], [pick.position], axis=pick.axis) for i in pick.inputs}
        return super().apply(node, [picked.get(i, x) for i, x in enumerate(inputs)])


def plan_early_picks(
    calls: Iterable[Call], needed: Collection[ir.Node], results: Iterable[Tensor]
) -> dict[ir.Node, EarlyPick]:
    """`needed` holds the nodes that `results` depend on. A pick only moves if that spares a matrix product."""
    ordered = [call for call in calls if call.node in needed]
    readers: _Readers = defaultdict(set, {x: {None} for x in results})
    for call in ordered:
        for operand in call.operands:
            readers[operand].add(call)
    place = {call: index for index, call in enumerate(ordered)}
    plan: dict[ir.Node, EarlyPick] = {}
    for last in ordered:
        x, index = last.inputs if last.operator == "Gather" else (None, None)
        if x is None or index is None or x.known_dims is None or index.constant is None or index.rank:
            continue
        axis, position = last.attributes.get("axis", 0) % x.rank - x.rank, int(index.constant)
        region = _region(last, x, axis, readers, place)
        if x.dims[axis] != 1 and any(call.operator == "MatMul" for call in region):
            plan[last.node] = EarlyPick(axis, position, is_last=True)
            for call, along in region.items():
                whole = tuple(i for i, operand in along.items() if operand.producer not in region)
                plan[call.node] = EarlyPick(axis, position, whole)
    return plan


def _region(
    last: Call, picked: Tensor, axis: int, readers: _Readers, place: Mapping[Call, int]
) -> dict[Call, dict[int, Tensor]]:
    """The calls whose results nothing but the pick needs, each with its inputs that run along the axis."""
    region = {last: {0: picked}}
    pending = {picked.producer}
    while waiting := [call for call in pending if call is not None and call in place]:
        call = max(waiting, key=place.__getitem__)  # after all its readers
        pending.remove(call)
        uses = ((y, reader) for y in call.outputs for reader in readers[y])
        enclosed = all(reader in region and _reads_along(reader, y, region[reader]) for y, reader in uses)
        if enclosed and (along := _inputs_along(call, axis)) is not None:
            region[call] = along
            pending.update(x.producer for x in along.values())
    del region[last]
    return region


def _reads_along(call: Call, x: Tensor, along: Mapping[int, Tensor]) -> bool:
    """Not so if `x` is also the weight of a product, say."""
    return all(i in along for i, operand in enumerate(call.inputs) if operand is x)


def _inputs_along(call: Call, axis: int) -> dict[int, Tensor] | None:
    """None unless each position of the result depends on that position of these inputs alone."""
    operands = {i: x for i, x in enumerate(call.inputs) if x is not None}
    if any(x.known_dims is None for x in (*operands.values(), call.outputs[0])):
        return None
    rank = call.outputs[0].rank
    if call.operator == "MatMul" and operands[1].rank == 2:
        mixed, operands = [-1], {0: operands[0]}
    elif call.operator == "LayerNormalization":
        mixed = list(range(call.attributes.get("axis", -1) % rank, rank))
    elif call.operator == "ReduceMean" and call.attributes.get("keepdims", 1) and len(operands) == 2:
        axes, operands = operands[1].constant, {0: operands[0]}
        mixed = list(range(rank)) if axes is None or not axes.size else axes.tolist()
    elif call.operator in _ELEMENTWISE:
        mixed = []
    else:
        return None
    along = {i: x for i, x in operands.items() if x.rank >= -axis and x.dims[axis] != 1}
    # A size that is not known to be the result's may turn out to be 1, and broadcast.
    certain = all(x.dims[axis] == call.outputs[0].dims[axis] for x in along.values())
    return along if certain and axis not in mixed and axis + rank not in mixed else None
