"""Applies a backend's rewrites until none is left to make. Custom operators stay as they are."""

from collections.abc import Sequence

import onnx_ir as ir

from ortclip.backends.rewrites import opset
from ortclip.backends.rewrites.operators import Operators
from ortclip.backends.rewrites.widening import has_kernel, is_shape_arithmetic, widening
from ortclip.errors import Error
from ortclip.graph.dataflow import every_node, remove_dead_nodes
from ortclip.graph.replay import describe
from ortclip.graph.splice import Rewrite, inline_where, splice
from ortclip.graph.tensor import Unsupported


def apply_rewrites(
    model: ir.Model, target: str, forms: Sequence[Rewrite], operators: Operators | None, newest_opset: int | None
) -> None:
    newer = model.opset_imports[""]
    older = min(newer, newest_opset or newer)
    rewrites = [*forms, *(opset.lowering(newer, older) if older < newer else ())]
    rewrites += [widening(operators, older)] if operators else []
    inline_where(model, lambda node: any(rewrite.applies(node) for rewrite in rewrites))
    pending = every_node(model)
    while pending:
        node = pending.pop()
        try:
            if rewrite := next((rewrite for rewrite in rewrites if rewrite.applies(node)), None):
                pending += splice(node, rewrite.formula, older)
            elif older < newer:
                opset.check_exists(node, newer, older)
        except Unsupported as error:
            raise Error(
                f"{describe(node)} has no form for the target {target}: {error}. "
                "Export the model without it, or use another target or provider."
            ) from error
    if older < newer:
        opset.relabel(model, older)
    _remove_dead_nodes(model.graph)


def _remove_dead_nodes(graph: ir.Graph) -> None:
    """Initializers stay: export needs even those that the step does not read."""
    initializers = list(graph.initializers.values())
    remove_dead_nodes(graph)
    for value in initializers:
        graph.register_initializer(value)


def operators_lacking(model: ir.Model, operators: Operators) -> list[str]:
    known = dict[ir.Node, bool]()
    lacking = [node for node in every_node(model) if not node.domain and not has_kernel(operators, node)]
    if model.opset_imports[""] >= 22:  # from here on it has bfloat16
        lacking = [node for node in lacking if node.op_type != "Conv"]
    return sorted({node.op_type for node in lacking if not is_shape_arithmetic(node, known)})
