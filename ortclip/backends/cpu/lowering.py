"""The CPU's lowering of the canonical form. It computes in float32, so a 16-bit value is a rounded float32 one."""

import onnx_ir as ir

from ortclip.fusion.canonical.intrinsics import FORMULAS, intrinsic
from ortclip.fusion.canonical.rewriter import Canonical
from ortclip.fusion.canonical.trace import operand, operator_of, unwidened
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor
from ortclip.graph.traits import ROUNDED


def _rounded(op: Builder, x: Tensor, *, to: int) -> Tensor:
    return op.Cast(op.Cast(x, to=to), to=FLOAT)


FORMULAS[ROUNDED] = _rounded


def rounding_of(x: Tensor) -> ir.DataType | None:
    """The 16-bit type that a call has just rounded `x` to."""
    return ir.DataType(x.producer.attributes["to"]) if x.producer and x.producer.operator == ROUNDED else None


class Lowering(Canonical):
    def _cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        """A cast to 16 bits and back becomes one elementwise operator, which kernels can take in."""
        if dtype != FLOAT or x.dtype not in HALF_TYPES or operator_of(x) != "Cast" or operand(x).dtype != FLOAT:
            return super()._cast(x, dtype)
        wide = source = operand(x)
        while operator_of(source) in ("Reshape", "Transpose", "Slice", "Split", "Relu"):
            source = operand(source)
        if x.dtype in (rounding_of(source), unwidened(source).dtype):
            return wide
        return intrinsic(self.trace, ROUNDED, [wide], FLOAT, x.dims, to=int(x.dtype))
