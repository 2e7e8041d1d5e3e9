"""Matrix products in the forms that spare copies, and an identity of the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.gpu.lowering import reductions
from ortclip.fusion.canonical.trace import Trace, operand, operator_of, volume
from ortclip.graph.dims import Dims, product
from ortclip.graph.tensor import Tensor

Cast = Callable[[Tensor, ir.DataType], Tensor]


def views_last(op: Trace, x: Tensor, cast: Cast) -> Tensor:
    """Casts and scales before it moves axes or repeats heads. A product then reads the tensor as it lies."""
    chain, base = [], x
    while (inner := _under(op, base)) is not None:
        chain.append(base)
        base = inner
    if not any(operator_of(y) in ("Transpose", "Expand") for y in chain):
        return x
    for y in reversed(chain):
        if operator_of(y) == "Cast":
            base = cast(base, y.dtype)
        elif operator_of(y) == "Mul":
            base = base * op.reshaped(operand(y, 1), ())
    for y in reversed(chain):
        if y.producer is not None and y.producer.operator == "Transpose":
            base = op.transposed(base, y.producer.attributes["perm"])
        elif operator_of(y) == "Expand":
            base = op.assume(op.Expand(base, operand(y, 1)), y.dims)
        elif operator_of(y) == "Reshape":
            base = op.reshaped(base, y.dims)
    return base


def _under(op: Trace, x: Tensor) -> Tensor | None:
    if (
        x.producer is None
        or x.producer in op.left_to_runtime
        or any(y is None or y.known_dims is None for y in x.producer.inputs)
    ):
        return None
    scales = operator_of(x) == "Mul" and volume(operand(x, 1)) == 1 and operand(x).dims == x.dims
    return operand(x) if scales or op.is_reshape(x) or operator_of(x) in ("Cast", "Transpose", "Expand") else None


def linear(op: Trace, a: Tensor, b: Tensor, cast: Cast) -> Tensor:
    rows = op.reshaped(a, [product(a.dims[:-1]), a.dims[-1]])
    return op.reshaped(gemm(op, rows, b, False, False, cast), [*a.dims[:-1], b.dims[1]])


def gemm(op: Trace, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, cast: Cast) -> Tensor:
    def stored(x: Tensor, flipped: bool) -> tuple[Tensor, bool]:
        if operator_of(x) == "Cast" and operator_of(operand(x)) == "Transpose":
            return cast(operand(operand(x)), x.dtype), not flipped
        turned = operand(x) if op.is_reshape(x) else x
        if operator_of(turned) != "Transpose" or not (turned is x or _swaps_two_axes(turned, x.dims)):
            return x, flipped
        return op.reshaped(operand(turned), x.dims[::-1]), not flipped

    (a, flip_a), (b, flip_b) = stored(a, flip_a), stored(b, flip_b)
    return op.Gemm(a, b, transA=int(flip_a), transB=int(flip_b))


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


@dataclass(frozen=True)
class _Mix:
    """weights(p) @ values, where `weights` multiplies by these factors and zeroes by these conditions."""

    factors: frozenset[tuple[str, Tensor]]
    values: Tensor
    result: Tensor


class Attentions:
    """Softmax's gradient sums dp·p over each row of scores. In attention that equals the far shorter sum of dy·y."""

    def __init__(self, op: Trace) -> None:
        self._op = op
        self._mixes: dict[Tensor, list[_Mix]] = {}
        self._moved: dict[Tensor, Tensor] = {}

    def softmax(self, p: Tensor, axis: int) -> Tensor:
        if axis == p.rank - 1:
            self._mixes.setdefault(p, [])
        return p

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        y = self._op.MatMul(a, b)
        p, factors = self._scaled(a)
        if p in self._mixes and factors is not None and p.dims[:-1] == y.dims[:-1]:
            self._mixes[p].append(_Mix(factors, b, y))
        return y

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        y = self._op.transposed(x, order)
        if operator_of(y) == "Transpose" and operator_of(operand(y)) == "MatMul":
            self._moved.setdefault(operand(y), y)
        return y

    def row_sum(self, x: Tensor, axes: Sequence[int]) -> Tensor | None:
        if operator_of(x) != "Mul" or list(axes) != [x.rank - 1]:
            return None
        op, (dp, factors) = self._op, self._scaled(operand(x))
        for mix in self._mixes.get(operand(x, 1), ()) if operator_of(dp) == "MatMul" and dp.dims == x.dims else ():
            order = [*range(mix.values.rank - 2), mix.values.rank - 1, mix.values.rank - 2]
            if factors == mix.factors and operand(dp, 1) is op.transposed(mix.values, order):
                y, dy = self._as_stored(mix.result), operand(dp)
                return (
                    reductions.total(op, op.cast(dy, x.dtype) * op.cast(y, x.dtype), axes)
                    if dy.dims == y.dims
                    else None
                )
        return None

    def _as_stored(self, y: Tensor) -> Tensor:
        """The heads are joined as the result is written, so it exists only in that order."""
        if (moved := self._moved.get(y)) is None or moved.producer is None:
            return y
        order = list(moved.producer.attributes["perm"])
        return self._op.Transpose(moved, perm=[order.index(axis) for axis in range(y.rank)])

    def _scaled(self, x: Tensor) -> tuple[Tensor, frozenset[tuple[str, Tensor]] | None]:
        """What `x` is a multiple of, element by element, and by what. None if a factor repeats."""
        factors = []
        while x not in self._mixes and (call := x.producer) is not None:
            if call.operator == "Cast" and x.is_float and operand(x).is_float:
                inner = operand(x)
            elif call.operator == "Mul":
                inner = operand(x)
                factors.append(("times", operand(x, 1)))
            elif call.operator == "Where" and (zero := operand(x, 1).constant) is not None and not zero.any():
                inner = operand(x, 2)
                factors.append(("unless", operand(x)))
            else:
                break
            if inner.known_dims != x.known_dims:
                return x, None
            x = inner
        return x, frozenset(factors) if len(set(factors)) == len(factors) else None
