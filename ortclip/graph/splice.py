"""Replaces single nodes of a finished graph, so that all others keep their names and their places."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.graph.builder import NAMESPACE, Builder, declared_dims
from ortclip.graph.constant_propagation import MOST_ELEMENTS
from ortclip.graph.editor import hand_over
from ortclip.graph.replay import Replay
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.graph.traits import constant_of
from ortclip.iterables import grouped

# `formula(op, node, *inputs)` builds what stands for the node, and returns its outputs.
Formula = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Rewrite:
    applies: Callable[[ir.Node], bool]
    formula: Formula


def rewrite(*operators: str, when: Callable[[ir.Node], bool] = lambda _: True) -> Callable[[Formula], Rewrite]:
    def applies(node: ir.Node) -> bool:
        return node.op_type in operators and not node.domain and when(node)

    return lambda formula: Rewrite(applies, formula)


def splice(node: ir.Node, formula: Formula, opset: int, *extra: ir.Value) -> list[ir.Node]:
    """Returns the new nodes. `extra` values are passed to the formula before the node's inputs."""
    nodes = _bypassed(node, formula, opset, *extra)
    _remove([node])
    return nodes


def _remove(nodes: Iterable[ir.Node]) -> None:
    """One call for each graph, because a call walks the graph's outputs."""
    for graph, own in grouped(nodes, lambda node: node.graph).items():
        assert graph is not None
        graph.remove(own, safe=True)


def _bypassed(node: ir.Node, formula: Formula, opset: int, *extra: ir.Value) -> list[ir.Node]:
    op, graph = Builder("splice", opset), node.graph
    assert graph is not None
    outer: dict[ir.Value, ir.Value] = {}

    def operand(value: ir.Value | None) -> Tensor | None:
        if value is None:
            return None
        tensor = op.input(f"operand{len(outer)}", value.dtype or FLOAT, declared_dims(value))
        tensor.value.type = value.type
        tensor.contents = constant_of(value, MOST_ELEMENTS)
        outer[tensor.value] = value
        return tensor

    built = formula(op, node, *map(operand, (*extra, *node.inputs)))
    for index, tensor in enumerate([built] if isinstance(built, Tensor) else built):
        op.output(f"result{index}", tensor)
    op.prune()
    nodes, results = list(op.graph), list(op.graph.outputs)
    op.graph.outputs.clear()
    op.graph.remove(nodes)
    for inner, value in outer.items():
        inner.replace_all_uses_with(value)
    stem = node.name or node.outputs[0].name
    for number, new in enumerate(inner for top in nodes for inner in (top, *_nested(top))):
        new.name = f"{stem}/{new.op_type}.{number}"
        new.metadata_props[NAMESPACE] = node.metadata_props.get(NAMESPACE, "target")
        for index, value in enumerate(new.outputs):
            value.name = f"{new.name}:{index}" if index else new.name
    graph.insert_before(node, nodes)
    for old, result in zip(node.outputs, results, strict=False):
        hand_over(old, result)
    return nodes


def _nested(node: ir.Node) -> list[ir.Node]:
    return list(ir.traversal.RecursiveGraphIterator([node]))[1:]  # type: ignore[arg-type]


def inline_where(model: ir.Model, needs_rewrite: Callable[[ir.Node], bool]) -> None:
    """Inlines the functions that have such a node in their body. The others stay calls, which kernels can replace."""
    opset = model.opset_imports[""]

    def is_affected(function: ir.Function) -> bool:
        called = (model.functions.get(node.op_identifier()) for node in function.all_nodes())
        return any(map(needs_rewrite, function.all_nodes())) or any(f is not None and is_affected(f) for f in called)

    def body(op: Builder, call: ir.Node, *arguments: Tensor) -> list[Tensor]:
        function = model.functions[call.op_identifier()]
        # A replay infers the shapes of this very call, which the body does not know.
        return Replay(op, dict(zip(function.inputs, arguments, strict=False))).inline(function.graph)

    affected = {key for key, function in model.functions.items() if is_affected(function)}
    if with_attributes := {key for key in affected if model.functions[key].attributes}:
        passes.InlinePass(lambda function: function.identifier() in with_attributes)(model)
    while calls := [node for node in model.graph.all_nodes() if node.op_identifier() in affected]:
        for call in calls:
            _bypassed(call, body, opset)
        _remove(calls)
    for key in affected:
        model.functions.pop(key, None)
