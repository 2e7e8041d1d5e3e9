"""The runtime adds float32 terms one after another, so a long sum drifts. The kernels' own sums do not."""

import math

import onnx_ir as ir

from ortclip.fusion.patterns.nodes import dims_of, integers_of, is_a, is_float32
from ortclip.graph.editor import Editor, replace
from ortclip.graph.tensor import DOUBLE, FLOAT

# Fewer terms keep about four digits at worst.
_MOST_TERMS = 2**13


def widen_long_sums(model: ir.Model) -> None:
    """Takes in float64 each sum that may have many terms."""
    edit = Editor(model)
    for node in [node for node in model.graph.all_nodes() if is_a(node, "ReduceSum", "ReduceMean") and _is_long(node)]:
        with edit.before(node):
            wide = edit.Cast(node.inputs[0], to=int(DOUBLE))
            [total] = edit.emit(node.op_type, [wide, *node.inputs[1:]], node.attributes)
            replace(node, [edit.Cast(total, to=int(FLOAT))])


def _is_long(node: ir.Node) -> bool:
    if not is_float32(node.inputs[0]):
        return False
    dims, axes = dims_of(node.inputs[0]) or (), integers_of(node.inputs[1]) if len(node.inputs) > 1 else None
    sizes = [dims[axis] for axis in axes] if axes else dims
    return math.prod(math.inf if size is None else size for size in sizes) > _MOST_TERMS
