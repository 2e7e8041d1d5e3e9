"""The GPU's lowering of the canonical form into the few primitives that its scheduler knows.

Normalisations become their sums, and linear layers one Gemm. Images become channels-last, and 16-bit weights state.
"""

import itertools
import math
from collections.abc import Container, Sequence

import onnx_ir as ir

from ortclip.autodiff.gradient_types import widened
from ortclip.autodiff.rules.convolution import Window
from ortclip.backends.gpu.lowering import matmul, reductions
from ortclip.backends.gpu.lowering.channels_last import last_axis
from ortclip.backends.gpu.lowering.images import ImageLowering
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.format.signature import NEXT, PREFIX
from ortclip.fusion.canonical.equalities import Equalities
from ortclip.fusion.canonical.rewriter import Canonical, Results
from ortclip.fusion.canonical.trace import operand
from ortclip.fusion.patterns.nodes import is_float32, made_by
from ortclip.fusion.regions import stage_of
from ortclip.graph.dataflow import ancestors
from ortclip.graph.dims import Dims
from ortclip.graph.replay import Inputs, output_count
from ortclip.graph.tensor import BOOL, FLOAT, HALF_TYPES, Tensor


class Primitives(Canonical):
    trace: GpuTrace
    trace_type = GpuTrace

    def __init__(
        self, source: ir.Model, equalities: Equalities, carries_state: bool, kept: Container[ir.OperatorIdentifier]
    ) -> None:
        super().__init__(source, equalities, carries_state, kept)
        self._mirrors: dict[tuple[Tensor, ir.DataType], Tensor] = {}
        self._unrounded: dict[Tensor, Tensor] = {}
        self._attention, self._images = matmul.Attentions(self.trace), ImageLowering(self.trace, self.bound)
        self._outputs = {value.name for value in source.graph.outputs}

    @property
    def mirrors(self) -> dict[str, str]:
        """For each 16-bit copy of a weight that has become state, its master."""
        return {x.name: master.name for (master, _), x in self._mirrors.items()}

    def _next_state(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        op, live = self.trace, ancestors(x.value for x in results.values())
        for key in [key for key, mirror in self._mirrors.items() if live.isdisjoint(mirror.value.consumers())]:
            op.graph.inputs.remove(self._mirrors.pop(key).value)
        copies = {x.name + NEXT: op.Cast(results[of.name + NEXT], to=dtype) for (of, dtype), x in self._mirrors.items()}
        return copies | super()._next_state(results)

    def _rewritten(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        with self.trace.intercepted(self._images.layout.sink):
            return super()._rewritten(node, inputs)

    def _reshape(self, node: ir.Node, x: Tensor, *others: Tensor | None) -> Results:
        gradient = None if node.op_type == "Identity" else self._images.max_pool_gradient(node)
        return super()._reshape(node, x, *others) if gradient is None else self.trace.cast(gradient, x.dtype)

    def _total(self, node: ir.Node, x: Tensor, axes: list[int], keepdims: int) -> Tensor:
        if x in self._images.layout:
            moved = sorted(last_axis(axis, x.rank) for axis in axes)
            total = self._images.layout.view(self._total(node, operand(x), moved, 1))
        elif node.op_type == "ReduceSum" and (shorter := self._attention.row_sum(x, axes)) is not None:
            total = shorter
        else:
            total = reductions.total(self.trace, x, axes, mean=node.op_type == "ReduceMean")
        return total if keepdims else self.trace.reshaped(total, [d for a, d in enumerate(x.dims) if a not in axes])

    def Cast(self, node: ir.Node, x: Tensor) -> Results:
        is_test = node.attributes.get_int("to") == BOOL and stage_of(node) == "backward"
        mask = self._images.relu_mask(x) if is_test else None
        return super().Cast(node, x) if mask is None else mask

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

    def _transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self._attention.transposed(x, order)

    def _conv_weight_grad(self, node: ir.Node, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
        return self._images.weight_gradient(node, x, dy, window, group)

    def Split(self, node: ir.Node, x: Tensor, *sizes: Tensor | None) -> Results:
        parts, axis = self.copy(node, [x, *sizes]), node.attributes.get_int("axis", 0)
        lengths = [part.known_dims and part.dims[axis] for part in parts]
        fixed = [length for length in lengths if isinstance(length, int)]
        if len(fixed) < len(lengths) or sum(fixed) != x.dims[axis]:
            return parts
        ends = itertools.pairwise(itertools.accumulate(fixed, initial=0))
        return [self.trace.Slice(x, [start], [end], [axis]) for start, end in ends]

    def Greater(self, node: ir.Node, x: Tensor, bound: Tensor) -> Results:
        is_zero = bound.constant is not None and not bound.rank and not bound.constant.any()
        return self._images.relu_mask(x) if is_zero else None

    def MatMul(self, node: ir.Node, a: Tensor, b: Tensor) -> Results:
        if not a.is_float or min(a.rank, b.rank) < 2:
            return None
        if b.rank == 2:
            return matmul.linear(self.trace, a, b, self._cast)
        return self._attention.matmul(*(matmul.views_last(self.trace, x, self._cast) for x in (a, b)))

    def Gemm(self, node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Results:
        if not isinstance(y := super().Gemm(node, a, b), Tensor):
            return None
        return y if c is None else self._biased(node, y, c, c.dims)

    def Conv(self, node: ir.Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Results:
        whole = self.copy(node, [x, w, bias])[0]
        if (y := self._images.convolved(node, whole)) is None:
            return whole
        if bias is not None:
            y = self._biased(node, y, bias, (*bias.dims, *[1] * (y.rank - 2)))
        return self.trace.cast(y, whole.dtype)

    ConvTranspose = Conv

    def MaxPool(self, node: ir.Node, x: Tensor) -> Results:
        results = self.copy(node, [x])
        y = self._images.max_pooled(node, results[0]) if len(results) == 1 else None
        return results if y is None else self.trace.cast(y, x.dtype)

    def _biased(self, node: ir.Node, y: Tensor, bias: Tensor, dims: Dims) -> Tensor:
        """The bias joins the next kernel, after the matmul has been rounded.

        To make up for that, neither the bias nor the sum is rounded where it would only be widened again.
        """
        if (cast := made_by(node.inputs[2], "Cast")) is not None and is_float32(source := cast.inputs[0]):
            bias = self[source] if source is not None and y.dtype in HALF_TYPES else bias
        exact = widened(self.trace, y) + self.trace.reshaped(widened(self.trace, bias), dims)
        self._unrounded[result := self.trace.cast(exact, y.dtype)] = exact
        return result

    def _softmax(self, node: ir.Node, x: Tensor, axis: int) -> Tensor:
        op = self.trace
        wide = widened(op, x)
        shifted = wide - op.ReduceMax(wide, [axis])
        total = op.ReduceSum(op.Exp(shifted), [axis])
        if node.op_type == "LogSoftmax":
            return op.cast(shifted - op.Log(total), x.dtype)
        return op.cast(self._attention.softmax(op.Exp(shifted) / total, axis), x.dtype)

    def LayerNormalization(self, node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Results:
        op, axes = self.trace, range(node.attributes.get_int("axis", -1) % x.rank, x.rank)
        wide = widened(op, x)
        mean = reductions.total(op, wide, axes, mean=True)
        centred = wide - mean
        variance = reductions.total(op, centred * centred, axes, mean=True)
        inverse = op.Reciprocal(op.Sqrt(variance + node.attributes.get_float("epsilon", 1e-5)))
        y = centred * inverse * widened(op, scale)
        y = op.cast(y if bias is None else y + widened(op, bias), x.dtype)
        return (y, op.cast(mean, FLOAT), op.cast(inverse, FLOAT))[: output_count(node)]

    def Gelu(self, node: ir.Node, x: Tensor) -> Results:
        op, wide = self.trace, widened(self.trace, x)
        if node.attributes.get_string("approximate") == "tanh":
            gate = op.Tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
        else:
            gate = op.Erf(wide * math.sqrt(0.5))
        return op.cast(0.5 * wide * (1 + gate), x.dtype)
