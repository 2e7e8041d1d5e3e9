"""A graph as vertices whose names do not matter. Subgraphs join it, so that what they capture is an ordinary edge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.registry import default_attributes
from ortclip.fusion.regions import place_of
from ortclip.graph.replay import label, output_count
from ortclip.graph.tensor import qualified_name
from ortclip.inspection.tensors import Data, plain_number, type_name
from ortclip.inspection.wording import operator_of

# The position of an input, or for a node with subgraphs the name of one of their inputs and outputs.
Slot: TypeAlias = int | str


@dataclass(eq=False, repr=False, slots=True)
class Vertex:
    # "input", "weight", "node" or "output".
    kind: str
    name: str
    operator: str = ""
    # Which kind of subgraph holds it, such as "If.then_branch", and which one, such as "choose.then_branch".
    place: str = ""
    scope: str = ""
    # All that must be equal, apart from the edges. Values are JSON or Data.
    fields: dict[str, Any] = field(default_factory=dict)
    # For each slot, the producer and the position among its outputs.
    sources: dict[Slot, tuple["Vertex", int]] = field(default_factory=dict)
    readers: list[tuple["Vertex", Slot]] = field(default_factory=list)
    values: Sequence[ir.Value] = ()
    node: ir.Node | None = None

    @property
    def role(self) -> tuple[str, str, str]:
        return self.kind, self.operator, self.place

    @property
    def is_interface(self) -> bool:
        return self.kind in ("input", "output") and not self.place

    @property
    def namespace(self) -> str:
        return "" if self.node is None else place_of(self.node)


def vertices(graph: ir.Graph, opset: int, aliases: Mapping[str, str] | None = None) -> list[Vertex]:
    """The vertices in topological order. `aliases` renames the operators that call renamed functions."""
    found: list[Vertex] = []
    made: dict[ir.Value, tuple[Vertex, int]] = {}

    def add(vertex: Vertex, reads: Mapping[Slot, ir.Value | None]) -> Vertex:
        for slot, value in reads.items():
            if value is not None:
                if value not in made:
                    add(Vertex("input", value.name or "", "undefined", values=[value]), {})
                vertex.sources[slot] = made[value]
        for slot, (source, _) in vertex.sources.items():
            source.readers.append((vertex, slot))
        if vertex.kind != "output":
            made.update({value: (vertex, index) for index, value in enumerate(vertex.values)})
        found.append(vertex)
        return vertex

    def walk(graph: ir.Graph, place: str, scope: str) -> list[Vertex]:
        """Returns the graph's inputs and outputs."""

        def port(kind: str, index: int, value: ir.Value) -> Vertex:
            operator, fields = (f"{kind} {index}", {}) if place else ("", declared(value))
            vertex = Vertex(kind, value.name or "", operator, place, scope, fields, values=[value])
            return add(vertex, {0: value} if kind == "output" else {})

        ports = [port("input", index, x) for index, x in enumerate(graph.inputs) if not x.is_initializer()]
        for name, value in graph.initializers.items():
            fields = {} if value.const_value is None else {"value": Data(value.const_value)}
            fields |= {"is an input": True} if value.is_graph_input() else {}  # type: ignore[dict-item]
            add(Vertex("weight", name, "", place, scope, fields, values=[value]), {})
        for node in graph:
            operator, name = operator_of(node), label(node)
            operator = (aliases or {}).get(operator, operator)
            vertex = Vertex("node", name, operator, place, scope, attributes(node, opset), {}, [], node.outputs, node)
            for key, body in _bodies(node):
                for end in walk(body, f"{place}/{operator}.{key}".lstrip("/"), f"{name}.{key}"):
                    vertex.sources[f"{key} {end.operator}"] = end, 0
            add(vertex, dict(enumerate(node.inputs)))
        return ports + [port("output", index, value) for index, value in enumerate(graph.outputs)]

    walk(graph, "", "")
    return found


def declared(value: ir.Value) -> dict[str, Any]:
    """A value's type and shape. Dynamic sizes are numbered in order, as their names are only names."""
    found: dict[str, Any] = {}
    if value.type is not None:
        found["type"] = type_name(value.dtype) if isinstance(value.type, ir.TensorType) else str(value.type).lower()
    if value.shape is not None:
        keys = [None if isinstance(dim, int) else dim.value or axis for axis, dim in enumerate(value.shape)]
        order = [key for key in dict.fromkeys(keys) if key is not None]
        found["shape"] = [d if k is None else f"?{order.index(k)}" for d, k in zip(value.shape, keys, strict=True)]
    return found


def type_text(value: ir.Value) -> str:
    dims = None if value.shape is None else ["?" if str(dim) == "None" else str(dim) for dim in value.shape]
    return declared(value).get("type", "") + ("" if dims is None else f"[{', '.join(dims)}]")  # type: ignore[no-any-return]


def attributes(node: ir.Node, opset: int) -> dict[str, Any]:
    """A default that is spelt out equals one that is left out."""
    operator = qualified_name(node)
    if operator == "Constant" and not any(attribute.is_ref() for attribute in node.attributes.values()):
        return {"value": Data(data)} if (data := ir.convenience.get_const_tensor(node.outputs[0])) is not None else {}
    given = (*default_attributes(operator, opset).values(), *node.attributes.values())
    found = {attribute.name: attribute_value(attribute) for attribute in given if attribute is not None}
    return found | {"output count": output_count(node)}


def attribute_value(attribute: ir.Attr) -> Any:
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if attribute.type == ir.AttributeType.TENSOR:
        return Data(attribute.as_tensor())
    if attribute.name in ("to", "dtype") and attribute.type == ir.AttributeType.INT:
        return next((type_name(dtype) for dtype in ir.DataType if dtype == attribute.value), attribute.value)
    return _plain(attribute.value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float | bytes):
        return plain_number(np.float32(value) if isinstance(value, float) else value)
    if isinstance(value, ir.Graph):
        return "graph"
    if isinstance(value, int | str | None):
        return value
    return f"{Data(value).form} {Data(value).digest.hex()[:16]}" if isinstance(value, ir.TensorProtocol) else str(value)


def _bodies(node: ir.Node) -> list[tuple[str, ir.Graph]]:
    found = []
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            found.append((name, attribute.as_graph()))
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            found += [(f"{name}[{index}]", graph) for index, graph in enumerate(attribute.as_graphs())]
    return found
