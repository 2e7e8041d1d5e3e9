"""Edits a loaded graph in place and at its own opset, so that the result can also be exported."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.replay import describe, label
from ortclip.graph.tensor import FLOAT, Unsupported


class Before:
    """Inserts standard operators before a node: `op.Add(x, y)`. Arrays and integers become constants."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset = node, opset
        self._stem = next((value.name for value in node.outputs if value.name), node.op_type)
        self._added = 0

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.emit(op_type, inputs, attributes)[0]

    def emit(
        self, op_type: str, inputs: Iterable[Any], attributes: Mapping[str, Any], outputs: int = 1
    ) -> Sequence[ir.Value]:
        operands = [x if isinstance(x, ir.Value | None) else self.Constant(value=ir.tensor(_array(x))) for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        self._added += 1
        name = f"{self._stem}/{op_type}_{self._added}"
        node = ir.node(op_type, operands, given, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}:{index}"
        self.node.prepend(node)
        return node.outputs

    def like(self, value: ir.Value | float, other: ir.Value) -> ir.Value:
        """The value in the other's type."""
        operand = value if isinstance(value, ir.Value) else np.float32(value)
        if other.dtype is None and self.opset >= 15:
            return self.CastLike(operand, other)
        dtype = other.dtype or FLOAT
        if isinstance(operand, ir.Value):
            return self.Cast(operand, to=int(dtype))
        return self.Constant(value=ir.tensor(np.asarray(operand, dtype.numpy())))


def _array(literal: Any) -> Array:
    return np.asarray(literal, None if isinstance(literal, np.ndarray | np.generic) else np.int64)


# Takes a `Before`, and the node's inputs and attributes. Returns what stands for its first outputs.
Rule = Callable[..., ir.Value | Sequence[ir.Value]]


def replace(node: ir.Node, opset: int, rule: Rule) -> None:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        results = rule(Before(node, opset), *node.inputs, **attributes)
        new = [results] if isinstance(results, ir.Value) else list(results)
        if any(is_read(value) for value in node.outputs[len(new) :]):
            raise Unsupported("the model reads an output of it that the standard operators lack")
    except (Unsupported, TypeError, ValueError, IndexError) as error:  # the last three: inputs of another form
        raise Error(
            f"{describe(node)} cannot be written in standard operators: {first_line(error)}. "
            "Export the model with torch.onnx.export, and transform that."
        ) from error
    for old, value in zip(node.outputs, new, strict=False):
        value.name, value.type, value.shape = old.name or value.name, old.type, old.shape
        old.replace_all_uses_with(value, replace_graph_outputs=True)
    if (last := new[0].producer()) is not None:
        last.name = label(node)
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def fixed(value: ir.Value | None) -> Any:
    """The contents, as Python numbers, of an input that configures its operator. None if it is left out."""
    node = None if value is None else value.producer()
    if value is None or (node is not None and node.op_type == "Optional" and not any(node.inputs)):
        return None
    if (data := ir.convenience.get_const_tensor(value)) is not None:
        return data.numpy().tolist()
    if node is not None and node.op_type in ("Identity", "Cast"):
        return fixed(node.inputs[0])
    if node is not None and node.op_type in ("Unsqueeze", "Concat"):
        return np.hstack([fixed(x) for x in node.inputs[: 1 if node.op_type == "Unsqueeze" else None]]).tolist()
    raise Unsupported(f"its setting {value.name!r} is computed while it runs")


def keep_only(model: ir.Model, outputs: Iterable[ir.Value]) -> None:
    """Cuts the model down to these outputs. It loses the inputs that only the removed nodes read."""
    graph, outputs = model.graph, list(dict.fromkeys(outputs))
    read = [value for value in graph.inputs if is_read(value)]
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    remove_dead_nodes(graph)
    for value in read:
        if not is_read(value):
            graph.inputs.remove(value)
    for domain in model.opset_imports.keys() - {"", *(node.domain for node in graph.all_nodes())}:
        del model.opset_imports[domain]
