"""A kernel for a scatter into zeros. The runtime's copies the zeros, and indexes every element."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import index_per_slice, is_float32, operands_of, rank_of, sizes_of_zeros
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import INT64


@dataclass(eq=False, kw_only=True)
class ScatterAdd(Kernel):
    axis: int

    def operands(self, edit: Editor) -> Sequence[object]:
        return [[self.axis], *self.inputs]


def find_scatters(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[ScatterAdd]:
    for node in graph:
        if (sizes := sizes_of_zeros(node)) is None:
            continue
        zeros, indices, updates = operands_of(node)
        if rank_of(updates) and is_float32(updates) and indices.dtype == INT64:
            per_slice = index_per_slice(node)
            expansions = (value.producer() for value in ([zeros] if per_slice is None else [zeros, indices]))
            yield ScatterAdd(
                nodes=[*filter(None, expansions), node],
                inputs=[sizes, per_slice or indices, updates],
                outputs=node.outputs,
                axis=node.attributes.get_int("axis", 0) % rank_of(updates),
            )
