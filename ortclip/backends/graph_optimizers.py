"""Keeps a model from the runtime's graph optimizers that would break it."""

import onnx_ir as ir

from ortclip.fusion.patterns.nodes import dims_of, made_by, order_of
from ortclip.graph.editor import Editor


def unsafe_optimizers(model: ir.Model) -> list[str]:
    """MatmulTransposeFusion moves a Cast before it finds that the ranks differ, and may leave the graph broken."""
    nodes = list(model.graph.all_nodes())
    at_risk = any(map(_moves_batch_axes, nodes)) and any(map(_is_uneven_matmul_of_casts, nodes))
    return ["MatmulTransposeFusion"] if at_risk else []


def suit_unsafe_optimizers(model: ir.Model) -> None:
    """For a host that does not know to turn them off: both sides of a matmul get the same rank, which is free."""
    edit = Editor(model)
    for node in list(filter(_is_uneven_matmul_of_casts, model.graph.all_nodes())) if unsafe_optimizers(model) else ():
        ranks = [len(dims_of(x) or ()) for x in node.inputs]
        if min(ranks) > 1 and (x := node.inputs[side := ranks.index(min(ranks))]) is not None:
            added = max(ranks) - min(ranks)
            with edit.before(node):
                raised = edit.along("Unsqueeze", x, list(range(added)))
            raised.type, raised.shape = x.type, ir.Shape([*[1] * added, *(x.shape or ())])
            node.replace_input_with(side, raised)


def _moves_batch_axes(node: ir.Node) -> bool:
    """Whether it is a Transpose that puts the first axis among the last two, and keeps the order of the others."""
    order = order_of(node)
    return len(order) > 2 and 0 in order[-2:] and [axis for axis in order if axis] == list(range(1, len(order)))


def _is_uneven_matmul_of_casts(node: ir.Node) -> bool:
    if node.op_type != "MatMul" or not any(made_by(x, "Cast") for x in node.inputs):
        return False
    a, b = map(dims_of, node.inputs)
    return a is None or b is None or len(a) != len(b)
