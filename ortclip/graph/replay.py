"""Rebuilds a graph node by node. A pass that changes types or sizes is a replay that overrides `apply`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.graph import loops
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dims import symbol
from ortclip.graph.inference import Inferred, find_schema
from ortclip.graph.runtime_operators import RESULTS, result_of
from ortclip.graph.tensor import Tensor, Unsupported, qualified_name
from ortclip.graph.traits import STOP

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
        if operator in loops.OPERATORS:
            return loops.copied(self.op, node, inputs, partial(self._body, node.attributes["body"].as_graph()))
        bodies = {
            name: self._body(attribute.as_graph(), partial(_declared_inputs, attribute.as_graph(), inputs))
            for name, attribute in node.attributes.items()
            if attribute.type == ir.AttributeType.GRAPH
        }
        count = output_count(node)
        outputs: int | list[Inferred] = count
        if operator == "If":
            outputs = _either(bodies["then_branch"], bodies["else_branch"])
        elif operator == "SequenceMap":
            outputs = [Inferred(ir.SequenceType(ir.TensorType(x.dtype)), None) for x in bodies["body"].outputs]
        elif operator == STOP:
            outputs = [Inferred(x.value.type, x.known_dims) for x in inputs if x is not None]
        elif operator in RESULTS:
            outputs = [result_of(node, inputs)]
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

    def _body(
        self, graph: ir.Graph, arguments: Callable[[Builder], Sequence[Tensor]], without: Collection[int] = ()
    ) -> Builder:
        """`arguments` makes what stands for the subgraph's inputs. `without` numbers the outputs to leave out."""
        outer = self.op
        with outer.subgraph(graph.name or "body") as self.op:
            try:
                self.bound.update(zip(graph.inputs, arguments(self.op), strict=True))
                for index, (value, tensor) in enumerate(zip(graph.outputs, self.inline(graph), strict=True)):
                    if index not in without:
                        self.op.output(self.op.unused_name(f"{value.name}"), self.leaving(value, tensor))
                self.op.prune()
                return self.op
            finally:
                self.op = outer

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


def _declared_inputs(graph: ir.Graph, actual: Inputs, body: Builder) -> list[Tensor]:
    tensors = []
    for value, given in zip(graph.inputs, chain(actual, repeat(None)), strict=False):
        dtype = given.dtype if given is not None else value.dtype or ir.DataType.INT64
        dims = None if value.shape is None else [symbol() for _ in value.shape]
        is_sequence = isinstance(value.type, ir.SequenceType)
        tensors.append(loops.body_input(body, f"{value.name}", dtype, dims, is_sequence=is_sequence))
    return tensors
