"""Activation checkpointing: the backward pass computes a block's activations again instead of keeping them."""

from collections.abc import Sequence

import onnx_ir as ir

from ortclip.autodiff.barriers import gate
from ortclip.graph.builder import NAMESPACE, Builder
from ortclip.graph.dataflow import ancestors, subgraphs
from ortclip.graph.inference import Inferred
from ortclip.graph.semantics import source_of
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import MATMULS, RANDOM


def recompute_activations(op: Builder, seed: Tensor, gradients: Sequence[Tensor], blocks: int) -> None:
    """Cuts the calls before `seed` into blocks with equally many matmuls. Only what crosses a cut is kept."""
    live = ancestors(gradient.value for gradient in gradients)
    start = next(index for index, call in enumerate(op.calls) if seed in call.outputs)
    forward, backward = op.calls[:start], [call for call in op.calls[start:] if call.node in live]
    block_of = _blocks_of_dropped_values(forward, blocks)
    copies = _Copies(op, block_of)
    flowing, latest = {seed}, seed
    for call in backward:
        for index, tensor in enumerate(call.inputs):
            if tensor is not None and tensor in block_of:
                call.node.replace_input_with(index, copies.of(tensor, after=latest).value)
        if not flowing.isdisjoint(call.operands) and _is_float_tensor(call.outputs[0]):
            flowing.update(call.outputs)
            latest = call.outputs[0]
    op.graph.sort()


def _is_float_tensor(tensor: Tensor) -> bool:
    return tensor.is_float and isinstance(tensor.value.type, ir.TensorType) and tensor.constant is None


def _blocks_of_dropped_values(forward: Sequence[Call], blocks: int) -> dict[Tensor, int]:
    matmuls, seen, place = max(1, sum(call.operator in MATMULS for call in forward)), 0, {}
    for call in forward:
        seen += call.operator in MATMULS
        place[call] = max(seen - 1, 0) * blocks // matmuls
    made_in = {y: block for call, block in place.items() for y in call.outputs}
    crossing = {x for call, block in place.items() for x in call.operands if x in made_in and made_in[x] != block}
    last = place[forward[-1]]
    activations: set[Tensor] = set()
    dropped = {}
    for call in forward:
        if call.operator in (*MATMULS, "Gather") or not activations.isdisjoint(call.operands):
            # The last block's values are needed at once, and a random value cannot be had twice.
            repeatable = not (any(subgraphs(call.node)) or call.node.domain or call.operator in RANDOM)
            reads_activation = not activations.isdisjoint(call.inputs)
            floats = [y for y in call.outputs if _is_float_tensor(y)]
            activations.update(floats)
            if repeatable and reads_activation and place[call] < last:
                dropped.update({y: place[call] for y in floats if y not in crossing})
    return dropped


class _Copies:
    def __init__(self, op: Builder, block_of: dict[Tensor, int]) -> None:
        self._op, self._block_of = op, block_of
        self._made: dict[tuple[Tensor, int], Tensor] = {}
        self._gates: dict[int, Tensor] = {}

    def of(self, tensor: Tensor, after: Tensor) -> Tensor:
        block, pending = self._block_of[tensor], [tensor]
        while (tensor, block) not in self._made:
            call = pending[-1].producer
            assert call is not None
            if missing := [
                x for x in call.inputs if x is not None and x in self._block_of and (x, block) not in self._made
            ]:
                pending.append(missing[0])
                continue
            pending.pop()
            with self._op.scope("backward/recompute/" + call.node.metadata_props[NAMESPACE].partition("/")[2]):
                inputs = [None if x is None else self._input(x, block, after) for x in call.inputs]
                types = [Inferred(y.value.type, y.known_dims) for y in call.outputs]
                results = self._op.emit(call.operator, inputs, call.attributes, types)
            self._made.update({(y, block): copy for y, copy in zip(call.outputs, results, strict=True)})
        return self._made[tensor, block]

    def _input(self, x: Tensor, block: int, after: Tensor) -> Tensor:
        """A kept activation passes a select that waits for the backward pass.

        Otherwise the runtime would merge the copies with their originals, or run them early.
        """
        op = self._op
        is_activation = _is_float_tensor(x) and source_of(x, ("Cast", "Transpose")).producer is not None
        if (x, block) not in self._made and is_activation:
            if block not in self._gates:
                self._gates[block] = gate(op, after)
            self._made[x, block] = op.Where(self._gates[block], x, x)
        return self._made.get((x, block), x)
