"""The one way to cut a model down: `keep_only` in place, and `part` on a copy."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.errors import Error, listing
from ortclip.graph.dataflow import every_node, is_read, remove_dead_nodes


def keep_only(model: ir.Model, outputs: Iterable[ir.Value]) -> None:
    """Cuts the model down to these outputs. It loses the inputs, functions and domains that only the rest needed.

    This is not `ir.convenience.extract`, whose copy has its initializers in another order in every process.
    """
    graph = model.graph
    read = [value for value in graph.inputs if is_read(value)]
    graph.outputs[:] = list(dict.fromkeys(outputs))
    remove_dead_nodes(graph)
    lost = {value for value in read if not is_read(value)}
    graph.inputs[:] = [value for value in graph.inputs if value not in lost]
    for value in lost:
        graph.initializers.pop(value.name or "", None)
    passes.RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    used = {node.domain for node in every_node(model)}
    for domain in model.opset_imports.keys() - {"", *used}:
        del model.opset_imports[domain]


def part(model: ir.Model, *, inputs: Collection[str] = (), outputs: Sequence[str] | None = None) -> ir.Model:
    """A copy in which the values `inputs` are given from outside, or which computes only `outputs`.

    These inputs come last, in their order. Choosing the outputs also drops the inputs that they do not need.
    """
    copy = model.clone()
    graph = copy.graph
    values = {value.name: value for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    if lost := [name for name in (*inputs, *(outputs or ())) if name not in values]:
        raise Error(f"The model is damaged: its graph has no value {listing(lost)}.")
    given = dict.fromkeys(_as_input(values[name]) for name in inputs)
    interface = [*(value for value in graph.inputs if value not in given), *given]
    keep_only(copy, graph.outputs if outputs is None else [values[name] for name in outputs])
    graph.inputs[:] = [value for value in interface if outputs is None or value.uses()]
    return copy


def _as_input(value: ir.Value) -> ir.Value:
    if value.is_graph_input():
        return value
    given = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(given)
    value.name = f"{value.name}/replaced"  # its node may live on for another output
    return given
