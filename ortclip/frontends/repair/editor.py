"""The few edits that repairs are made of. They use only operators that mean the same in every opset."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.frontends.repair.report import Report

Use = tuple[ir.Node, int]


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph, self.report = model, model.graph, Report()
        values = (value for node in self.graph.all_nodes() for value in node.outputs)
        inputs = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
        self._taken = {value.name for value in (*values, *inputs)} | {node.name for node in self.graph.all_nodes()}
        self._suffixes: dict[str, int] = {}

    def unused_name(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._suffixes[wish] = self._suffixes.get(wish, 0) + 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._taken.add(name)
        return name

    def release(self, name: str | None) -> None:
        self._taken.discard(name)

    def initializer(self, wish: str, data: ir.TensorProtocol | Array) -> ir.Value:
        name = self.unused_name(wish)
        # A tensor carries its name, so a second initializer needs a tensor of its own.
        tensor = ir.Tensor(data, name=name) if isinstance(data, np.ndarray) else derived(data, data.shape.numpy())
        tensor.name = name
        shape, kind = ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
        self.graph.register_initializer(value := ir.Value(name=name, const_value=tensor, shape=shape, type=kind))
        self.model.ir_version = max(self.model.ir_version, 4)  # from here on, initializers need not be inputs
        return value

    def view(self, operator: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        """Applies an operator to values that depend on initializers alone."""
        name = self.unused_name(f"{inputs[0].name}/{operator}")
        node = ir.node(operator, inputs, attributes, name=name)
        node.outputs[0].name = name
        if (producer := inputs[0].producer()) is None:
            self.graph.insert_before(self.graph[0], node)
        else:
            producer.append(node)
        return node.outputs[0]

    def remove(self, value: ir.Value) -> None:
        """Drops an initializer that nothing reads, unless it is one of the model's inputs or outputs."""
        if not value.uses() and not is_pinned(value):
            self.release(value.name)
            del self.graph.initializers[value.name or ""]

    def replace_by_initializer(self, node: ir.Node, data: ir.TensorProtocol) -> ir.Value:
        """Puts an initializer, of the same name, in place of a node with one output."""
        self.release(node.outputs[0].name)
        value = self.initializer(node.outputs[0].name or "weight", data)
        bypass(node, value)
        return value


def is_pinned(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def redirect(uses: Iterable[Use], value: ir.Value) -> None:
    for node, index in list(uses):
        node.replace_input_with(index, value)


def bypass(node: ir.Node, value: ir.Value) -> None:
    redirect(node.outputs[0].uses(), value)
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def derived(
    data: ir.TensorProtocol, shape: Sequence[int], function: Callable[[Array], Array] | None = None
) -> ir.TensorProtocol:
    """A tensor that is computed when it is read, so that a large model is never in memory twice."""

    def compute() -> ir.TensorProtocol:
        if function is None:
            return data
        result = np.array(function(data.numpy()), data.dtype.numpy(), order="C")
        if isinstance(data, ir.ExternalTensor):
            with contextlib.suppress(BufferError):  # someone else still reads the mapped file
                data.release()
        return ir.Tensor(result, data.dtype)

    return ir.LazyTensor(compute, data.dtype, ir.Shape(shape))
