"""Removes casts, reshapes and expansions that change nothing, and readers of shapes that would keep a tensor alive."""

import numpy as np
import onnx_ir as ir

from ortclip.fusion.patterns.nodes import dims_of, is_a, order_of
from ortclip.fusion.regions import stage_of
from ortclip.graph.editor import Editor, bypass, replace
from ortclip.graph.traits import constant_of


def settle_sizes(edit: Editor) -> None:
    for node in list(edit.graph):
        x, y = next(iter(node.inputs), None), node.outputs[0]
        if node.domain or x is None or y.is_graph_output():
            continue
        idle_expansion = node.op_type == "Expand" and all(_would_broadcast(reader, y) for reader in y.consumers())
        idle_cast = node.op_type == "Cast" and x.dtype is not None and x.dtype == node.attributes.get_int("to")
        if idle_expansion or idle_cast or (node.op_type == "Reshape" and _keeps_shape(node, x, y)):
            bypass(node, x)
        elif node.op_type == "Shape":
            _settle(edit, node, x)


def _keeps_shape(node: ir.Node, x: ir.Value, y: ir.Value) -> bool:
    if x.shape is None or y.shape is None or x.shape != y.shape:
        return False
    names = [dim.value for dim in x.shape if not isinstance(dim, int)]
    if None in names:  # elsewhere the reshape may be there to fail on a wrong size, which would broadcast
        return len(names) == 1 and stage_of(node) == "backward"
    return len(set(names)) == len(names)


def _would_broadcast(reader: ir.Node, y: ir.Value) -> bool:
    """Whether the node has another operand of this very shape."""
    return any(x is not y for x in _operands_shaped_like(y, reader))


def _operands_shaped_like(y: ir.Value, node: ir.Node | None) -> list[ir.Value]:
    """Those of a node that broadcasts. Sizes without a name may differ."""
    if node is None or node.domain or node.op_type not in ("Add", "Sub", "Mul", "Div", "Where") or y.shape is None:
        return []
    named = all(isinstance(dim, int) or dim.value is not None for dim in y.shape)
    return [x for x in node.inputs if named and x is not None and x.shape == y.shape]


def _settle(edit: Editor, node: ir.Node, x: ir.Value) -> None:
    if (dims := dims_of(x)) is None:
        return
    while sources := _operands_shaped_like(x, x.producer()):
        node.replace_input_with(0, x := sources[0])
    axes = np.arange(len(dims))[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    order = order_of(transpose := x.producer())
    for reader in node.outputs[0].consumers():
        picked = constant_of(reader.inputs[1], 1) if is_a(reader, "Gather") else None
        if picked is None or picked.size != 1 or not -len(axes) <= picked.item() < len(axes):
            continue
        size, y = dims[axes[picked.item()]], reader.outputs[0]
        if size is not None and not y.is_graph_output():
            with edit.before(reader):
                edit.substitute(y, edit.constant(np.full(picked.shape, size, np.int64)))
    if transpose is not None and order:
        with edit.before(node):
            moved = edit.Gather(edit.Shape(transpose.inputs[0]), np.array(order, np.int64)[axes])
        replace(node, [moved])
