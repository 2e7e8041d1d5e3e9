"""The bodies of Loop and Scan. They run many times, so their kernels count most."""

from collections.abc import Iterator

import onnx_ir as ir

from ortclip.fusion.patterns.nodes import is_a
from ortclip.graph import loops
from ortclip.graph.constant_propagation import MOST_ELEMENTS
from ortclip.graph.dataflow import reads, subgraphs
from ortclip.graph.traits import constant_of


def loops_in(graph: ir.Graph) -> Iterator[ir.Node]:
    """The Loop and Scan nodes, also those in a branch, but not those in another loop."""
    for node in graph:
        if is_a(node, *loops.OPERATORS):
            yield node
        else:
            yield from (loop for branch in subgraphs(node) for loop in loops_in(branch))


class Detached:
    """A loop's body as a model of its own. What it reads from outside are more inputs, or copies of small constants."""

    def __init__(self, loop: ir.Node, owner: ir.Model) -> None:
        self._loop, body = loop, loop.attributes["body"].as_graph()
        inner = {body, *body.subgraphs()}
        outer = dict.fromkeys(x for node in body for x in reads(node) if x.graph not in inner)
        graph = body.clone(allow_outer_scope_values=True)
        self._outer: list[ir.Value] = []
        for x in outer:
            copy = ir.Value(name=x.name, type=x.type, shape=x.shape)
            if (data := constant_of(x, MOST_ELEMENTS)) is None:
                graph.inputs.append(copy)
                self._outer.append(x)
            else:
                copy.const_value = ir.Tensor(data, x.dtype)
                graph.register_initializer(copy)
            scopes = {graph, *graph.subgraphs()}
            for node, index in [use for use in x.uses() if use.node.graph in scopes]:
                node.replace_input_with(index, copy)
        graph.opset_imports.update(owner.opset_imports)
        self.model = ir.Model(graph, ir_version=owner.ir_version)

    def put_back(self) -> None:
        """The model's graph, whose inputs and outputs are still in their order, becomes the body."""
        graph = self.model.graph
        for x in reversed(self._outer):
            graph.inputs.pop().replace_all_uses_with(x)
        for scope in (graph, *graph.subgraphs()):  # no name may hide one of the outer graph's
            made = (y for node in scope for y in node.outputs)
            for value in [*scope.inputs, *scope.initializers.values(), *made]:
                value.name = value.name and f"{self._loop.name}/{value.name}"
        self._loop.attributes["body"] = ir.AttrGraph("body", graph)
