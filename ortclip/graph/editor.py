"""The one way to change a graph that exists already. An edit costs time in proportion to what it touches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE, OPSET


class Editor:
    """Adds nodes at the model's own opset, under names that it does not use: `edit.Add(x, y)`.

    Arrays and integers among the operands become constants. Nothing is inferred, so any valid model can be edited.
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
        self._stem, self._namespace = "", dict[str, str]()

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.emit(op_type, inputs, attributes)[0]

    @contextmanager
    def before(self, node: ir.Node | None, stem: str | None = None, namespace: str | None = None) -> Iterator[None]:
        """New nodes go before `node`, or with None at the graph's end. By default they take its name and namespace."""
        outer = self._anchor, self._stem, self._namespace
        if node is not None:
            stem = stem or next((value.name for value in node.outputs if value.name), node.op_type)
            namespace = namespace or node.metadata_props.get(NAMESPACE)
        self._anchor, self._stem, self._namespace = node, stem or "", {NAMESPACE: namespace} if namespace else {}
        try:
            yield
        finally:
            self._anchor, self._stem, self._namespace = outer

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
        node.metadata_props.update(self._namespace)
        for index, value in enumerate(node.outputs):
            value.name = self.unused_name(f"{name}:{index}") if index else name
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        if self._anchor is None:
            self.graph.append(node)
        else:
            self._anchor.prepend(node)
        return node.outputs

    def constant(self, data: Any) -> ir.Value:
        """A Constant node. What is not NumPy's is int64."""
        tensor = ir.Tensor(np.asarray(data, None if isinstance(data, np.ndarray | np.generic) else np.int64))
        value = self.Constant(value=tensor)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        return value

    def initializer(self, wish: str, data: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.unused_name(wish), const_value=data, type=ir.TensorType(data.dtype))
        value.shape = ir.Shape(data.shape.numpy())
        self.graph.register_initializer(value)
        self.model.ir_version = max(self.model.ir_version, 4)  # from here on, initializers need not be inputs
        return value

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the name, the type and the readers of `old`, whose node stays behind, perhaps dead."""
        name, old.name = old.name, self.unused_name(f"{old.name}/replaced")
        new.name, new.type = name or new.name, old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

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
