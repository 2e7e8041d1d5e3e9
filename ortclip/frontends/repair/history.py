"""Remembers what the repairs changed, in the nodes' metadata, which outlasts later edits and saving."""

import base64
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import onnx_ir as ir

from ortclip.format.signature import TRAINING_KEY
from ortclip.graph.dataflow import ancestors, subgraphs
from ortclip.graph.editor import Editor

# On a node that a repair added.
ADDED = "ortclip.added"
# On a node whose inputs a repair changed: by position, a `StoredTensor`, or null if there was no such input.
_WAS = "ortclip.was"


class StoredTensor(msgspec.Struct, omit_defaults=True):
    """A tensor as the user's file holds it."""

    name: str
    dims: list[int]
    # How deep its graph lies inside others.
    depth: int = 0
    metadata: dict[str, str] = {}
    # For the result of a node: the node's name, and its place in its graph.
    node: tuple[str | None, int] | None = None
    # The input, if that node is an Identity. Else it is a Constant.
    copy_of: str | None = None
    # Its bytes in base64, if its logarithm trains, which rounds.
    exact: str | None = None


class Before:
    """A model before its repair."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._inputs = {node: tuple(node.inputs) for node in model.graph.all_nodes()}
        self._stored: dict[ir.Value, tuple[StoredTensor, ir.TensorProtocol]] = {}
        for *outer, graph in nested_graphs(model.graph):
            for value in graph.initializers.values():
                self._remember(value, value.const_value, depth=len(outer))
            for place, node in enumerate(graph):
                at = {"depth": len(outer), "node": (node.name, place)}
                kept = node.inputs[0] if node.op_type == "Identity" and node.inputs else None
                if kept is not None and kept.is_initializer():
                    self._remember(node.outputs[0], kept.const_value, copy_of=kept.name, **at)
                elif node.op_type == "Constant" and "value" in node.attributes:
                    self._remember(node.outputs[0], node.attributes["value"].value, **at)

    def mark_changes(self) -> None:
        for node in self._graph.all_nodes():
            if (inputs := self._inputs.get(node)) is None:
                node.metadata_props[ADDED] = ""
                continue
            was: dict[int, StoredTensor | None] = {}
            for index, now in enumerate(node.inputs):
                old = inputs[index] if index < len(inputs) else None
                if now is not None and now is not old and (old is None or old in self._stored):
                    was[index] = None if old is None else self._as_stored(old, now)
            if was:
                node.metadata_props[_WAS] = msgspec.json.encode(was).decode()

    def _remember(self, value: ir.Value, data: ir.TensorProtocol | None, **place: Any) -> None:
        if data is not None:
            dims, metadata = list(data.shape.numpy()), dict(value.metadata_props)
            self._stored[value] = StoredTensor(value.name or "", dims, metadata=metadata, **place), data

    def _as_stored(self, old: ir.Value, now: ir.Value) -> StoredTensor:
        stored, data = self._stored[old]
        if any(node.op_type == "Exp" for node in ancestors([now])):
            return msgspec.structs.replace(stored, exact=base64.b64encode(data.tobytes()).decode())
        return stored


def for_training(editor: Editor) -> AbstractContextManager[None]:
    return editor.marking({TRAINING_KEY: ""})


def take_changes(node: ir.Node) -> dict[int, StoredTensor | None]:
    """What the node read before the repair. The node forgets it."""
    return msgspec.json.decode(node.metadata_props.pop(_WAS, "{}"), type=dict[int, StoredTensor | None])


def nested_graphs(graph: ir.Graph, *outer: ir.Graph) -> Iterator[tuple[ir.Graph, ...]]:
    """Every graph, after those that it lies in."""
    yield *outer, graph
    for node in graph:
        for inner in subgraphs(node):
            yield from nested_graphs(inner, *outer, graph)
