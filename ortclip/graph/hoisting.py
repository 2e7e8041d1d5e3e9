"""Brings the lookups inside If, Loop and Scan up to the main graph, where their indices can be checked."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.graph.dataflow import ancestors, reads, remove_dead_nodes, subgraphs
from ortclip.graph.editor import Editor
from ortclip.graph.lookups import indexed_sizes
from ortclip.graph.loops import Layout
from ortclip.graph.tensor import FLOAT, INT64, qualified_name
from ortclip.graph.traits import SHAPE_READERS

_SCAN_INPUT_LISTS = ("scan_input_axes", "scan_input_directions")


def inner_lookups(nodes: Collection[ir.Node], owners: Sequence[ir.Node] = ()) -> Iterator[tuple[ir.Node, ...]]:
    """Each Gather of a known size in their subgraphs, followed by the nodes around it, from the inside out."""
    for node in nodes:
        if owners and qualified_name(node) in ("Gather", "GatherElements") and _size(node):
            yield (node, *owners)
        for graph in subgraphs(node) if qualified_name(node) in ("If", "Loop", "Scan") else ():
            yield from inner_lookups(list(graph), (node, *owners))


def hoist(edit: Editor, path: Sequence[ir.Node], batch: Collection[ir.Value]) -> ir.Node | None:
    """Adds a lookup that fails where the inner one would, with copies of the nodes around it that compute no more."""
    lookup, *owners = path
    (table, indices), size = lookup.inputs[:2], _size(lookup)
    assert table is not None and indices is not None
    behind = ancestors([table], stop=lambda node: node.op_type in SHAPE_READERS)
    sources = {table, *(value for node in behind for value in reads(node))}
    is_activation = any(x in batch or (x.is_graph_input() and x.graph is not edit.graph) for x in sources)
    for inner, owner in zip(path, owners, strict=False):
        with edit.before(inner, "hoisted"):
            flat = edit.Concat(edit.Reshape(edit.Cast(indices, to=int(INT64)), [-1]), [0], axis=0)
            indices = edit.Concat(edit.ReduceMin(flat), edit.ReduceMax(flat), axis=0)
        indices.type = ir.TensorType(INT64)
        with edit.before(owner, "hoisted"):
            if (indices := (_from_branch if owner.op_type == "If" else _from_loop)(edit, owner, indices)) is None:
                return None
    with edit.before(None, "hoisted"):
        if is_activation:  # it may be indexed from its end
            indices = edit.Where(edit.Less(indices, 0), edit.Add(indices, size), indices)
        return edit.Gather(edit.input("table", FLOAT, [size]), indices).producer()


def _size(lookup: ir.Node) -> int:
    sizes = () if lookup.inputs[0] is None else indexed_sizes(lookup, lookup.inputs[0])
    return sizes[0] if sizes and isinstance(sizes[0], int) else 0


def _from_branch(edit: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    zeros = ir.node("Constant", [], {"value": ir.tensor(np.zeros(2, np.int64))})
    zeros.outputs[0].name, zeros.outputs[0].type = edit.unused_name("hoisted/zeros"), value.type
    other = ir.Graph([], zeros.outputs, nodes=[zeros], name="other")
    branches = {name: x.as_graph() for name, x in node.attributes.items()}
    return edit.If(node.inputs[0], **{n: _copy(x, [value]) if x is value.graph else other for n, x in branches.items()})


def _from_loop(edit: Editor, node: ir.Node, value: ir.Value) -> ir.Value | None:
    """The value of each iteration. The copy keeps only the states and the scanned inputs that lead to it."""
    layout, body = Layout(node), node.attributes["body"].as_graph()
    places = range(len(body.inputs))
    updates = dict(zip(places[layout.states], body.outputs[layout.is_loop :], strict=False))
    kept: list[int] = []
    while True:
        results = [*body.outputs[: layout.is_loop], *(updates[place] for place in kept if place in updates), value]
        read = {*results, *(x for inner in ancestors(results) for x in reads(inner))}
        if kept == (kept := [i for i in places if body.inputs[i] in read or i < 2 * layout.is_loop]):
            break
    copy, scanned = _copy(body, results), [i - places[-layout.scanned] for i in kept if i not in updates]
    copy.inputs[:] = [copy.inputs[place] for place in kept]
    attributes: dict[str, object] = {"body": copy}
    if not layout.is_loop:
        if not scanned:
            return None
        lists = {name: node.attributes[name].as_ints() for name in _SCAN_INPUT_LISTS if name in node.attributes}
        attributes |= {name: [own[i] for i in scanned] for name, own in lists.items()}
        attributes["num_scan_inputs"] = len(scanned)
    inputs = [np.True_ if node.inputs[i] is None and i else node.inputs[i] for i in kept]  # a Loop's condition
    return edit.emit(node.op_type, inputs, attributes, len(results) - layout.is_loop)[-1]


def _copy(graph: ir.Graph, outputs: Sequence[ir.Value]) -> ir.Graph:
    copy = graph.clone(allow_outer_scope_values=True)
    values = ir.convenience.create_value_mapping(copy)
    copy.outputs[:] = [values[x.name or ""] for x in outputs]
    remove_dead_nodes(copy)
    return copy
