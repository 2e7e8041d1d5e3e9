"""One kernel for a matrix product and what surrounds it: transposes, scalar factors, a bias and Relu.

The runtime is only fast on weights that it packs, which takes one copy of a frozen weight for each pass. And it copies
an operand to move its heads.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.backends.cpu.views import MOST_AXES, View, destination_view, plain_view, source_view
from ortclip.fusion.patterns.nodes import dims_of, is_a, is_float32, only_reader, operands_of, rank_of
from ortclip.graph.editor import Editor

# In a batch of narrower matrices, most of a tile would idle.
NARROWEST = 8


@dataclass(eq=False, kw_only=True)
class FusedMatMul(Kernel):
    # The two operands and the result.
    views: Sequence[View]
    relu: bool
    threads: int

    def operands(self, edit: Editor) -> Sequence[object]:
        factors = sum(len(view.factors) for view in self.views)
        return [[self.threads, factors, self.relu, *(n for view in self.views for n in view.settings)], *self.inputs]


def find_matmuls(graph: ir.Graph, found: Sequence[Kernel], *, threads: int) -> Iterator[FusedMatMul]:
    # Other kernels read or write these, so no view reaches past them.
    stored = {value for region in found for value in region.outputs}
    needed = {value for region in found for value in region.inputs}
    for node in graph:
        if is_a(node, "MatMul", "Gemm") and _suits(node):
            yield (region := _around(node, stored, needed, threads))
            stored.update(region.outputs)


def _suits(node: ir.Node) -> bool:
    (a, b, *rest), y = node.inputs, node.outputs[0]
    if b is None or not (is_unscaled(node) and all(is_float32(x) and 2 <= rank_of(x) <= MOST_AXES for x in (a, b, y))):
        return False
    if rank_of(b) > 2:
        return all(size is None or size >= NARROWEST for size in (dims_of(y) or ())[-2:])
    return all(c is None or is_bias(c, y) for c in rest)


def is_unscaled(product: ir.Node) -> bool:
    return product.attributes.get_float("alpha", 1.0) == product.attributes.get_float("beta", 1.0) == 1


def is_bias(value: ir.Value | None, of: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and None not in dims and dims == (dims_of(of) or (None,))[-1:]


def _around(node: ir.Node, stored: Container[ir.Value], needed: Container[ir.Value], threads: int) -> FusedMatMul:
    (left, right, *bias), result = operands_of(node), node.outputs[0]
    a = source_view(left, stored, flipped=bool(node.attributes.get_int("transA")))
    b = source_view(right, stored, flipped=bool(node.attributes.get_int("transB")))
    y = plain_view(result) if bias else destination_view(node, needed)
    if not bias and (add := only_reader(node)) and is_a(add, "Add"):
        bias = [value for value in operands_of(add) if value is not result and is_bias(value, result)]
        y = View(add.outputs[0], y.places, nodes=(add,)) if bias else y
    nodes = list(dict.fromkeys((*a.nodes, *b.nodes, node, *y.nodes)))
    if (relu := only_reader(nodes[-1])) and is_a(relu, "Relu"):
        nodes.append(relu)
    return FusedMatMul(
        nodes=nodes,
        inputs=[a.stored, b.stored, *a.factors, *b.factors, *y.factors, *bias],
        outputs=nodes[-1].outputs,
        views=(a, b, y),
        relu=nodes[-1] is relu,
        threads=threads,
    )
