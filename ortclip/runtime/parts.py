"""Parts of a model, as models of their own."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.graph.flow import remove_dead_nodes


def part(model: ir.Model, *, inputs: Collection[str] = (), outputs: Sequence[str] | None = None) -> ir.Model:
    """A copy in which the inner values `inputs` are given from outside, or which computes only `outputs`.

    Choosing the outputs also drops the inputs that they do not need.
    """
    copy = model.clone()
    graph = copy.graph
    values = {value.name: value for node in graph for value in node.outputs}
    if lost := [name for name in (*inputs, *(outputs or ())) if name not in values]:
        raise Error(f"The step is damaged: its graph has no value {listing(lost)}.")
    for name in inputs:
        inner = values[name]
        given = ir.Value(name=name, type=inner.type, shape=inner.shape)
        inner.replace_all_uses_with(given)
        graph.inputs.append(given)
    if outputs is not None:
        graph.outputs[:] = [values[name] for name in outputs]
    remove_dead_nodes(graph)
    if outputs is not None:
        graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    called = {node.op_identifier() for node in graph.all_nodes()}
    if not called & copy.functions.keys():
        copy.functions.clear()
    return copy
