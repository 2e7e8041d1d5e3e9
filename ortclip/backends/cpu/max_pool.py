"""A kernel for MaxPool with indices. The runtime is quick only without them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import is_a, is_float32, operands_of
from ortclip.graph.editor import Editor

_AXES = 3


@dataclass(eq=False, kw_only=True)
class MaxPoolWithIndices(Kernel):
    def operands(self, edit: Editor) -> Sequence[object]:
        given = self.nodes[0].attributes
        rank = len(kernel := given["kernel_shape"].as_ints())
        strides, pads = given.get_ints("strides", [1] * rank), given.get_ints("pads", [0] * 2 * rank)
        axes = [(1, 1, 0, 0)] * (_AXES - rank) + [*zip(kernel, strides, pads[:rank], pads[rank:], strict=True)]
        return [[given.get_int("ceil_mode", 0), *(n for axis in axes for n in axis)], *self.inputs]


def find_max_pools(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[MaxPoolWithIndices]:
    for node in graph:
        if is_a(node, "MaxPool") and len(node.outputs) == 2 and is_float32(node.inputs[0]) and _suits(node):
            yield MaxPoolWithIndices(nodes=[node], inputs=operands_of(node), outputs=node.outputs)


def _suits(node: ir.Node) -> bool:
    given = node.attributes
    plain = given.get_string("auto_pad", "NOTSET") == "NOTSET" and not given.get_int("storage_order")
    return plain and max(given.get_ints("dilations", [1])) == 1 and len(given["kernel_shape"].as_ints()) <= _AXES
