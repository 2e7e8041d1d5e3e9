"""Puts two kernels in place of cross-entropy and its gradient, which spares two tensors of the logits' size."""

import onnx_ir as ir

from ortclip.backends.cpu.rewriting import constant_of, dims_of, is_float32, made_by, only_reader, replace
from ortclip.backends.cpu.scatter import sizes_of_zeros
from ortclip.graph.tensor import INT64


def fuse_likelihoods(graph: ir.Graph) -> None:
    for node in list(graph):
        if made_by(node.outputs[0], "LogSoftmax") and is_float32(node.inputs[0]) and _is_on_last_axis(node, -1):
            _fuse(graph, node)


def _is_on_last_axis(node: ir.Node, default: int) -> bool:
    return node.attributes.get_int("axis", default) in (-1, len(dims_of(node.outputs[0]) or ()) - 1)


def _fuse(graph: ir.Graph, softmax: ir.Node) -> None:
    logits, log_p = softmax.inputs[0], softmax.outputs[0]
    readers = [node for node in log_p.consumers() if node.op_type != "Shape"]
    if [node.op_type for node in readers] != ["GatherElements", "Exp"] or log_p.is_graph_output():
        return
    gather, exp = readers
    labels, product = gather.inputs[1], only_reader(exp)
    difference = product and only_reader(product)
    if labels is None or labels.dtype != INT64 or (dims_of(labels) or ())[-1:] != (1,) or difference is None:
        return
    scatter = _scatter_before(difference, exp.outputs[0])
    if scatter is None or scatter.inputs[1] is not labels or not _has_shape_of(sizes_of_zeros(scatter), log_p):
        return
    if gather.graph is graph and _is_on_last_axis(gather, 0) and _is_on_last_axis(scatter, 0):
        _, statistics = replace(gather, "LogLikelihood", None, [logits, labels], outputs=2)
        replace(difference, "LogLikelihoodGradient", None, [logits, labels, statistics, scatter.inputs[2]])


def _scatter_before(difference: ir.Node, probabilities: ir.Value) -> ir.Node | None:
    """The scatter that makes dy, if the node is LogSoftmax's gradient: dy - probabilities * sum(dy)."""
    if not made_by(difference.outputs[0], "Sub"):
        return None
    dy, product = difference.inputs[0], made_by(difference.inputs[1], "Mul")
    total = made_by(product.inputs[1], "ReduceSum") if product and product.inputs[0] is probabilities else None
    if total is None or len(total.inputs) < 2 or total.inputs[0] is not dy:
        return None
    axes, last = constant_of(total.inputs[1]), len(dims_of(probabilities) or ()) - 1
    per_row = axes is not None and axes.tolist() in ([-1], [last]) and total.attributes.get_int("keepdims") != 0
    return made_by(dy, "ScatterElements") if per_row else None


def _has_shape_of(sizes: ir.Value | None, x: ir.Value) -> bool:
    if (shape := made_by(sizes, "Shape")) is not None:
        return shape.inputs[0] is x and not shape.attributes
    return (fixed := constant_of(sizes)) is not None and tuple(fixed.tolist()) == dims_of(x)
