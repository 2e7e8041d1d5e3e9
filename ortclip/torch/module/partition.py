"""Cuts a traced graph into runs of nodes for ONNX Runtime, between the nodes that stay in PyTorch."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ortclip.iterables import reachable
from ortclip.torch.internals import pytree
from ortclip.torch.module.random_draws import Draw

aten = torch.ops.aten

# Keys of a node's metadata.
VARIES, NAME = "ortclip.requires_grad", "ortclip.name"
_BLOCKING = {
    *(aten.detach, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_FREE = (aten.reshape.default, aten.empty.memory_format, aten.empty_like.default, aten.lift_fresh_copy.default)


def mark_gradients(graph: fx.Graph) -> None:
    """From the inputs that require a gradient, marks the nodes that may."""
    for node in graph.nodes:
        if node.op == "call_function":
            values = pytree.tree_leaves(node.meta.get("val"))
            has_floats = any(isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in values)
            passes = has_floats and getattr(node.target, "overloadpacket", None) not in _BLOCKING
            node.meta[VARIES] = passes and any(x.meta.get(VARIES) for x in node.all_input_nodes)


def sources_of(outputs: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes that autograd would give a gradient from these, if only one of zeros."""
    return set(reachable((node for node in outputs if node.meta.get(VARIES)), _varying_inputs))


def _varying_inputs(node: fx.Node) -> list[fx.Node]:
    only_counts = node.target is aten.linalg_vector_norm.default and node.args[1:2] == (0,)
    return [] if only_counts else [x for x in node.all_input_nodes if x.meta.get(VARIES)]


def partitioned(
    root: torch.nn.Module, graph: fx.Graph, outside: Collection[fx.Node], runner: Callable[[fx.Graph], Any]
) -> Callable[..., Any]:
    """A function that does what the graph does. `runner` gives one for each run of nodes between those outside."""
    whole, copies, pending = fx.Graph(), dict[fx.Node, fx.Node](), list[fx.Node]()

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = whole.node_copy(node, copy_of)
        return copies[node]

    def flush() -> None:
        part, inputs, outputs = extracted(pending)
        if outputs and (not outside or any(map(_computes, pending))):
            results = whole.call_function(runner(part), tuple(map(copy_of, inputs)))
            copies.update({y: whole.call_function(operator.getitem, (results, i)) for i, y in enumerate(outputs)})
        else:
            for node in pending:
                copy_of(node)
        pending.clear()

    for node in graph.nodes:
        is_part_of_a_result = node.target is operator.getitem and node.args[0] in copies
        if node.op == "placeholder" or isinstance(node.target, Draw) or is_part_of_a_result:
            copy_of(node)
        elif node.op == "output" or node in outside:
            flush()
            copy_of(node)
        elif node.op != "get_attr":
            pending.append(node)
    return fx.GraphModule(root, whole).forward


def extracted(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """A graph of these nodes alone, with the nodes that its inputs and its outputs stand for."""
    part, inside = fx.Graph(), set(nodes)
    read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs, copies = sorted(x for x in read if x.op != "get_attr"), {}
    for x in inputs:
        copies[x] = part.placeholder(x.name)
        copies[x].meta = {key: x.meta[key] for key in ("val", VARIES, NAME) if key in x.meta}
    for node in (*(x for x in read if x.op == "get_attr"), *nodes):
        copies[node] = part.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    part.output([copies[y] for y in outputs])
    return part, inputs, outputs


def _computes(node: fx.Node) -> bool:
    is_view = node.target in _FREE or node.target is operator.getitem or getattr(node.target, "is_view", False)
    return not is_view and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
