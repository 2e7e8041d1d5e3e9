"""Small questions about a graph's structure, from which every backend builds its finders. None changes anything."""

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


def only_reader(node: ir.Node) -> ir.Node | None:
    """The one node that reads the first output, if it is in the same graph and the host does not read it too."""
    if node.outputs[0].is_graph_output():
        return None
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].graph is node.graph else None


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are given."""
    return [value for value in node.inputs if value is not None]


def dims_of(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """None for a size that is not fixed."""
    shape = None if value is None else value.shape
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def rank_of(value: ir.Value | None) -> int:
    """0 also where the rank is unknown."""
    return len(dims_of(value) or ())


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
    return list(node.attributes.get_ints("perm", range(rank_of(node.outputs[0]))[::-1]))


def swaps_first_axis(node: ir.Node | None, other: int = 1) -> bool:
    """Whether the node exchanges the first axis with this one, and moves no more."""
    order = order_of(node)
    return order == [other, *range(1, other), 0, *range(other + 1, len(order))]


def is_on_last_axis(node: ir.Node, default: int) -> bool:
    """`default` is the operator's, for its attribute `axis`."""
    return node.attributes.get_int("axis", default) in (-1, rank_of(node.outputs[0]) - 1)


def scaling_of(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The matrices and the single number that a Mul reads."""
    if node is not None and is_a(node, "Mul"):
        for x, factor in (node.inputs, node.inputs[::-1]):
            if x is not None and factor is not None and dims_of(factor) in ((), (1,)) and rank_of(x) >= 2:
                return x, factor
    return None


def scalars_joined_in(vector: ir.Value | None) -> list[ir.Value | None]:
    """What a vector was put together from with Unsqueeze and Concat. None stands for any other part."""
    concat = made_by(vector, "Concat")
    parts = [made_by(part, "Unsqueeze") for part in concat.inputs] if concat else []
    return [part.inputs[0] if part else None for part in parts]


def sizes_of_zeros(node: ir.Node) -> ir.Value | None:
    """The output's sizes, if the node is a scatter that adds into zeros, as the gradient of a gather is."""
    adds = is_a(node, "ScatterElements") and node.attributes.get_string("reduction") == "add"
    zeros = made_by(node.inputs[0], "Expand") if adds else None
    return zeros.inputs[1] if zeros is not None and number_of(zeros.inputs[0]) == 0 else None


def index_per_slice(scatter: ir.Node) -> ir.Value | None:
    """If a ScatterElements moves whole slices, as an embedding's gradient does: its indices before they are spread."""
    rank, spread = rank_of(scatter.inputs[2]), made_by(scatter.inputs[1], "Expand")
    reshape = made_by(spread.inputs[0], "Reshape") if spread else None
    if reshape is None or not rank:
        return None
    axis = scatter.attributes.get_int("axis", 0) % rank
    one_per_slice = [-1 if other == axis else 1 for other in range(rank)]
    return reshape.outputs[0] if integers_of(reshape.inputs[1]) == one_per_slice else None


def is_shape_of(sizes: ir.Value | None, x: ir.Value) -> bool:
    if (shape := made_by(sizes, "Shape")) is not None:
        return shape.inputs[0] is x and not shape.attributes
    return (fixed := integers_of(sizes)) is not None and tuple(fixed) == dims_of(x)
