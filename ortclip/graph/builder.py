"""A strict graph builder: every node is checked against its schema, typed, and named after its stage."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.graph.constant_propagation import MOST_ELEMENTS, evaluate
from ortclip.graph.dims import Dim, Dims, symbol
from ortclip.graph.inference import Inferred, find_schema, infer
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Call, Operand, Tensor, Unsupported

OPSET = 20
NAMESPACE = "namespace"

# Takes the arguments of `emit`, and returns the outputs that stand for the node, or None to let it be added.
Interceptor = Callable[[str, Sequence[Operand], Mapping[str, Any], int | Sequence[Inferred]], tuple[Tensor, ...] | None]


@dataclass
class _Shared:
    """What a graph and its subgraphs have in common."""

    active: Builder
    values: dict[str, ir.Value] = field(default_factory=dict)
    node_names: set[str] = field(default_factory=set)
    suffixes: Counter[str] = field(default_factory=Counter)
    functions: dict[str, ir.Function] = field(default_factory=dict)
    namespace: str = "forward"
    interceptor: Interceptor | None = None


class Builder:
    """Adds nodes to one graph: `op.Add(x, 1.0)` for any standard operator, with attributes as keywords.

    A Python number takes the type of the operand that it must match.
    """

    def __init__(self, name: str = "graph", opset: int = OPSET, parent: Builder | None = None) -> None:
        self.opset = opset
        self.graph = ir.Graph([], [], nodes=[], name=name, opset_imports={} if parent else {"": opset})
        self.calls: list[Call] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.captures: dict[Tensor, None] = {}
        self._shared: _Shared = parent._shared if parent else _Shared(self)
        self._constants: dict[tuple[object, ...], Tensor] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        if not op_type[0].isupper() or find_schema(op_type, self.opset) is None:
            raise AttributeError(f"ONNX has no operator {op_type!r} at opset {self.opset}")
        return lambda *inputs, **attributes: self.emit(op_type, inputs, attributes)[0]

    @property
    def functions(self) -> dict[str, ir.Function]:
        """The local functions that the graph calls, by name."""
        return self._shared.functions

    @property
    def namespace(self) -> str:
        return self._shared.namespace

    @contextmanager
    def scope(self, namespace: str) -> Iterator[None]:
        """Nodes added inside are named `namespace/Operator` and carry the namespace as metadata."""
        outer, self._shared.namespace = self._shared.namespace, namespace
        try:
            yield
        finally:
            self._shared.namespace = outer

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        outer, self._shared.interceptor = self._shared.interceptor, interceptor
        try:
            yield
        finally:
            self._shared.interceptor = outer

    @contextmanager
    def subgraph(self, name: str) -> Iterator[Builder]:
        """A builder for a branch or a loop body. Afterwards, pass it as the node's attribute."""
        self._shared.active = inner = Builder(name, self.opset, self)
        try:
            yield inner
        finally:
            self._shared.active = self

    def input(self, name: str, dtype: ir.DataType, dims: Sequence[Dim] | None) -> Tensor:
        tensor = self._tensor(ir.Value(), Inferred(ir.TensorType(dtype), None if dims is None else tuple(dims)))
        self._claim(tensor.value, name)
        self.graph.inputs.append(tensor.value)
        self.inputs.append(tensor)
        return tensor

    def initializer(self, name: str, data: ir.TensorProtocol) -> Tensor:
        tensor = self._fixed(ir.Value(const_value=data), data)
        self._name(tensor.value, name)
        self.graph.register_initializer(tensor.value)
        return tensor

    def output(self, name: str, tensor: Tensor) -> Tensor:
        """Makes `tensor` an output of exactly this name."""
        made_here = tensor.owner is self and tensor.producer is not None and tensor.constant is None
        if not made_here or tensor.value.is_graph_output():
            tensor = self.Identity(tensor)
        self._claim(tensor.value, name)
        self.graph.outputs.append(tensor.value)
        self.outputs.append(tensor)
        return tensor

    def add_output(self, call: Call, inferred: Inferred) -> Tensor:
        """Gives a node with subgraphs one more output, which they must give too."""
        call.node.resize_outputs(len(call.outputs) + 1)
        tensor = self._tensor(call.node.outputs[-1], inferred)
        tensor.owner, tensor.producer = call.outputs[0].owner, call
        self._name(tensor.value, f"{call.node.name}:{len(call.outputs)}")
        call.outputs += (tensor,)
        return tensor

    def recapture(self, old: Tensor, new: Tensor) -> None:
        """Makes this subgraph read another outer value."""
        for node in self.graph.all_nodes():
            for index in [index for index, value in enumerate(node.inputs) if value is old.value]:
                node.replace_input_with(index, new.value)
        self.captures = {new if tensor is old else tensor: None for tensor in self.captures}

    def prune(self) -> None:
        """Removes the nodes of a finished subgraph that its outputs do not need, and forgets what only they read."""
        kept = []
        for call in reversed(self.calls):
            if any(value.uses() or value.is_graph_output() for value in call.node.outputs):
                kept.append(call)
                continue
            bodies = (value.graph for value in call.attributes.values() if isinstance(value, Builder))
            for node in (call.node, *(inner for body in bodies for inner in body.all_nodes())):
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
            self.graph.remove(call.node)
        self.calls = kept[::-1]
        self.captures = {x: None for call in self.calls for x in call.operands if x is not None and x.owner is not self}
        self._constants.clear()

    def discard(self) -> None:
        """Gives a subgraph up, so that it no longer counts as a reader of outer values."""
        self.graph.outputs.clear()
        self.prune()

    def unused_name(self, name: str) -> str:
        return self._unique(name, self._shared.values)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Tensor:
        """A Constant node. Python floats are float32 and ints are int64, unless `dtype` says otherwise."""
        array = np.asarray(data)
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = {"b": BOOL, "f": FLOAT}.get(array.dtype.kind, INT64) if array.size else INT64
        if dtype is not None:
            array = _convert_literal(array, dtype)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            stored = ir.Tensor(np.array(array, order="C"))
            node = ir.Node("", "Constant", [], [ir.AttrTensor("value", stored)])
            self._constants[key] = tensor = self._fixed(node.outputs[0], stored)
            with self.scope("constant"):
                self._append(Call(node, (), (tensor,), {"value": stored}))
        return self._constants[key]

    def cast(self, tensor: Tensor, dtype: ir.DataType) -> Tensor:
        return tensor if tensor.dtype == dtype else self.Cast(tensor, to=dtype)

    def named(self, name: str, tensor: Tensor) -> Tensor:
        """Names a result after its meaning, as in `clip/coefficient`."""
        if tensor.producer is not None and not tensor.value.is_graph_output():
            self.rename(tensor, f"{self.namespace}/{name}", f"{self.namespace}/{name}")
        return tensor

    def rename(self, tensor: Tensor, name: str, node_name: str | None = None) -> None:
        del self._shared.values[tensor.name]
        self._name(tensor.value, name)
        if node_name and tensor.producer is not None:
            self._name_node(tensor.producer.node, node_name)

    def assume(self, tensor: Tensor, dims: Sequence[Dim] | None) -> Tensor:
        """Records sizes that hold by construction but that inference cannot see."""
        if dims is not None:
            had = tuple(dims) if tensor.known_dims is None else tensor.known_dims
            fixed = [(a, b) for a, b in zip(had, dims, strict=False) if isinstance(a, int) and isinstance(b, int)]
            if len(had) != len(dims) or any(a != b for a, b in fixed):
                raise Unsupported(f"{tensor} should have the shape {list(dims)}")
            _set_dims(tensor, tuple(a if isinstance(a, int) else b for a, b in zip(had, dims, strict=True)))
        return tensor

    def arithmetic(self, op_type: str, *operands: Operand) -> Tensor:
        """Python's operators add to the innermost open graph, wherever their operands were made."""
        return self._shared.active.emit(op_type, operands)[0]

    def emit(
        self,
        operator: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        outputs: int | Sequence[Inferred] = 1,
    ) -> tuple[Tensor, ...]:
        """Adds one node with any number of outputs. Their types must be given if ONNX cannot infer them."""
        schema = find_schema(operator, self.opset)
        domain, _, op_type = operator.rpartition("::")
        given = {name: value for name, value in (attributes or {}).items() if value is not None}
        values = {name: _python_value(value) for name, value in given.items()}
        if self._shared.interceptor and (replaced := self._shared.interceptor(operator, operands, values, outputs)):
            return replaced
        inputs = self.as_tensors(operator, operands)
        node = ir.Node(
            domain,
            op_type,
            [None if tensor is None else tensor.value for tensor in inputs],
            [_attribute(schema, name, value) for name, value in given.items()],
            num_outputs=outputs if isinstance(outputs, int) else len(outputs),
        )
        try:
            types = infer(node, inputs, values, self.opset) if isinstance(outputs, int) else outputs
        except Unsupported as error:
            for index in range(len(inputs)):
                node.replace_input_with(index, None)
            raise Unsupported(f"{operator}({', '.join(map(repr, inputs))}) is invalid: {error}") from error
        results = tuple(itertools.starmap(self._tensor, zip(node.outputs, types, strict=True)))
        if schema is not None and len(results) == 1:
            results[0].contents = evaluate(op_type, inputs, values, results[0])
        bodies = [value for value in values.values() if isinstance(value, Builder)]
        captures = tuple(dict.fromkeys(tensor for body in bodies for tensor in body.captures))
        self._append(Call(node, inputs, results, values, captures))
        return results

    def as_tensors(self, operator: str, operands: Sequence[Operand]) -> tuple[Tensor | None, ...]:
        """Turns the literals among a node's operands into constants of the right type."""
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        if all(x is None or isinstance(x, Tensor) for x in operands):
            return tuple(operands)  # type: ignore[arg-type]
        formals = schema.inputs if (schema := find_schema(operator, self.opset)) else []
        variables = [formals[min(i, len(formals) - 1)].type_str if formals else "" for i in range(len(operands))]
        bound = {v: x.dtype for v, x in zip(variables, operands, strict=True) if v and isinstance(x, Tensor)}
        return tuple(
            x if isinstance(x, Tensor | None) else self.constant(x, bound.get(variable))
            for variable, x in zip(variables, operands, strict=True)
        )

    def _append(self, call: Call) -> None:
        self._name_node(call.node, f"{self.namespace}/{call.node.op_type}")
        call.node.metadata_props[NAMESPACE] = self.namespace
        for index, tensor in enumerate(call.outputs):
            tensor.producer = call
            self._name(tensor.value, f"{call.node.name}:{index}" if index else f"{call.node.name}")
        self.captures.update((x, None) for x in call.operands if x is not None and x.owner is not self)
        self.graph.append(call.node)
        self.calls.append(call)

    def _tensor(self, value: ir.Value, inferred: Inferred) -> Tensor:
        value.type = inferred.type
        tensor = Tensor(self, value, value.dtype or ir.DataType.UNDEFINED, None)
        _set_dims(tensor, inferred.dims)
        return tensor

    def _fixed(self, value: ir.Value, data: ir.TensorProtocol) -> Tensor:
        tensor = self._tensor(value, Inferred(ir.TensorType(data.dtype), tuple(data.shape.numpy())))
        if data.size <= MOST_ELEMENTS and data.dtype != ir.DataType.STRING and data.dtype.bitwidth >= 8:
            tensor.contents = data.numpy()
        return tensor

    def _unique(self, name: str, taken: Mapping[str, object] | set[str]) -> str:
        candidate = name
        while candidate in taken:
            self._shared.suffixes[name] += 1
            candidate = f"{name}_{self._shared.suffixes[name]}"
        return candidate

    def _name(self, value: ir.Value, name: str) -> None:
        value.name = name = self.unused_name(name)
        self._shared.values[name] = value

    def _name_node(self, node: ir.Node, name: str) -> None:
        node.name = name = self._unique(name, self._shared.node_names)
        self._shared.node_names.add(name)

    def _claim(self, value: ir.Value, name: str) -> None:
        """Gives `value` this very name. An inner value that had it is renamed."""
        holder = self._shared.values.get(name)
        if holder is not None and holder is not value and holder.name == name:  # an output has left its old name
            if holder.graph is self.graph and (holder.is_graph_input() or holder.is_graph_output()):
                raise Unsupported(f"The name {name!r} is needed for two inputs or outputs. Rename the model's.")
            self._name(holder, name)
        value.name, self._shared.values[name] = name, value


def declared_dims(value: ir.Value) -> Dims | None:
    """The sizes that a graph declares for one of its inputs. Equal names promise equal sizes."""
    if value.shape is None:
        return None
    return tuple(_declared_dim(dim) for dim in value.shape)


def _declared_dim(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else symbol()
    return symbol(None if dim.value in ("", "?", "None", "-1") else dim.value)


def _set_dims(tensor: Tensor, dims: Dims | None) -> None:
    tensor.known_dims = dims
    tensor.value.shape = None if dims is None else ir.Shape([d if isinstance(d, int) else d.name for d in dims])


def _convert_literal(array: np.ndarray[Any, Any], dtype: ir.DataType) -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy())
        back = converted.astype(array.dtype)
    if dtype.is_floating_point():
        changed = ((back == 0) != (array == 0)) | (np.isfinite(back) != np.isfinite(array))
    else:
        changed = back != array
    if changed.any():
        raise Unsupported(f"the constant {array.tolist()} does not fit {dtype.name.lower()}")
    return converted


def _python_value(value: Any) -> Any:
    return value.value if isinstance(value, ir.Attr) else value


def _attribute(schema: onnx.defs.OpSchema | None, name: str, value: Any) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value
    if isinstance(value, Builder):
        return ir.AttrGraph(name, value.graph)
    known = schema is not None and name in schema.attributes
    kind = ir.AttributeType[str(schema.attributes[name].type).rpartition(".")[2]] if schema and known else None
    return ir.convenience.convert_attribute(name, int(value) if kind == ir.AttributeType.INT else value, kind)
