"""The one way to change a graph that exists already. An edit costs time in proportion to what it touches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.builder import NAMESPACE, OPSET
from ortclip.graph.dataflow import is_read
from ortclip.graph.io import aliased
from ortclip.graph.tensor import FLOAT

Use = tuple[ir.Node, int]

# The opset from which each operator takes its axes as an input. For the other reductions it is 18.
_AXES_AS_INPUT = dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), 13)


class Editor:
    """Adds nodes at the model's own opset, under names that it does not use: `edit.Add(x, y)`.

    Arrays and integers among the operands become constants. Nothing is inferred, so any valid model can be edited.
    Where a formula needs types and sizes, `graph.splice` builds it with a `Builder`, and hands it over.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.opset = model.opset_imports.setdefault("", OPSET)
        nodes = list(self.graph.all_nodes())
        values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
        values += [value for node in nodes for value in node.outputs]
        self._taken = {node.name for node in nodes} | {value.name for value in values}
        self._suffixes: Counter[str] = Counter()
        self._anchor: ir.Node | None = None
        self._follows = False
        self._stem, self._namespace = "", dict[str, str]()
        self._marks: Mapping[str, str] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.emit(op_type, inputs, attributes)[0]

    @property
    def anchor(self) -> ir.Node:
        """The node that new ones go before."""
        assert self._anchor is not None
        return self._anchor

    @contextmanager
    def before(self, node: ir.Node | None, stem: str | None = None, namespace: str | None = None) -> Iterator[None]:
        """New nodes go before `node`, or with None at the graph's end. By default they take its name and namespace."""
        outer = self._anchor, self._follows, self._stem, self._namespace
        if node is not None:
            stem = stem or _stem_of(node)
            namespace = node.metadata_props.get(NAMESPACE) if namespace is None else namespace
        self._anchor, self._follows = node, False
        self._stem, self._namespace = stem or "", {NAMESPACE: namespace} if namespace else {}
        try:
            yield
        finally:
            self._anchor, self._follows, self._stem, self._namespace = outer

    @contextmanager
    def after(self, node: ir.Node, stem: str | None = None) -> Iterator[None]:
        """Like `before`, but new nodes follow `node`."""
        with self.before(node, stem):
            self._follows = True
            yield

    @contextmanager
    def marking(self, metadata: Mapping[str, str]) -> Iterator[None]:
        """New nodes get this metadata."""
        outer, self._marks = self._marks, metadata
        try:
            yield
        finally:
            self._marks = outer

    def view(self, op_type: str, x: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
        """One node as early in the graph as `x` allows, so that all readers of `x` can read it instead."""
        producer = x.producer()
        with self.before(self.graph[0], x.name, "") if producer is None else self.after(producer, x.name):
            return self.emit(op_type, [x, *others], attributes)[0]

    def emit(
        self, operator: str, operands: Iterable[Any], attributes: Mapping[str, Any] | None = None, outputs: int = 1
    ) -> Sequence[ir.Value]:
        """`operator` is `Relu`, or `domain::Name` outside the standard domain."""
        domain, _, op_type = operator.rpartition("::")
        inputs = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = {name: value for name, value in (attributes or {}).items() if value is not None}
        name = self.unused_name(f"{self._stem}/{op_type}")
        node = ir.node(op_type, inputs, given, domain=domain, num_outputs=outputs, name=name)
        node.metadata_props.update({**self._namespace, **self._marks})
        for index, value in enumerate(node.outputs):
            value.name = self.unused_name(f"{name}:{index}") if index else name
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        if self._anchor is None:
            self.graph.append(node)
        elif self._follows:
            self._anchor.append(node)
            self._anchor = node
        else:
            self._anchor.prepend(node)
        return node.outputs

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """A reduction, Squeeze or Unsqueeze, with its axes where the model's opset has them."""
        if self.opset < _AXES_AS_INPUT.get(op_type, 18):
            return self.emit(op_type, [x], {"axes": list(axes), **attributes})[0]
        return self.emit(op_type, [x, axes], attributes)[0]

    def like(self, value: ir.Value | float, other: ir.Value) -> ir.Value:
        """The value in the other's type."""
        operand = value if isinstance(value, ir.Value) else np.float32(value)
        if other.dtype is None and self.opset >= 15:
            return self.CastLike(operand, other)
        dtype = other.dtype or FLOAT
        if isinstance(operand, ir.Value):
            return self.Cast(operand, to=int(dtype))
        return self.constant(np.asarray(operand, dtype.numpy()))

    def constant(self, data: Any) -> ir.Value:
        """A Constant node. What is not NumPy's is int64."""
        tensor = ir.Tensor(np.asarray(data, None if isinstance(data, np.ndarray | np.generic) else np.int64))
        value = self.Constant(value=tensor)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        return value

    def initializer(self, wish: str, data: ir.TensorProtocol | Array) -> ir.Value:
        tensor = ir.Tensor(data) if isinstance(data, np.ndarray) else aliased(data)
        tensor.name = name = self.unused_name(wish)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        self.model.ir_version = max(self.model.ir_version, 4)  # from here on, initializers need not be inputs
        return value

    def input(self, wish: str, dtype: ir.DataType, shape: ir.Shape | Sequence[int | str | None] | None) -> ir.Value:
        self.graph.inputs.append(value := ir.val(self.unused_name(wish), dtype, shape))
        return value

    def output(self, wish: str, value: ir.Value, like: ir.Value | None = None) -> ir.Value:
        """Makes the result of a new node an output, with the type and the shape of `like`."""
        value.name = self.unused_name(wish)
        if like is not None:
            value.type, value.shape = like.type, like.shape
        self.graph.outputs.append(value)
        return value

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the name, the type and the readers of `old`, whose node stays behind, perhaps dead."""
        hand_over(old, new)
        old.name = self.unused_name(f"{old.name}/replaced")

    def interpose(self, old: ir.Value, new: ir.Value) -> None:
        """Like `substitute`, for a `new` whose own node reads `old`, and goes on doing so."""
        own = [use for use in old.uses() if use.node is new.producer()]
        self.substitute(old, new)
        redirect(own, old)

    def replace_by_initializer(self, node: ir.Node, data: ir.TensorProtocol) -> ir.Value:
        """Puts an initializer, of the same name, in place of a node with one output."""
        self.release(node.outputs[0].name)
        bypass(node, value := self.initializer(node.outputs[0].name or "weight", data))
        return value

    def drop_initializer(self, value: ir.Value) -> None:
        """Unless something reads it, or it is one of the model's inputs."""
        if not is_read(value) and not value.is_graph_input():
            self.release(value.name)
            del self.graph.initializers[value.name or ""]

    def unused_name(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._suffixes[wish] += 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._taken.add(name)
        return name

    def release(self, name: str | None) -> None:
        """Lets a name that has left the graph be given again."""
        self._taken.discard(name)


def replace(node: ir.Node, results: Iterable[ir.Value]) -> None:
    """Removes a node. New values take over the names, the types and the readers of its first outputs."""
    assert node.graph is not None
    for old, new in zip(node.outputs, results, strict=False):
        hand_over(old, new)
    node.graph.remove(node, safe=True)


def bypass(node: ir.Node, value: ir.Value) -> None:
    """Removes a node whose readers can have `value`, which keeps its own name, instead."""
    assert node.graph is not None
    node.outputs[0].replace_all_uses_with(value)
    node.graph.remove(node, safe=True)


def redirect(uses: Iterable[Use], value: ir.Value) -> None:
    for node, index in list(uses):
        node.replace_input_with(index, value)


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """`old` keeps its name too, so its node must go."""
    new.name, new.type = old.name or new.name, old.type or new.type
    new.shape = new.shape if old.shape is None else old.shape
    while old.is_graph_output() and old.graph is not None:  # onnx-ir would search them in Python, for each value
        old.graph.outputs[old.graph.outputs.index(old)] = new
    old.replace_all_uses_with(new)


def _stem_of(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), node.op_type)
