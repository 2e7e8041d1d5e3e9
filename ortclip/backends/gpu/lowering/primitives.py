"""Rewrites a model into the few forms that the planner knows, with the same numbers up to rounding.

Normalisations become their sums, linear layers one Gemm that reads its operands as they lie, and dropout a hash.
Images become channels-last.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ortclip.backends.gpu.lowering import matmul, reductions
from ortclip.backends.gpu.lowering.channels_last import last_axis
from ortclip.backends.gpu.lowering.images import Images
from ortclip.format.signature import NEXT, PREFIX
from ortclip.fusion.canonical.equalities import Equalities
from ortclip.fusion.canonical.intrinsics import MASK_COUNTER, UNIFORM, intrinsic
from ortclip.fusion.canonical.trace import Trace, operand, operator_of, volume
from ortclip.fusion.patterns.nodes import is_float32, made_by
from ortclip.fusion.regions import stage_of
from ortclip.graph import traits
from ortclip.graph.builder import NAMESPACE
from ortclip.graph.dataflow import ancestors
from ortclip.graph.dims import Dims, product
from ortclip.graph.replay import Inputs, Replay, output_count
from ortclip.graph.tensor import BOOL, FLOAT, HALF_TYPES, INT64, Tensor, qualified_name

_Results = Tensor | Sequence[Tensor] | None


@dataclass
class Primitives:
    trace: Trace
    model: ir.Model
    # For each 16-bit copy of a weight that has become state, its master.
    mirrors: dict[str, str] = field(default_factory=dict)
    draws_masks: bool = False


def as_primitives(model: ir.Model, *, carries_state: bool) -> Primitives:
    """The model is only read. The result gains state only if it `carries_state`."""
    equalities = Equalities(value for value in model.graph.inputs if not value.is_initializer())
    while True:  # it starts again whenever two sizes have turned out to be one
        replay = _Lowering(model, equalities, carries_state)
        for node in model.graph:
            known = len(replay.trace.measured)
            replay.run([node])
            if len(replay.trace.measured) > known and any(map(equalities.learn, list(replay.trace.measured)[known:])):
                break
        else:
            return replay.finished()


class _Lowering(Replay):
    """A method that is named after an operator is its rule. With None, the node is copied."""

    def __init__(self, model: ir.Model, equalities: Equalities, carries_state: bool) -> None:
        self.trace = Trace(model.graph.name or "graph", model.opset_imports[""])
        super().__init__(self.trace, {})
        self._model, self._equalities, self._carries_state = model, equalities, carries_state
        self._caller: str | None = None
        self._mirrors: dict[tuple[Tensor, ir.DataType], Tensor] = {}
        self._unrounded: dict[Tensor, Tensor] = {}
        # Before opset 13 a Softmax folds its leading axes into one. For it and what follows: what they were.
        self._folded: dict[Tensor, Dims] = {}
        self._salts = itertools.count()
        self._attention, self._images = matmul.Attentions(self.trace), Images(self.trace, self.bound)
        for value in model.graph.inputs:
            if not value.is_initializer():
                self.bound[value] = x = self.trace.input(
                    value.name or "", value.dtype or FLOAT, equalities.of_input(value)
                )
                x.value.type = value.type
                self.trace.measure(x)
        self._outputs = {value.name: value for value in model.graph.outputs}

    def finished(self) -> Primitives:
        op = self.trace
        results = {name or "": self[value] for name, value in self._outputs.items()}
        live = ancestors(x.value for x in results.values())
        for key in [key for key, mirror in self._mirrors.items() if live.isdisjoint(mirror.value.consumers())]:
            op.graph.inputs.remove(self._mirrors.pop(key).value)
        with op.scope("optimizer"):
            for (master, dtype), mirror in self._mirrors.items():
                results[mirror.name + NEXT] = op.Cast(results[master.name + NEXT], to=dtype)
            if draws_masks := "_counter" in vars(self):
                results[MASK_COUNTER + NEXT] = self._counter + 1
        for name, x in results.items():
            with op.scope("output" if x.producer is None else x.producer.node.metadata_props[NAMESPACE]):
                op.output(name, x)
        op.graph.opset_imports.update(self._model.opset_imports)
        model = ir.Model(op.graph, ir_version=self._model.ir_version, metadata_props=dict(self._model.metadata_props))
        return Primitives(op, model, {x.name: master.name for (master, _), x in self._mirrors.items()}, draws_masks)

    def namespace(self, node: ir.Node) -> str:
        return self._caller or node.metadata_props.get(NAMESPACE, "added")

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            super().run([node])
            for value in node.outputs if self.op is self.trace else ():
                if value in self.bound and not self.trace.knows(self.bound[value].known_dims or ()):
                    self.trace.measure(self.bound[value], self._equalities.declared(value))

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            return self._inlined(node, function, inputs)
        operator, known = qualified_name(node), all(x is None or x.known_dims is not None for x in inputs)
        rule: Callable[..., _Results] | None = getattr(self, operator, None) if operator[0].isupper() else None
        if operator in (*traits.BROADCASTING, "Cast") and not self._folded.keys().isdisjoint(inputs):
            rule = self._unfolded
        elif operator in traits.RESHAPES:
            rule = self._reshape
        elif operator in ("ReduceSum", "ReduceMean"):
            rule = self._sum
        if not known or self.op is not self.trace:
            return self.copy(node, inputs)
        with self.trace.intercepted(self._images.layout.sink):
            if (results := rule(node, *inputs) if rule else None) is None:
                return self.copy(node, inputs)
        return [results] if isinstance(results, Tensor) else results

    def _inlined(self, call: ir.Node, function: ir.Function, inputs: Inputs) -> Sequence[Tensor]:
        outer, self._caller = self._caller, self.namespace(call)
        self.bound.update({value: x for value, x in zip(function.inputs, inputs, strict=False) if x is not None})
        try:
            return self.inline(function.graph)
        finally:
            self._caller = outer

    @functools.cached_property
    def _counter(self) -> Tensor:
        return self.trace.input(MASK_COUNTER, INT64, ())

    def _reshape(self, node: ir.Node, x: Tensor, *others: Tensor | None) -> _Results:
        if node.op_type == "Identity":
            return x
        if (gradient := self._images.max_pool_gradient(node)) is not None:
            return self.trace.cast(gradient, x.dtype)
        y = self.copy(node, [x, *others])[0]
        same = y.known_dims is not None and volume(y) == volume(x) and self.trace.knows(y.dims)
        return self.trace.reshaped(x, y.dims) if same else y

    def _unfolded(self, node: ir.Node, *inputs: Tensor) -> _Results:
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

    def _sum(self, node: ir.Node, x: Tensor, axes: Tensor | None = None) -> _Results:
        keepdims, may_skip = node.attributes.get_int("keepdims", 1), node.attributes.get_int("noop_with_empty_axes")
        chosen = reductions.axes_of(x, axes, none_is_all=not may_skip)
        if chosen is None or not x.is_float or "axes" in node.attributes:
            return None
        if x in self._folded and chosen == [1] and keepdims:
            unfolded = self.trace.reshaped(x, [*self._folded[x], x.dims[1]])
            return self._fold(self._total(node, unfolded, [unfolded.rank - 1]))
        total = self._total(node, x, chosen)
        return total if keepdims else self.trace.reshaped(total, [d for a, d in enumerate(x.dims) if a not in chosen])

    def _total(self, node: ir.Node, x: Tensor, chosen: list[int]) -> Tensor:
        if x in self._images.layout:
            axes = sorted(last_axis(axis, x.rank) for axis in chosen)
            return self._images.layout.view(self._total(node, operand(x), axes))
        total = self._attention.row_sum(x, chosen) if node.op_type == "ReduceSum" else None
        if total is None:
            total = reductions.total(self.trace, x, chosen, mean=node.op_type == "ReduceMean")
        return total

    def Shape(self, node: ir.Node, x: Tensor) -> _Results:
        return self.trace.sizes(x.dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")])

    def Size(self, node: ir.Node, x: Tensor) -> _Results:
        return self.trace.reshaped(self.trace.sizes((volume(x),)), ())

    def Cast(self, node: ir.Node, x: Tensor) -> _Results:
        dtype = ir.DataType(node.attributes.get_int("to", 0))
        mask = self._images.relu_mask(x) if dtype == BOOL and stage_of(node) == "backward" else None
        return self._cast(x, dtype) if mask is None else mask

    def _cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        """A weight's 16-bit copy is state, which the update writes along with the master."""
        if x in self._unrounded and self._unrounded[x].dtype == dtype:
            return self._unrounded[x]
        is_weight = self._carries_state and x.producer is None and x.dims and x.name + NEXT in self._outputs
        if not (is_weight and x.dtype == FLOAT and dtype in HALF_TYPES):
            return self.trace.cast(x, dtype)
        if (x, dtype) not in self._mirrors:
            self._mirrors[x, dtype] = self.trace.input(f"{PREFIX}{dtype.name.lower()}/{x.name}", dtype, x.dims)
        return self._mirrors[x, dtype]

    def Transpose(self, node: ir.Node, x: Tensor) -> _Results:
        order = list(node.attributes.get_ints("perm", range(x.rank)[::-1]))
        if (gradient := self._images.weight_gradient(node)) is not None:
            return self.trace.cast(gradient, x.dtype)
        if (turned := matmul.turned_gemm(self.trace, node, x)) is not None:
            return turned
        return self._attention.transposed(x, order)

    def Slice(self, node: ir.Node, x: Tensor, *bounds: Tensor | None) -> _Results:
        y = self.copy(node, [x, *bounds])[0]
        dims = [self._equalities.after_slice(node, axis, dim) for axis, dim in enumerate(y.known_dims or ())]
        if y.producer is not None and y.known_dims is not None and tuple(dims) != y.dims:
            self.trace.left_to_runtime.add(y.producer)  # a kernel that reads it checks its size
            self.trace.assume(y, dims)
        return y

    def Split(self, node: ir.Node, x: Tensor, *sizes: Tensor | None) -> _Results:
        parts, axis = self.copy(node, [x, *sizes]), node.attributes.get_int("axis", 0)
        lengths = [part.known_dims and part.dims[axis] for part in parts]
        fixed = [length for length in lengths if isinstance(length, int)]
        if len(fixed) < len(lengths) or sum(fixed) != x.dims[axis]:
            return parts
        ends = itertools.pairwise(itertools.accumulate(fixed, initial=0))
        return [self.trace.Slice(x, [start], [end], [axis]) for start, end in ends]

    def Greater(self, node: ir.Node, x: Tensor, bound: Tensor) -> _Results:
        is_zero = bound.constant is not None and not bound.rank and not bound.constant.any()
        return self._images.relu_mask(x) if is_zero else None

    def Sum(self, node: ir.Node, *terms: Tensor) -> _Results:
        return functools.reduce(self.trace.Add, terms)

    def MatMul(self, node: ir.Node, a: Tensor, b: Tensor) -> _Results:
        if not a.is_float or min(a.rank, b.rank) < 2:
            return None
        if b.rank == 2:
            return matmul.linear(self.trace, a, b, self._cast)
        return self._attention.product(*(matmul.views_last(self.trace, x, self._cast) for x in (a, b)))

    def Gemm(self, node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> _Results:
        flip_a, flip_b = (bool(node.attributes.get_int(name)) for name in ("transA", "transB"))
        if (
            not a.is_float
            or node.attributes.get_float("alpha", 1.0) != 1
            or node.attributes.get_float("beta", 1.0) != 1
        ):
            return None
        y = matmul.gemm(self.trace, a, b, flip_a, flip_b, self._cast)
        return y if c is None else self._biased(node, y, c, c.dims)

    def Conv(self, node: ir.Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> _Results:
        whole = self.copy(node, [x, w, bias])[0]
        if (y := self._images.convolved(node, whole)) is None:
            return whole
        if bias is not None:
            y = self._biased(node, y, bias, (*bias.dims, *[1] * (y.rank - 2)))
        return self.trace.cast(y, whole.dtype)

    ConvTranspose = Conv

    def MaxPool(self, node: ir.Node, x: Tensor) -> _Results:
        results = self.copy(node, [x])
        y = self._images.max_pooled(node, results[0]) if len(results) == 1 else None
        return results if y is None else self.trace.cast(y, x.dtype)

    def _biased(self, node: ir.Node, y: Tensor, bias: Tensor, dims: Dims) -> Tensor:
        """The bias joins the next kernel, after the product has been rounded.

        To make up for that, neither the bias nor the sum is rounded where it would only be widened again.
        """
        if (cast := made_by(node.inputs[2], "Cast")) is not None and is_float32(source := cast.inputs[0]):
            bias = self[source] if source is not None and y.dtype in HALF_TYPES else bias
        exact = _widened(self.trace, y) + self.trace.reshaped(_widened(self.trace, bias), dims)
        self._unrounded[result := self.trace.cast(exact, y.dtype)] = exact
        return result

    def Softmax(self, node: ir.Node, x: Tensor) -> _Results:
        axis, rows = node.attributes.get_int("axis", -1) % x.rank, operand(x) if operator_of(x) == "Cast" else x
        scores = operand(rows) if self.trace.is_reshape(rows) else x
        if x.rank == 2 and axis == 1 and scores.rank > 2 and scores.dims[-1] == x.dims[1]:
            return self._fold(self._softmax(node, self.trace.cast(scores, x.dtype), scores.rank - 1))
        return self._softmax(node, x, axis)

    LogSoftmax = Softmax

    def _softmax(self, node: ir.Node, x: Tensor, axis: int) -> Tensor:
        op = self.trace
        wide = _widened(op, x)
        shifted = wide - op.ReduceMax(wide, [axis])
        total = op.ReduceSum(op.Exp(shifted), [axis])
        if node.op_type == "LogSoftmax":
            return op.cast(shifted - op.Log(total), x.dtype)
        return op.cast(self._attention.softmax(op.Exp(shifted) / total, axis), x.dtype)

    def LayerNormalization(self, node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> _Results:
        op, axes = self.trace, range(node.attributes.get_int("axis", -1) % x.rank, x.rank)
        wide = _widened(op, x)
        mean = reductions.total(op, wide, axes, mean=True)
        centred = wide - mean
        variance = reductions.total(op, centred * centred, axes, mean=True)
        inverse = op.Reciprocal(op.Sqrt(variance + node.attributes.get_float("epsilon", 1e-5)))
        y = centred * inverse * _widened(op, scale)
        y = op.cast(y if bias is None else y + _widened(op, bias), x.dtype)
        return (y, op.cast(mean, FLOAT), op.cast(inverse, FLOAT))[: output_count(node)]

    def Gelu(self, node: ir.Node, x: Tensor) -> _Results:
        op, wide = self.trace, _widened(self.trace, x)
        if node.attributes.get_string("approximate") == "tanh":
            gate = op.Tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
        else:
            gate = op.Erf(wide * math.sqrt(0.5))
        return op.cast(0.5 * wide * (1 + gate), x.dtype)

    def Dropout(
        self, node: ir.Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
    ) -> _Results:
        if not self._carries_state or training is None or not traits.draws_random_numbers(node):
            return None
        op = self.trace
        rate = op.cast(training, FLOAT) * (0.5 if ratio is None else op.cast(ratio, FLOAT))
        settings = {"salt": next(self._salts), "rank": x.rank}
        kept = intrinsic(op, UNIFORM, [self._counter, op.sizes(x.dims)], FLOAT, x.dims, **settings) >= rate
        return x * op.cast(op.cast(kept, FLOAT) / (1 - rate), x.dtype), kept


def _widened(op: Trace, x: Tensor) -> Tensor:
    return op.cast(x, FLOAT) if x.dtype in HALF_TYPES else x
