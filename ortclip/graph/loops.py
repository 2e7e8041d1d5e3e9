"""Loop and Scan: the parts of a body, and copying one with all the sizes that can be proved."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, Dims, symbol
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import BOOL, INT64, Call, Tensor, Unsupported
from ortclip.graph.traits import behind

OPERATORS = ("Loop", "Scan")

# Builds the body from a maker of its inputs, without the outputs of the given numbers.
_BodyMaker = Callable[[Callable[[Builder], Sequence[Tensor]], Collection[int]], Builder]


@dataclass(frozen=True)
class Layout:
    """Where a node has what. A Loop's inputs and its body's begin with a count and a condition."""

    node: ir.Node

    @property
    def is_loop(self) -> bool:
        return self.node.op_type == "Loop"

    @property
    def states(self) -> slice:
        """Of the inputs of the node, and of its body."""
        return slice(2, None) if self.is_loop else slice(len(self.node.inputs) - self.scanned)

    @property
    def scanned(self) -> int:
        """How many inputs, at the end, are read a row at a time."""
        return self.node.attributes.get_int("num_scan_inputs", 0)

    def along(self, side: str, index: int) -> tuple[int, bool]:
        """The axis of a scanned "input" or a stacked "output", and whether it runs backwards."""
        axes, directions = (self.node.attributes.get_ints(f"scan_{side}_{name}") for name in ("axes", "directions"))
        return axes[index] if axes else 0, bool(directions and directions[index])


def body_input(
    body: Builder, name: str, dtype: ir.DataType, dims: Sequence[Dim] | None, *, is_sequence: bool = False
) -> Tensor:
    tensor = body.input(body.unused_name(name), dtype, None if is_sequence else dims)
    if is_sequence:
        tensor.value.type = ir.SequenceType(ir.TensorType(dtype))
    return tensor


def stacked(op: Builder, call: Call, inner: Tensor) -> Tensor:
    """Gives a finished Loop or Scan one more output: a value of its body from every step, in the order of the steps."""
    body: Builder = call.attributes["body"]
    body.output(body.unused_name(f"{inner.name}/kept"), body.Identity(inner))
    for name in call.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        call.attributes[name] = [*call.attributes[name], 0]
        call.node.attributes[name] = ir.AttrInt64s(name, call.attributes[name])
    return op.add_output(call, Inferred(inner.value.type, _stack_dims(inner, 0, symbol())))


def counted(
    op: Builder,
    times: Tensor,
    states: Sequence[Tensor],
    step: Callable[[Builder, Tensor, Sequence[Tensor]], Sequence[Tensor]],
    dims: Sequence[Dims | None] | None = None,
) -> tuple[Tensor, ...]:
    """A new Loop. `step(body, index, states)` returns the next states, and then any values to stack.

    `dims` are sizes that the states have in every step. By default they keep those that they start with.
    """
    dims = [x.known_dims for x in states] if dims is None else dims
    with op.subgraph("step") as body:
        index, running = body_input(body, "index", INT64, ()), body_input(body, "running", BOOL, ())
        pairs = zip(states, dims, strict=True)
        carried = [body_input(body, "state", x.dtype, sizes, is_sequence=x.is_sequence) for x, sizes in pairs]
        try:
            for tensor in (running, *step(body, index, carried)):
                body.output(body.unused_name(f"{op.namespace}/result"), tensor)
        except Exception:
            body.discard()
            raise
    body.prune()
    steps = symbol()
    types = [Inferred(x.value.type, lasting(x.known_dims, first)) for x, first in zip(carried, states, strict=True)]
    types += [Inferred(x.value.type, _stack_dims(x, 0, steps)) for x in body.outputs[1 + len(states) :]]
    return op.emit("Loop", [times, op.constant(True), *states], {"body": body}, types)


def copied(op: Builder, node: ir.Node, inputs: Sequence[Tensor | None], make_body: _BodyMaker) -> list[Tensor]:
    """A state is taken to keep its sizes until the body shows otherwise, which proves them by induction.

    One that the body only hands on, as TensorFlow's loops do their weights, is read from outside instead.
    """
    layout, graph = Layout(node), node.attributes["body"].as_graph()
    given = [x for x in inputs[layout.states] if x is not None]
    formal, returned = graph.inputs[layout.states], graph.outputs[layout.is_loop :]
    rows = [x for x in inputs[len(inputs) - layout.scanned :] if x is not None]
    if len(formal) != len(given) or len(returned) < len(given) or len(rows) != layout.scanned:
        raise Unsupported("its inputs do not fit its body")
    fixed = {i for i, value in enumerate(formal) if behind(returned[i], ("Identity",)) is value}
    if len(fixed) == len(returned):
        return given
    dims = {i: _declared(x.known_dims, formal[i]) for i, x in enumerate(given) if i not in fixed}

    def arguments(body: Builder) -> list[Tensor]:
        make = partial(body_input, body)
        counters = zip(graph.inputs[: 2 * layout.is_loop], (INT64, BOOL), strict=False)
        tensors = [make(f"{value.name}", dtype, [1] * len(value.shape or ())) for value, dtype in counters]
        for i, x in enumerate(given):
            tensors.append(x if i in fixed else make(f"{formal[i].name}", x.dtype, dims[i], is_sequence=x.is_sequence))
        for i, (value, x) in enumerate(zip(graph.inputs[len(tensors) :], rows, strict=True)):
            tensors.append(make(f"{value.name}", x.dtype, _declared(_row_dims(x, layout.along("input", i)[0]), value)))
        return tensors

    while True:
        body = make_body(arguments, {layout.is_loop + i for i in fixed})
        results = body.outputs[layout.is_loop :]
        common = {i: _common(dims[i], y.known_dims, given[i].known_dims) for i, y in zip(dims, results, strict=False)}
        if common == dims:
            break
        body.discard()
        dims = common

    steps: Dim = symbol()
    if rows and rows[0].known_dims is not None:
        steps = rows[0].dims[layout.along("input", 0)[0]]
    types = [Inferred(y.value.type, lasting(dims[i], given[i])) for i, y in zip(dims, results, strict=False)]
    for i, y in enumerate(results[len(dims) :]):
        types.append(Inferred(y.value.type, _stack_dims(y, layout.along("output", i)[0], steps)))
    operands = [*inputs[: 2 * layout.is_loop], *(given[i] for i in dims), *rows]
    outputs = iter(op.emit(node.op_type, operands, {**node.attributes, "body": body}, types))
    return [given[i] if i in fixed else next(outputs) for i in range(len(returned))]


def _declared(dims: Dims | None, formal: ir.Value) -> Dims | None:
    return tuple(symbol() for _ in formal.shape) if dims is None and formal.shape is not None else dims


def _row_dims(x: Tensor, axis: int) -> Dims | None:
    return None if x.known_dims is None else tuple(dim for i, dim in enumerate(x.dims) if i != axis % x.rank)


def _stack_dims(x: Tensor, axis: int, steps: Dim) -> Dims | None:
    if x.known_dims is None:
        return None
    axis %= x.rank + 1
    return *x.dims[:axis], steps, *x.dims[axis:]


def _common(assumed: Dims | None, found: Dims | None, first: Dims | None) -> Dims | None:
    """Gives up each of the first sizes that a step may change."""
    if assumed is None or found is None or len(found) != len(assumed):
        return None
    if first is None:
        return assumed
    return tuple(symbol() if a == start and a != b else a for a, b, start in zip(assumed, found, first, strict=True))


def lasting(dims: Dims | None, first: Tensor) -> Dims | None:
    """The sizes of a state after any step, from those before one. Those that change get new symbols."""
    if dims is None or dims == first.known_dims:
        return dims
    return tuple(dim if first.known_dims and dim == first.dims[i] else symbol() for i, dim in enumerate(dims))
