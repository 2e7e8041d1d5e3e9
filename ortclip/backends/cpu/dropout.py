"""Dropout's masks as a hash of a counter, as on a GPU. The runtime draws them on one thread, and must store them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.files import Array
from ortclip.format.signature import NEXT
from ortclip.fusion.canonical.intrinsics import MASK_COUNTER, UNIFORM, mask_state
from ortclip.fusion.patterns.nodes import dims_of, is_a, is_float32, only_reader, operands_of, rank_of
from ortclip.fusion.regions import Kind
from ortclip.graph.dataflow import is_read
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import BOOL, FLOAT, INT64, qualified_name
from ortclip.graph.traits import draws_random_numbers


def hash_masks(model: ir.Model) -> dict[str, Array]:
    """Makes each mask a comparison of `Uniform` with the rate, and returns the state that this adds."""
    dropouts = [node for node in model.graph if is_a(node, "Dropout") and _only_draws(node)]
    if not dropouts:
        return {}
    edit = Editor(model)
    counter = edit.input(MASK_COUNTER, INT64, [])
    for salt, node in enumerate(dropouts):
        (x, ratio, training), kept = operands_of(node), node.outputs[1]
        with edit.before(node):
            rate = edit.Mul(ratio, edit.Cast(training, to=int(FLOAT)))
            sizes = edit.Shape(x)
            sizes.type, sizes.shape = ir.TensorType(INT64), ir.Shape([rank_of(x)])
            [drawn] = edit.emit(UNIFORM, [counter, sizes], {"salt": salt, "rank": rank_of(x)})
            for value, shape in ((rate, ir.Shape([])), (drawn, x.shape)):
                value.type, value.shape = ir.TensorType(FLOAT), shape
            kept.type, kept.shape = ir.TensorType(BOOL), x.shape
            edit.substitute(kept, edit.GreaterOrEqual(drawn, rate))
    with edit.before(None, "masks", "optimizer"):
        edit.output(MASK_COUNTER + NEXT, edit.Add(counter, 1), like=counter)
    return mask_state()


def _only_draws(node: ir.Node) -> bool:
    """As in a step, which applies the mask itself."""
    if not draws_random_numbers(node) or len(node.outputs) < 2 or is_read(node.outputs[0]) or "seed" in node.attributes:
        return False
    x, ratio, training = node.inputs
    return rank_of(x) > 0 and is_float32(ratio) and dims_of(ratio) == dims_of(training) == ()


@dataclass(eq=False, kw_only=True)
class DropoutMask(Kernel):
    kind: Kind = Kind.MAP

    def operands(self, edit: Editor) -> Sequence[object]:
        return [[self.nodes[0].attributes.get_int("salt")], *self.inputs]


def find_masks(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[DropoutMask]:
    for node in graph:
        if qualified_name(node) == UNIFORM and (test := only_reader(node)) and is_a(test, "GreaterOrEqual"):
            yield DropoutMask(
                nodes=[node, test], inputs=[*operands_of(node), operands_of(test)[1]], outputs=test.outputs
            )
