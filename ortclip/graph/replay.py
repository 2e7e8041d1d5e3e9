"""Rebuilds a graph node by node. A pass that changes types or sizes is a replay that overrides `apply`."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dims import symbol
from ortclip.graph.inference import Inferred, find_schema
from ortclip.graph.tensor import Tensor, Unsupported, qualified_name

Inputs = Sequence[Tensor | None]
OBSTACLE = "ortclip.obstacle"
_ORIGIN = "ortclip.origin"
# onnxruntime-training's kernels allocate these by the shape that the graph declares.
_SIZED_BY_DECLARATION = ("MaxPoolGrad", "AveragePoolGrad")


def describe(node: ir.Node) -> str:
    operator, name = origin(node)
    return f"{operator} node {name!r}"


def origin(node: ir.Node) -> tuple[str, str]:
    """The operator and the name of the user's node that this one stands for, however often it was replayed."""
    found: tuple[str, str] = node.meta.get(_ORIGIN, (qualified_name(node), label(node)))
    return found


def output_count(node: ir.Node) -> int:
    """Leaves out the unnamed outputs at the end."""
    return max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)


def label(node: ir.Node) -> str:
    """A node's name, or its first output's if it has none."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


class Replay:
    """Copies nodes into a builder. The source graph is only read.

    Its declared inner sizes count only with `trusts_sizes`. They spare the backward pass a copy wherever inference has
    lost track of a size, and must allow for a broadcast.
    """

    def __init__(self, op: Builder, bound: dict[ir.Value, Tensor], *, trusts_sizes: bool = False) -> None:
        self.op = op
        self.bound = bound
        self._root, self._trusts_sizes = op, trusts_sizes

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self.bound:
            if value.const_value is None:
                raise Error(f"The model reads {value.name!r}, which nothing in it defines.")
            self.bound[value] = self.initializer(value.name or "constant", value.const_value)
        return self.bound[value]

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            inputs = [None if value is None else self[value] for value in node.inputs]
            first_new = len(self.op.calls)
            try:
                with self.op.scope(self.namespace(node)):
                    results = self.apply(node, inputs)
            except Unsupported as error:
                raise Error(f"{describe(node)}: {error}.") from error
            new = self.op.calls[first_new:]
            for call in new:
                call.node.meta.setdefault(_ORIGIN, origin(node))
            for value, tensor in zip(node.outputs, results, strict=False):
                self.bound[value] = tensor
                if value.name and tensor.producer in new and tensor.producer.operator != "Constant":
                    self.op.rename(tensor, value.name, node.name if value is node.outputs[0] else None)
                self._take_declared(value, tensor)

    def _take_declared(self, value: ir.Value, tensor: Tensor) -> None:
        if value.shape is None or tensor.is_sequence:
            return
        if tensor.known_dims is None:
            self.op.assume(tensor, [symbol() for _ in value.shape])
        elif self._trusts_sizes and self.op is self._root and tensor.rank == len(value.shape):
            pairs = zip(tensor.dims, declared_dims(value) or (), strict=True)
            self.op.assume(
                tensor, [a if isinstance(a, int) or not (isinstance(b, int) or b.name) else b for a, b in pairs]
            )

    def namespace(self, node: ir.Node) -> str:
        return f"forward/{origin(node)[1].lstrip('/')}"

    def initializer(self, name: str, data: ir.TensorProtocol) -> Tensor:
        return self._root.initializer(name, data)

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        """Emits whatever stands for `node`, and returns its outputs."""
        return self.copy(node, inputs)

    def copy(self, node: ir.Node, inputs: Inputs, **changes: Any) -> Sequence[Tensor]:
        operator = qualified_name(node)
        if operator == "Constant" and (data := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return (
                [self.op.constant(data.numpy())]
                if data.dtype != ir.DataType.STRING
                else [self.initializer("text", data)]
            )
        bodies = {
            name: self._body(node, attribute.as_graph(), inputs)
            for name, attribute in node.attributes.items()
            if attribute.type == ir.AttributeType.GRAPH
        }
        count = output_count(node)
        outputs: int | list[Inferred] = count
        if operator == "If":
            outputs = _either(bodies["then_branch"], bodies["else_branch"])
        elif operator in ("Loop", "Scan"):
            outputs = _looped(node, inputs, bodies["body"])
        elif operator == "SequenceMap":
            outputs = [Inferred(ir.SequenceType(ir.TensorType(x.dtype)), None) for x in bodies["body"].outputs]
        elif operator in _SIZED_BY_DECLARATION:
            outputs = [Inferred(node.outputs[0].type, declared_dims(node.outputs[0]))]
        elif bodies or find_schema(operator, self.op.opset) is None:
            fallback = next((tensor.value.type for tensor in inputs if tensor is not None), None)
            outputs = [Inferred(value.type or fallback, None) for value in node.outputs[:count]]
        results = self.op.emit(operator, inputs, {**node.attributes, **bodies, **changes}, outputs)
        if OBSTACLE in node.meta and results[0].producer is not None:
            results[0].producer.node.meta[OBSTACLE] = node.meta[OBSTACLE]
        return results

    def inline(self, graph: ir.Graph) -> list[Tensor]:
        """Replays a branch in place, and returns its results."""
        self.run(graph)
        return [self[value] for value in graph.outputs]

    def _body(self, node: ir.Node, graph: ir.Graph, inputs: Inputs) -> Builder:
        outer = self.op
        with outer.subgraph(graph.name or "body") as self.op:
            try:
                scanned = len(inputs) - node.attributes.get_int("num_scan_inputs", 0)
                for index, (value, actual) in enumerate(zip(graph.inputs, chain(inputs, repeat(None)), strict=False)):
                    self.bound[value] = self._body_input(value, actual, scanned <= index < len(inputs))
                for value, tensor in zip(graph.outputs, self.inline(graph), strict=True):
                    self.op.output(self.op.unused_name(f"{value.name}"), self.leaving(value, tensor))
                self.op.prune()
                return self.op
            finally:
                self.op = outer

    def _body_input(self, value: ir.Value, actual: Tensor | None, scanned: bool) -> Tensor:
        dtype = actual.dtype if actual is not None else value.dtype or ir.DataType.INT64
        dims = None if value.shape is None else [symbol() for _ in value.shape]
        if dims is None and scanned and actual is not None and actual.known_dims is not None:
            dims = [symbol() for _ in actual.dims[1:]]
        tensor = self.op.input(self.op.unused_name(f"{value.name}"), dtype, dims)
        if isinstance(value.type, ir.SequenceType):
            tensor.value.type, tensor.known_dims = ir.SequenceType(ir.TensorType(dtype)), None
        return tensor

    def leaving(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """What a subgraph returns for `value`. A rewrite that changes types restores them here."""
        return tensor


def _either(first: Builder, second: Builder) -> list[Inferred]:
    merged = []
    for a, b in zip(first.outputs, second.outputs, strict=True):
        same_rank = a.known_dims is not None and b.known_dims is not None and a.rank == b.rank
        dims = tuple(x if x == y else symbol() for x, y in zip(a.dims, b.dims, strict=True)) if same_rank else None
        merged.append(Inferred(a.value.type, dims))
    return merged


def _looped(node: ir.Node, inputs: Inputs, body: Builder) -> list[Inferred]:
    """Only ranks are known: a carried value's if the body keeps it, and one more for what the steps stack up."""
    is_loop = node.op_type == "Loop"
    carried = inputs[2:] if is_loop else inputs[: len(inputs) - node.attributes.get_int("num_scan_inputs", 0)]
    results = []
    for index, x in enumerate(body.outputs[is_loop:]):
        rank = None if x.known_dims is None else x.rank + (index >= len(carried))
        first = carried[index] if index < len(carried) else None
        if first is not None and (first.known_dims is None or first.rank != rank):
            rank = None
        results.append(Inferred(x.value.type, None if rank is None else tuple(symbol() for _ in range(rank))))
    return results
