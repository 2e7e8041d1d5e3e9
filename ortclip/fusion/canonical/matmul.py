"""Gemm in the form that reads its operands as they lie, and writes its result where it is wanted."""

from collections.abc import Callable

import onnx_ir as ir

from ortclip.fusion.canonical.trace import Trace, operand, operator_of
from ortclip.graph.dims import Dims
from ortclip.graph.tensor import Tensor

Cast = Callable[[Tensor, ir.DataType], Tensor]


def gemm(op: Trace, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, cast: Cast, bias: Tensor | None = None) -> Tensor:
    def stored(x: Tensor, flipped: bool) -> tuple[Tensor, bool]:
        if operator_of(x) == "Cast" and operator_of(operand(x)) == "Transpose":
            return cast(operand(operand(x)), x.dtype), not flipped
        turned = operand(x) if op.is_reshape(x) else x
        if operator_of(turned) != "Transpose" or not (turned is x or _swaps_two_axes(turned, x.dims)):
            return x, flipped
        return op.reshaped(operand(turned), x.dims[::-1]), not flipped

    (a, flip_a), (b, flip_b) = stored(a, flip_a), stored(b, flip_b)
    return op.Gemm(a, b, bias, transA=int(flip_a), transB=int(flip_b))


def _swaps_two_axes(x: Tensor, dims: Dims) -> bool:
    """Whether a Transpose is that of a matrix of these sizes, but for axes of one element."""
    order = [axis for axis in x.producer.attributes.get("perm", ()) if operand(x).dims[axis] != 1] if x.producer else []
    return len(order) == 2 and order[0] > order[1] and tuple(operand(x).dims[axis] for axis in order) == dims


def turned_gemm(op: Trace, transpose: ir.Node, x: Tensor) -> Tensor | None:
    """(AB)ᵀ as BᵀAᵀ, if nothing else reads AB. This is the gradient of a weight that is stored transposed."""
    value, y = transpose.inputs[0], x
    if operator_of(x) == "Cast" and value is not None and len(value.uses()) == 1 and (node := value.producer()):
        value, y = node.inputs[0], operand(x)
    if value is None or len(value.uses()) > 1 or y.producer is None or y.producer.operator != "Gemm":
        return None
    flips = y.producer.attributes
    if (
        flips.keys() != {"transA", "transB"}
        or len(y.producer.inputs) > 2
        or list(transpose.attributes.get_ints("perm", (1, 0))) != [1, 0]
    ):
        return None
    return op.cast(op.Gemm(operand(y, 1), operand(y), transA=1 - flips["transB"], transB=1 - flips["transA"]), x.dtype)
