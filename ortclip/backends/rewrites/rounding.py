"""Real 16-bit rounding on CPU.

The CPU provider runs float16 operators in float32 and drops the rounding between them, so nothing overflows or
underflows as it would on a GPU, and it refuses bfloat16. Float32 operators between explicit casts do round.
"""

from collections.abc import Collection

import onnx_ir as ir

from ortclip.graph.dataflow import subgraphs
from ortclip.graph.editor import Editor
from ortclip.graph.functions import DOMAIN
from ortclip.graph.splice import inline_where
from ortclip.graph.tensor import FLOAT

_NEEDS_NO_ARITHMETIC = {"Shape", "Cast", "Constant"}


def round_explicitly(model: ir.Model, types: Collection[ir.DataType]) -> None:
    def is_half(value: ir.Value | None) -> bool:
        return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in types

    calls = (node for node in model.graph.all_nodes() if node.op_identifier() in model.functions)
    bodies = {model.functions[call.op_identifier()].graph for call in calls if any(map(is_half, call.inputs))}
    inline_where(model, lambda node: node.graph in bodies or any(map(is_half, node.outputs)))
    edit = Editor(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type in _NEEDS_NO_ARITHMETIC or node.domain == DOMAIN or any(subgraphs(node)):
            continue
        with edit.before(node):
            for index, value in enumerate(node.inputs):
                if value is not None and is_half(value):
                    node.replace_input_with(index, _cast(edit, value, FLOAT, f"{node.outputs[0].name}/widened{index}"))
        with edit.after(node):
            for value in filter(is_half, node.outputs):
                name = value.name
                rounded = _cast(edit, value, value.dtype or FLOAT, f"{name}/rounded")
                edit.interpose(value, rounded)
                value.name, value.type = edit.unused_name(f"{name}/unrounded"), ir.TensorType(FLOAT)


def _cast(edit: Editor, x: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    y = edit.Cast(x, to=int(dtype))
    y.name, y.type, y.shape = edit.unused_name(name), ir.TensorType(dtype), x.shape
    return y
