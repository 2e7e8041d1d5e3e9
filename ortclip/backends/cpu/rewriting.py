"""What the rewrites that put kernels in place of standard operators have in common."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import FLOAT


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type and not node.domain else None


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """The elements of a small constant."""
    data = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return data.numpy() if data is not None and data.size <= 64 else None


def dims_of(value: ir.Value | None) -> tuple[int | None, ...] | None:
    shape = None if value is None else value.shape
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def stage_of(node: ir.Node) -> str:
    return node.metadata_props.get(NAMESPACE, "").partition("/")[0]


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(FLOAT) and value.shape is not None


def order_of(node: ir.Node | None) -> list[int]:
    """A Transpose's order of axes. For any other node it is empty."""
    if node is None or not made_by(node.outputs[0], "Transpose"):
        return []
    return list(node.attributes.get_ints("perm", range(len(dims_of(node.outputs[0]) or ()))[::-1]))


def swaps_first_axes(node: ir.Node | None) -> bool:
    """Whether the node exchanges the first two axes, and no others."""
    order = order_of(node)
    return order == [1, 0, *range(2, len(order))]


def only_reader(node: ir.Node) -> ir.Node | None:
    if node.outputs[0].is_graph_output():
        return None
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].graph is node.graph else None


def new_constant(before: ir.Node, name: str, integers: ArrayLike) -> ir.Value:
    data = ir.tensor(np.array(integers, np.int64))
    value = ir.Value(name=name, type=ir.TensorType(data.dtype), shape=ir.Shape(data.shape.numpy()))
    before.prepend(ir.node("Constant", [], {"value": data}, outputs=[value], name=name))
    return value


def replace(
    node: ir.Node, kernel: str, settings: Sequence[int] | None, operands: Sequence[ir.Value | None], outputs: int = 1
) -> Sequence[ir.Value]:
    """Lets a kernel's first output be the node's. What only the node needed stays behind, to be removed as dead."""
    name, namespace = f"{node.outputs[0].name}/{kernel}", {NAMESPACE: node.metadata_props.get(NAMESPACE, "fused")}
    table = [] if settings is None else [new_constant(node, f"{name}/settings", settings)]
    fused = ir.Node(DOMAIN, kernel, [*table, *operands], num_outputs=outputs, name=name, metadata_props=namespace)
    for index, value in enumerate(fused.outputs):
        value.name, value.dtype = f"{name}:{index}", FLOAT
    if node.graph is not None:
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [fused], node.outputs, fused.outputs[:1])
    return fused.outputs
