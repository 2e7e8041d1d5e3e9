"""Model-local functions in the domain `ortclip`. Their bodies are the specification of the fused kernels."""

from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import Tensor

DOMAIN = "ortclip"


def as_function(name: str, body: Builder) -> ir.Function:
    remove_dead_nodes(body.graph)
    for node in body.graph:
        for value in node.outputs:
            value.shape = None  # one body serves tensors of every shape
    return ir.Function(DOMAIN, name, graph=body.graph, attributes=[])


def traced(name: str, formula: Callable[..., Tensor], opset: int, **inputs: ir.DataType) -> ir.Function:
    """The function that `formula(op, *inputs)` builds, for inputs of any shape."""
    body = Builder(name, opset)
    with body.scope(name):
        body.output("result", formula(body, *(body.input(key, dtype, None) for key, dtype in inputs.items())))
    return as_function(name, body)


def call(op: Builder, function: ir.Function, inputs: Sequence[Tensor], like: Sequence[Inferred]) -> tuple[Tensor, ...]:
    """Calls a function whose results have the types in `like`."""
    op.functions.setdefault(function.name, function)
    return op.emit(f"{DOMAIN}::{function.name}", inputs, outputs=like)


def fingerprint(function: ir.Function) -> Hashable:
    """Equal for functions with the same interface and the same nodes, whatever their inner names."""
    numbers: dict[ir.Value | None, object] = {None: None, **{value: value.name for value in function.inputs}}
    nodes = []
    for index, node in enumerate(function):
        attributes = sorted((name, _attribute_key(attribute)) for name, attribute in node.attributes.items())
        nodes.append((node.op_identifier(), tuple(numbers.get(value) for value in node.inputs), tuple(attributes)))
        numbers.update({value: (index, slot) for slot, value in enumerate(node.outputs)})
    return tuple(value.name for value in function.inputs), tuple(nodes), tuple(map(numbers.get, function.outputs))


def _attribute_key(attribute: ir.Attr) -> str:
    data = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return repr((data.dtype, data.shape.numpy(), bytes(data.tobytes())))
    return repr(list(data) if isinstance(data, tuple | list) else data)
