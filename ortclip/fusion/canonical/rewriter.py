"""Replays a model in canonical form, with the same numbers up to rounding.

Shapes follow from a few measured sizes, equal computations are one value, every reshape is one Reshape, a Gemm reads
its operands as they lie, and dropout's masks are a hash. A backend extends the rules with its own lowering.
"""

import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Self

import onnx_ir as ir

from ortclip.autodiff.rules.convolution import Window
from ortclip.files import Array
from ortclip.format.signature import NEXT
from ortclip.fusion.canonical.equalities import Equalities
from ortclip.fusion.canonical.intrinsics import CONV_WEIGHT_GRAD, MASK_COUNTER, UNIFORM, intrinsic, mask_state
from ortclip.fusion.canonical.matmul import gemm, turned_gemm
from ortclip.fusion.canonical.trace import Trace, is_plain, operand, operator_of, volume
from ortclip.fusion.patterns.conv import conv_weight_grad_ending_in
from ortclip.fusion.patterns.nodes import is_a, operands_of
from ortclip.fusion.regions import place_of
from ortclip.graph import traits
from ortclip.graph.dims import Dims, broadcast, product
from ortclip.graph.inference import Inferred
from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import FLOAT, FLOAT_TYPES, INT64, Tensor, qualified_name

Results = Tensor | Sequence[Tensor] | None


class Canonical(Replay):
    """A method that is named after an operator is its rule. With None, the node is copied."""

    trace_type: type[Trace] = Trace

    @classmethod
    def of(cls, model: ir.Model, *, carries_state: bool, kept: Container[ir.OperatorIdentifier] = ()) -> Self:
        """The model is only read. The result gains state only if it `carries_state`. `kept` functions stay calls."""
        equalities = Equalities(value for value in model.graph.inputs if not value.is_initializer())
        while True:  # it starts again whenever two sizes have turned out to be one
            replay = cls(model, equalities, carries_state, kept)
            for node in model.graph:
                known = len(replay.trace.measured)
                replay.run([node])
                if any(map(equalities.learn, replay._sizes_met(node, known))):
                    break
            else:
                replay._finish()
                return replay

    def __init__(
        self, source: ir.Model, equalities: Equalities, carries_state: bool, kept: Container[ir.OperatorIdentifier]
    ) -> None:
        self.trace = self.trace_type(source.graph.name or "graph", source.opset_imports[""])
        super().__init__(self.trace, {})
        self.model = ir.Model(
            self.trace.graph, ir_version=source.ir_version, metadata_props=dict(source.metadata_props)
        )
        self.model.opset_imports.update(source.opset_imports)
        # What the model has gained as inputs K with outputs K.next.
        self.state: dict[str, Array] = {}
        self._source, self._equalities, self._carries_state, self._kept = source, equalities, carries_state, kept
        self._caller: str | None = None
        # Before opset 13 a Softmax folds its leading axes into one. For it and what follows: what they were.
        self._folded: dict[Tensor, Dims] = {}
        self._salts = itertools.count()
        for value in (value for value in source.graph.inputs if not value.is_initializer()):
            self.bound[value] = x = self.trace.input(value.name or "", value.dtype or FLOAT, equalities.of_input(value))
            x.value.type = value.type
            self.trace.measure(x)

    def _sizes_met(self, node: ir.Node, known: int) -> list[Hashable]:
        """The sets of sizes that a node has just broadcast against one another, or summed over together."""
        met = list(self.trace.measured)[known:] if len(self.trace.measured) > known else []
        if is_a(node, "MatMul"):
            a, b = (self[x].known_dims or () for x in operands_of(node))
            met += [frozenset((a[-1], b[-2]))] if a and len(b) > 1 and a[-1] != b[-2] else []
        return met

    def _finish(self) -> None:
        op, results = self.trace, {value.name or "": self[value] for value in self._source.graph.outputs}
        with op.scope("optimizer"):
            results |= self._next_state(results)
        for name, x in results.items():
            with op.scope("output" if x.producer is None else place_of(x.producer.node)):
                op.output(name, x)

    def _next_state(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        return {MASK_COUNTER + NEXT: self._counter + 1} if MASK_COUNTER in self.state else {}

    @functools.cached_property
    def _counter(self) -> Tensor:
        self.state |= mask_state()
        return self.trace.input(MASK_COUNTER, INT64, ())

    def namespace(self, node: ir.Node) -> str:
        return self._caller or place_of(node) or "added"

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            super().run([node])
            for value in node.outputs if self.op is self.trace else ():
                if value in self.bound and not self.trace.knows(self.bound[value].known_dims or ()):
                    self.trace.measure(self.bound[value], self._equalities.declared(value))

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        if (function := self._source.functions.get(node.op_identifier())) is not None:
            return self._called(node, function, inputs)
        if self.op is not self.trace or any(x is not None and x.known_dims is None for x in inputs):
            return self.copy(node, inputs)
        return self._rewritten(node, inputs)

    def _rewritten(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        operator = qualified_name(node)
        rule: Callable[..., Results] | None = getattr(self, operator, None) if operator[0].isupper() else None
        if operator in (*traits.BROADCASTING, "Cast") and not self._folded.keys().isdisjoint(inputs):
            rule = self._unfolded
        elif operator in traits.RESHAPES:
            rule = self._reshape
        if (results := rule(node, *inputs) if rule else None) is None:
            return self.copy(node, self._unexpanded(inputs) if operator in traits.BROADCASTING else inputs)
        return [results] if isinstance(results, Tensor) else results

    def _called(self, call: ir.Node, function: ir.Function, inputs: Inputs) -> Sequence[Tensor]:
        if function.identifier() in self._kept and self.op is self.trace:
            self.model.functions[function.identifier()] = function
            results = [Inferred(y.type, self._equalities.declared(y)) for y in call.outputs]
            return self.trace.emit(qualified_name(call), inputs, outputs=results)
        outer, self._caller = self._caller, self.namespace(call)
        self.bound.update({value: x for value, x in zip(function.inputs, inputs, strict=False) if x is not None})
        try:
            return self.inline(function.graph)
        finally:
            self._caller = outer

    def _unexpanded(self, inputs: Inputs) -> Inputs:
        """An operand need not be expanded to a shape that it would be broadcast to anyway."""
        narrow = [self._before_expansion(x) for x in inputs if x is not None]
        if narrow == list(inputs):
            return inputs
        is_same = broadcast(*(x.dims for x in narrow)) == broadcast(*(x.dims for x in inputs if x is not None))
        return narrow if is_same else inputs

    def _before_expansion(self, x: Tensor) -> Tensor:
        is_proved = operator_of(x) == "Expand" and x.producer not in self.trace.left_to_runtime
        return operand(x) if is_proved and is_plain(self.trace, operand(x)) else x

    def _reshape(self, node: ir.Node, x: Tensor, *others: Tensor | None) -> Results:
        if node.op_type == "Identity":
            return x
        if node.op_type == "Unsqueeze" and x.dims == () and (axes := others[0]) is not None and axes.static_dims:
            return self.trace.reshaped(x, [1] * axes.static_dims[0])  # as the norm has it for each parameter
        y = self.copy(node, [x, *others])[0]
        same = y.known_dims is not None and volume(y) == volume(x) and self.trace.knows(y.dims)
        return self.trace.reshaped(x, y.dims) if same else y

    def _unfolded(self, node: ir.Node, *inputs: Tensor) -> Results:
        """Scores keep their heads apart, so that attention is found."""
        leading = next(self._folded[x] for x in inputs if x in self._folded)
        if not all(x.rank == 0 or (x.rank == 2 and x.dims[0] == product(leading)) for x in inputs):
            return None
        if len({x.dims[1] for x in inputs if x.rank} - {1}) > 1:
            return None
        operands = [self.trace.reshaped(x, [*leading, x.dims[1]]) if x.rank else x for x in inputs]
        return self._fold(self.copy(node, operands)[0])

    def _fold(self, x: Tensor) -> Tensor:
        y = self.trace.reshaped(x, [product(x.dims[:-1]), x.dims[-1]])
        self._folded[y] = x.dims[:-1]
        return y

    def ReduceSum(self, node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Results:
        keepdims, may_skip = node.attributes.get_int("keepdims", 1), node.attributes.get_int("noop_with_empty_axes")
        chosen = _axes_of(x, axes, none_is_all=not may_skip)
        if chosen is None or not x.is_float or "axes" in node.attributes:
            return None
        if x in self._folded and chosen == [1] and keepdims:
            unfolded = self.trace.reshaped(x, [*self._folded[x], x.dims[1]])
            return self._fold(self._total(node, unfolded, [unfolded.rank - 1], keepdims))
        return self._total(node, x, chosen, keepdims)

    ReduceMean = ReduceSum

    def _total(self, node: ir.Node, x: Tensor, axes: list[int], keepdims: int) -> Tensor:
        return self.trace.emit(node.op_type, [x, axes], {"keepdims": keepdims})[0] if axes else x

    def Shape(self, node: ir.Node, x: Tensor) -> Results:
        return self.trace.sizes(x.dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")])

    def Size(self, node: ir.Node, x: Tensor) -> Results:
        return self.trace.reshaped(self.trace.sizes((volume(x),)), ())

    def Cast(self, node: ir.Node, x: Tensor) -> Results:
        is_plain_cast = node.attributes.keys() == {"to"} or node.outputs[0].dtype in FLOAT_TYPES
        return self._cast(x, ir.DataType(node.attributes.get_int("to", 0))) if is_plain_cast else None

    def _cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        return self.trace.cast(x, dtype)

    def Transpose(self, node: ir.Node, x: Tensor) -> Results:
        if found := conv_weight_grad_ending_in(node):
            image, dy = self[found.x], self[found.dy]
            is_known = all(is_plain(self.trace, z) and z.is_float and isinstance(z.dims[1], int) for z in (image, dy))
            if is_known and image.dims[0] == dy.dims[0]:
                return self.trace.cast(self._conv_weight_grad(node, image, dy, found.window, found.group), x.dtype)
        if (turned := turned_gemm(self.trace, node, x)) is not None:
            return turned
        return self._transposed(x, list(node.attributes.get_ints("perm", range(x.rank)[::-1])))

    def _transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.trace.transposed(x, order)

    def _conv_weight_grad(self, node: ir.Node, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
        channels = x.dims[1]
        assert isinstance(channels, int)
        dims = [dy.dims[1], channels // group, *window.kernel]
        return intrinsic(self.trace, CONV_WEIGHT_GRAD, [x, dy], x.dtype, dims, group=group, **vars(window))

    def Slice(self, node: ir.Node, x: Tensor, *bounds: Tensor | None) -> Results:
        y = self.copy(node, [x, *bounds])[0]
        dims = [self._equalities.after_slice(node, axis, dim) for axis, dim in enumerate(y.known_dims or ())]
        if y.producer is not None and y.known_dims is not None and tuple(dims) != y.dims:
            self.trace.left_to_runtime.add(y.producer)  # a kernel that reads it checks its size
            self.trace.assume(y, dims)
        return y

    def Sum(self, node: ir.Node, *terms: Tensor) -> Results:
        return functools.reduce(self.trace.Add, terms)

    def Gemm(self, node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Results:
        flips = [bool(node.attributes.get_int(name)) for name in ("transA", "transB")]
        if not a.is_float or any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
            return None
        return gemm(self.trace, a, b, flips[0], flips[1], self._cast, c)

    def Softmax(self, node: ir.Node, x: Tensor) -> Results:
        axis, rows = node.attributes.get_int("axis", -1) % x.rank, operand(x) if operator_of(x) == "Cast" else x
        scores = operand(rows) if self.trace.is_reshape(rows) else x
        if x.rank == 2 and axis == 1 and scores.rank > 2 and scores.dims[-1] == x.dims[1]:
            return self._fold(self._softmax(node, self.trace.cast(scores, x.dtype), scores.rank - 1))
        return self._softmax(node, x, axis)

    LogSoftmax = Softmax

    def _softmax(self, node: ir.Node, x: Tensor, axis: int) -> Tensor:
        return self.trace.emit(node.op_type, [x], {"axis": axis})[0]

    def Dropout(self, node: ir.Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> Results:
        if not self._carries_state or training is None or not traits.draws_random_numbers(node):
            return None
        if "seed" in node.attributes:  # its masks are to repeat from run to run
            return None
        op = self.trace
        rate = op.cast(training, FLOAT) * (0.5 if ratio is None else op.cast(ratio, FLOAT))
        settings = {"salt": next(self._salts), "rank": x.rank}
        kept = intrinsic(op, UNIFORM, [self._counter, op.sizes(x.dims)], FLOAT, x.dims, **settings) >= rate
        return x * op.cast(op.cast(kept, FLOAT) / (1 - rate), x.dtype), kept


def _axes_of(x: Tensor, axes: Tensor | None, *, none_is_all: bool) -> list[int] | None:
    """None if they are not known before the step runs."""
    chosen = [] if axes is None else _undone_broadcast(x, axes) if axes.constant is None else axes.integers()
    if chosen is None or any(not -x.rank <= axis < x.rank for axis in chosen):
        return None
    return sorted({axis % x.rank for axis in chosen}) or (list(range(x.rank)) if none_is_all else [])


def _undone_broadcast(x: Tensor, axes: Tensor) -> list[int] | None:
    """A gradient is summed over the axes on which its tensor turns out to have one element.

    Where the two are known to be equally long, the sum would change nothing.
    """
    if operator_of(axes) != "Compress" or operator_of(test := operand(axes, 1)) != "Equal":
        return None
    doubtful, sizes, one = operand(axes).constant, operand(test).contents, operand(test, 1).constant
    if doubtful is None or sizes is None or one is None or one.tolist() != 1 or sizes.shape != doubtful.shape:
        return None
    pairs = [(axis, size) for axis, size in zip(doubtful.tolist(), sizes.tolist(), strict=True) if size != x.dims[axis]]
    return [axis for axis, size in pairs if size == 1] if all(isinstance(size, int) for _, size in pairs) else None
