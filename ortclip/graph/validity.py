"""The structure that all later stages rely on.

onnx.checker would refuse much that runs well, such as the runtime's own operators and outputs without a shape.
"""

from typing import Any

import onnx
import onnx_ir as ir

from ortclip.graph.inference import find_schema
from ortclip.graph.replay import describe

_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single


def check_structure(graph: ir.Graph, opset: int | None) -> None:
    """Raises ValueError at the first fault of this graph, its subgraphs aside."""
    results = [value for node in graph for value in node.outputs]
    sources = [*graph.inputs, *(value for value in graph.initializers.values() if not value.is_graph_input())]
    names = [value.name for value in (*sources, *results) if value.name]
    _check_text(graph.name, *names, *graph.metadata_props.values())
    if len(set(names)) < len(names) or not all(value.name for value in (*sources, *graph.outputs)):
        raise ValueError("an input or output has no name, or two values share one")
    for value in sources:
        if value.dtype == ir.DataType.UNDEFINED:
            raise ValueError(f"{value.name!r} has no element type")
    for value in (*graph.outputs, *(value for node in graph for value in node.inputs if value is not None)):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"it reads {value.name!r}, which nothing in it defines")
    for node in graph:
        _check_text(node.op_type, node.domain, node.name, *node.attributes, *node.metadata_props.values())
        if fault := _fault(node, None if opset is None or node.domain else find_schema(node.op_type, opset)):
            raise ValueError(f"{describe(node)} {fault}")


def _check_text(*texts: object) -> None:
    """Protocol buffers hand over bytes for a string that they cannot decode."""
    if any(isinstance(text, bytes) for text in texts):
        raise ValueError("a name or a metadata entry is not UTF-8")


def _fault(node: ir.Node, schema: onnx.defs.OpSchema | None) -> str | None:
    if not node.op_type:
        return "has no operator"
    for name, attribute in node.attributes.items():
        known: Any = schema.attributes.get(name) if schema else None
        expected = attribute.type if known is None else int(known.type)
        if attribute.type == ir.AttributeType.UNDEFINED or attribute.type != expected:
            return f"has the attribute {name!r} with the wrong type"
    if schema is None:
        return None
    for name, declared in schema.attributes.items():
        if declared.required and name not in node.attributes:
            return f"lacks the attribute {name!r}"
    for formal, given in zip(schema.inputs, (*node.inputs, *[None] * len(schema.inputs)), strict=False):
        # The runtime lets Resize leave its region and scales out even at opsets that require them.
        if formal.option == _SINGLE and given is None and node.op_type != "Resize":
            return f"lacks its input {formal.name!r}"
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) < schema.min_output:
        return f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs"
    return None
