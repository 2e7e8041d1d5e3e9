"""What depends on what in a graph, and the one clean-up that is safe on a training graph.

The general-purpose passes are not: they drop Dropout's mask, merge equal tensors and round small constants away.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.data.values()  # the mapping's own view is five times as slow
    return [x.as_graph() for x in attributes if x.type == ir.AttributeType.GRAPH and not x.is_ref()]


def every_node(model: ir.Model) -> list[ir.Node]:
    """Those of its subgraphs and its functions too."""
    return [node for graph in (model.graph, *(f.graph for f in model.functions.values())) for node in graph.all_nodes()]


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value that the node or its subgraphs read."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        found += (*graph.outputs, *(value for inner in graph for value in reads(inner)))
    return found


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_interface(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def ancestors(values: Iterable[ir.Value], stop: Callable[[ir.Node], bool] = lambda _: False) -> set[ir.Node]:
    """The nodes that `values` depend on, leaving out those where `stop` holds and all behind them."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and not stop(node):
            found.add(node)
            pending.extend(reads(node))
    return found


def remove_unread(value: ir.Value) -> None:
    """Removes a value that nothing reads any more, and whatever only it needed."""
    if is_read(value) or value.is_graph_input():
        return
    if (node := value.producer()) is None:
        if value.graph is not None and value.is_initializer():
            del value.graph.initializers[value.name or ""]
    elif node.graph is not None and not any(map(is_read, node.outputs)):
        inputs = list(reads(node))
        node.graph.remove(node, safe=True)
        for earlier in inputs:
            remove_unread(earlier)


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Removes whole nodes that no output needs, and the initializers that only they read."""
    live = ancestors(graph.outputs)
    for scope in (graph, *graph.subgraphs()):
        dead = [node for node in scope if node not in live]
        for node in dead:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        scope.remove(dead)  # all at once, because each call walks the graph's outputs
    for name, value in list(graph.initializers.items()):
        if not is_read(value) and not value.is_graph_input():
            del graph.initializers[name]
