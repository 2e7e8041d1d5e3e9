"""Real 16-bit rounding on CPU.

The CPU provider runs float16 operators in float32 and drops the rounding between them, so nothing overflows or
underflows as it would on a GPU, and it refuses bfloat16. Float32 operators between explicit casts do round.
"""

from collections.abc import Collection

import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.flow import subgraphs
from ortclip.graph.functions import DOMAIN
from ortclip.graph.splice import inline_where
from ortclip.graph.tensor import FLOAT
from ortclip.graph.traits import SHAPE_READERS

_NEEDS_NO_ARITHMETIC = SHAPE_READERS | {"Cast", "Constant"}


def round_explicitly(model: ir.Model, types: Collection[ir.DataType]) -> None:
    def is_half(value: ir.Value | None) -> bool:
        return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in types

    calls = (node for node in model.graph.all_nodes() if node.op_identifier() in model.functions)
    bodies = {model.functions[call.op_identifier()].graph for call in calls if any(map(is_half, call.inputs))}
    inline_where(model, lambda node: node.graph in bodies or any(map(is_half, node.outputs)))
    for node in list(model.graph.all_nodes()):
        if node.op_type in _NEEDS_NO_ARITHMETIC or node.domain == DOMAIN or any(subgraphs(node)):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and is_half(value):
                widen = _cast(node, value, FLOAT, f"{node.outputs[0].name}/widened{index}")
                node.prepend(widen)
                node.replace_input_with(index, widen.outputs[0])
        for value in node.outputs:
            if is_half(value):
                name, dtype = value.name, value.dtype or FLOAT
                value.name, value.type = f"{name}/unrounded", ir.TensorType(FLOAT)
                narrow = _cast(node, None, dtype, f"{name}/rounded")
                node.append(narrow)
                narrow.outputs[0].name, narrow.outputs[0].shape = name, value.shape
                value.replace_all_uses_with(narrow.outputs[0], replace_graph_outputs=True)
                narrow.replace_input_with(0, value)


def _cast(beside: ir.Node, source: ir.Value | None, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=None if source is None else source.shape)
    namespace = {NAMESPACE: beside.metadata_props.get(NAMESPACE, "cast")}
    return ir.node("Cast", [source], {"to": int(dtype)}, outputs=[result], name=name, metadata_props=namespace)
