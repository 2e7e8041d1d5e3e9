"""Small questions about a graph's nodes and values, from which patterns are built. None changes anything."""

import onnx_ir as ir

from ortclip.graph.tensor import FLOAT
from ortclip.graph.traits import constant_of

# Axes, sizes and bounds. Reading a larger constant could load a weight from disk.
_MOST_SETTINGS = 64


def is_a(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node.op_type in op_types and not node.domain


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_a(node, *op_types) else None


def source_of(node: ir.Node, op_type: str, index: int = 0) -> ir.Node | None:
    """The node that makes one of its inputs, if it is this operator."""
    return made_by(node.inputs[index], op_type) if index < len(node.inputs) else None


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are given."""
    return [value for value in node.inputs if value is not None]


def dims_of(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """None for a size that is not fixed."""
    shape = None if value is None else value.shape
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def is_float32(value: ir.Value | None) -> bool:
    """Whether it is a float32 tensor of known rank."""
    return value is not None and value.type == ir.TensorType(FLOAT) and value.shape is not None


def integers_of(value: ir.Value | None) -> list[int] | None:
    """The elements of a short constant vector, such as axes or sizes."""
    data = constant_of(value, _MOST_SETTINGS)
    return data.tolist() if data is not None and data.ndim == 1 else None


def number_of(value: ir.Value | None) -> float | None:
    """The value of a constant without axes."""
    data = constant_of(value, 1)
    return data.item() if data is not None and data.ndim == 0 else None


def order_of(node: ir.Node | None) -> list[int]:
    """A Transpose's order of axes. For any other node it is empty."""
    if node is None or not is_a(node, "Transpose"):
        return []
    return list(node.attributes.get_ints("perm", range(len(node.outputs[0].shape or ()))[::-1]))


def scalars_joined_in(vector: ir.Value | None) -> list[ir.Value | None]:
    """What a vector was put together from with Reshape and Concat. None stands for any other part."""
    concat = made_by(vector, "Concat")
    parts = [made_by(part, "Reshape") for part in concat.inputs] if concat else []
    return [part.inputs[0] if part else None for part in parts]


def sizes_of_zeros(node: ir.Node) -> ir.Value | None:
    """The output's sizes, if the node is a scatter that adds into zeros, as the gradient of a gather is."""
    adds = is_a(node, "ScatterElements") and node.attributes.get_string("reduction") == "add"
    zeros = made_by(node.inputs[0], "Expand") if adds else None
    return zeros.inputs[1] if zeros is not None and number_of(zeros.inputs[0]) == 0 else None
