"""Moves a node to a type for which the provider has its kernel."""

from collections.abc import Sequence

import onnx_ir as ir

from ortclip.backends.rewrites.operators import TYPES, Operators
from ortclip.graph.builder import Builder
from ortclip.graph.inference import find_schema
from ortclip.graph.splice import Rewrite
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, HALF_TYPES, INT64, Tensor
from ortclip.graph.traits import SHAPE_READERS, constant_of
from ortclip.iterables import postorder

# Types that hold every value of the first, or for int64 every value up to 2^53.
_WIDER = {**dict.fromkeys(HALF_TYPES, (FLOAT,)), BOOL: (ir.DataType.INT32, FLOAT), INT64: (DOUBLE,)}


def data_type(node: ir.Node) -> ir.DataType | None:
    """The type by which a provider picks the node's kernel."""
    index = node.op_type == "Where"
    value = node.inputs[index] if len(node.inputs) > index else None
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def has_kernel(operators: Operators, node: ir.Node) -> bool:
    dtype = data_type(node)
    return node.op_type in operators and (dtype in operators[node.op_type] or dtype not in TYPES.values())


def is_shape_arithmetic(node: ir.Node, known: dict[ir.Node, bool] | None = None) -> bool:
    """Whether the node depends on sizes and constants alone. The runtime does these on the host, without waiting."""
    known = {} if known is None else known

    def sources(reader: ir.Node) -> list[ir.Node | None]:
        values = () if reader.op_type in SHAPE_READERS else reader.inputs
        return [value.producer() for value in values if value is not None and not value.is_initializer()]

    for each in postorder([node], lambda reader: [x for x in sources(reader) if x is not None and x not in known]):
        known[each] = all(x is not None and known[x] for x in sources(each))
    return known[node]


def widening(operators: Operators, opset: int) -> Rewrite:
    def wider(node: ir.Node) -> ir.DataType | None:
        options = _WIDER.get(data_type(node) or FLOAT, ())
        return next((dtype for dtype in options if dtype in operators[node.op_type]), None)

    def applies(node: ir.Node) -> bool:
        if node.domain or node.op_type not in operators or has_kernel(operators, node) or wider(node) is None:
            return False
        if node.op_type == "Conv" and opset >= 22:  # the first opset at which it has bfloat16
            return False
        return data_type(node) != INT64 or not is_shape_arithmetic(node)

    def widened(op: Builder, node: ir.Node, *inputs: Tensor | None) -> Sequence[Tensor]:
        schema, narrow, wide = find_schema(node.op_type, opset), data_type(node), wider(node)
        assert schema is not None and narrow is not None and wide is not None
        variable = schema.inputs[node.op_type == "Where"].type_str
        operands = list(inputs)
        for index, x in enumerate(inputs):
            if x is not None and schema.inputs[min(index, len(schema.inputs) - 1)].type_str == variable:
                data = constant_of(node.inputs[index]) if x.contents is not None else None
                operands[index] = op.cast(x, wide) if data is None else op.constant(data.astype(wide.numpy()))
        results = op.emit(node.op_type, operands, node.attributes, len(node.outputs))
        return [op.cast(x, old.dtype or x.dtype) for x, old in zip(results, node.outputs, strict=True)]

    return Rewrite(applies, widened)
