"""The CPU's lowering of the canonical form. Kernels compute in float32, so a 16-bit value is a rounded float32 one."""

from collections.abc import Sequence

import onnx_ir as ir

from ortclip.fusion.canonical.intrinsics import FORMULAS, intrinsic
from ortclip.fusion.canonical.rewriter import Canonical, Results
from ortclip.fusion.canonical.trace import operand, operator_of, unwidened
from ortclip.fusion.patterns.matmul import links_before
from ortclip.fusion.regions import stage_of
from ortclip.graph.builder import Builder
from ortclip.graph.replay import Inputs
from ortclip.graph.tensor import BOOL, FLOAT, HALF_TYPES, Tensor
from ortclip.graph.traits import ROUNDED

# These only move the elements of their first input, and the runtime has them for bfloat16 too.
MOVES = ("Reshape", "Transpose", "Slice", "Split")


def _rounded(op: Builder, x: Tensor, *, to: int) -> Tensor:
    return op.Cast(op.Cast(x, to=to), to=FLOAT)


FORMULAS[ROUNDED] = _rounded


def rounding_of(x: Tensor) -> ir.DataType | None:
    """The 16-bit type that a call has just rounded `x` to."""
    return ir.DataType(x.producer.attributes["to"]) if x.producer and x.producer.operator == ROUNDED else None


def exact_in(x: Tensor) -> ir.DataType | None:
    """The 16-bit type that is known to hold every element of `x`."""
    while operator_of(x) in (*MOVES, "Expand", "Relu", "MaxPool"):
        x = operand(x)
    return rounding_of(x) or (None if unwidened(x) is x else unwidened(x).dtype)


def _unrounded(x: Tensor) -> Tensor | None:
    """The float32 tensor of which `x` is the 16-bit copy."""
    wide = operand(x) if x.dtype in HALF_TYPES and operator_of(x) == "Cast" else None
    return wide if wide is not None and wide.dtype == FLOAT and wide.known_dims is not None else None


class Lowering(Canonical):
    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        """A branch or a loop's body is copied as it is, but for its roundings."""
        is_widening = self.op is not self.trace and node.op_type == "Cast" and node.outputs[0].dtype == FLOAT
        if is_widening and (x := inputs[0]) is not None and (wide := _unrounded(x)) is not None:
            return [intrinsic(self.op, ROUNDED, [wide], FLOAT, x.dims, to=int(x.dtype))]
        return super().apply(node, inputs)

    def Cast(self, node: ir.Node, x: Tensor) -> Results:
        if node.outputs[0].dtype == BOOL and unwidened(x).dtype in HALF_TYPES:  # as in a 16-bit Relu's gradient
            return ~self.trace.Equal(self._cast(unwidened(x), FLOAT), 0.0)
        return super().Cast(node, x)

    def _cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        """A cast to 16 bits and back becomes one elementwise operator, which kernels can take in."""
        wide = _unrounded(x) if dtype == FLOAT else None
        return super()._cast(x, dtype) if wide is None else self._round(wide, x.dtype)

    def _round(self, x: Tensor, dtype: ir.DataType, factors: Sequence[Tensor] = ()) -> Tensor:
        """`x` times the factors, rounded. The forward pass rounds before it moves elements, where the chain ends that
        computed them. So they are stored in 16 bits, and a matmul can read them as they lie."""
        if exact_in(x) == dtype and not factors:
            return x
        link = next(links_before(self.trace, x), None)
        if link and (link.call.operator == "Expand" or stage_of(link.call.node) != "backward"):
            if link.call.operator in (*MOVES, "Expand"):
                early = self._round(link.source, dtype, factors)
                return self.trace.emit(link.call.operator, [early, *link.call.inputs[1:]], link.call.attributes)[0]
            if link.factor is not None and operator_of(link.source) in MOVES:
                return self._round(link.source, dtype, [self.trace.reshaped(link.factor, ()), *factors])
        for factor in factors:
            x = x * factor
        return intrinsic(self.trace, ROUNDED, [x], FLOAT, x.dims, to=int(dtype))
