"""Two kernels for cross-entropy and its gradient, which spare two tensors of the logits' size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import (
    dims_of,
    integers_of,
    is_a,
    is_float32,
    is_on_last_axis,
    is_shape_of,
    made_by,
    only_reader,
    operands_of,
    rank_of,
    sizes_of_zeros,
)
from ortclip.fusion.regions import Kind
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import FLOAT, INT64


@dataclass(eq=False, kw_only=True)
class CrossEntropy(Kernel):
    kind: Kind = Kind.ROWS

    def operands(self, edit: Editor) -> Sequence[object]:
        return self.inputs


class CrossEntropyGrad(CrossEntropy):
    """Its third input is the statistics of each row, which the forward kernel keeps."""


def find_likelihoods(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[CrossEntropy]:
    for node in graph:
        if is_a(node, "LogSoftmax") and is_float32(node.inputs[0]) and is_on_last_axis(node, -1):
            yield from _around(node)


def _around(softmax: ir.Node) -> Iterator[CrossEntropy]:
    (logits,), log_p = operands_of(softmax), softmax.outputs[0]
    readers = [node for node in log_p.consumers() if node.op_type != "Shape"]
    if [node.op_type for node in readers] != ["GatherElements", "Exp"] or log_p.is_graph_output():
        return
    gather, exp = readers
    labels, gradient = operands_of(gather)[1], _gradient_through(exp)
    if labels.dtype != INT64 or (dims_of(labels) or ())[-1:] != (1,) or not gradient:
        return
    scatter = gradient[0]
    if scatter.inputs[1] is not labels or not is_shape_of(sizes_of_zeros(scatter), log_p):
        return
    if gather.graph is softmax.graph and is_on_last_axis(gather, 0) and is_on_last_axis(scatter, 0):
        rows = ir.val("statistics", FLOAT)
        yield CrossEntropy(nodes=[softmax, gather], inputs=[logits, labels], outputs=gather.outputs, extras=[rows])
        inputs = [logits, labels, rows, operands_of(scatter)[2]]
        yield CrossEntropyGrad(nodes=[softmax, exp, *gradient], inputs=inputs, outputs=gradient[-1].outputs)


def _gradient_through(exp: ir.Node) -> list[ir.Node]:
    """The nodes of LogSoftmax's gradient, dy - probabilities * sum(dy), if a scatter makes dy. That comes first."""
    probabilities, product = exp.outputs[0], only_reader(exp)
    if product is None or not is_a(product, "Mul") or product.inputs[0] is not probabilities:
        return []
    difference, total = only_reader(product), made_by(product.inputs[1], "ReduceSum")
    if difference is None or not is_a(difference, "Sub") or difference.inputs[1] is not product.outputs[0]:
        return []
    scatter = made_by(difference.inputs[0], "ScatterElements")
    if scatter is None or total is None or len(total.inputs) < 2 or total.inputs[0] is not scatter.outputs[0]:
        return []
    per_row = integers_of(total.inputs[1]) in ([-1], [rank_of(probabilities) - 1])
    return [scatter, total, product, difference] if per_row and total.attributes.get_int("keepdims") != 0 else []
