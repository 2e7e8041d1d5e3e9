"""Names the runtime's graph optimizers that a model must do without."""

import onnx_ir as ir

from ortclip.fusion.patterns import dims_of, made_by, order_of


def unsafe_optimizers(model: ir.Model) -> list[str]:
    """MatmulTransposeFusion moves a Cast before it finds that the ranks differ, and may leave the graph broken."""
    nodes = list(model.graph.all_nodes())
    at_risk = any(map(_moves_batch_axes, nodes)) and any(map(_is_uneven_product_of_casts, nodes))
    return ["MatmulTransposeFusion"] if at_risk else []


def _moves_batch_axes(node: ir.Node) -> bool:
    """Whether it is a Transpose that puts the first axis among the last two, and keeps the order of the others."""
    order = order_of(node)
    return len(order) > 2 and 0 in order[-2:] and [axis for axis in order if axis] == list(range(1, len(order)))


def _is_uneven_product_of_casts(node: ir.Node) -> bool:
    if node.op_type != "MatMul" or not any(made_by(x, "Cast") for x in node.inputs):
        return False
    a, b = map(dims_of, node.inputs)
    return a is None or b is None or len(a) != len(b)
