"""Matmuls in the forms that cuBLAS and the attention kernels take, and an identity of the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortclip.backends.gpu.lowering import reductions
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.matmul import Cast, gemm
from ortclip.fusion.canonical.trace import maker_of, operand, operator_of
from ortclip.fusion.patterns.matmul import links_before
from ortclip.graph.dims import product
from ortclip.graph.tensor import Tensor


def views_last(op: GpuTrace, x: Tensor, cast: Cast) -> Tensor:
    """Casts and scales before it moves axes or repeats heads. A matmul then reads the tensor as it lies."""
    links = list(links_before(op, x))[::-1]
    if not any(link.call.operator in ("Transpose", "Expand") for link in links):
        return x
    base = links[0].source
    for link in links:
        if link.call.operator == "Cast":
            base = cast(base, link.result.dtype)
        elif link.factor is not None:
            base = base * op.reshaped(link.factor, ())
    for link in links:
        if link.call.operator == "Transpose":
            base = op.transposed(base, link.call.attributes["perm"])
        elif link.call.operator == "Expand":
            base = op.assume(op.Expand(base, operand(link.result, 1)), link.result.dims)
        elif link.call.operator == "Reshape":
            base = op.reshaped(base, link.result.dims)
    return base


def linear(op: GpuTrace, a: Tensor, b: Tensor, cast: Cast) -> Tensor:
    rows = op.reshaped(a, [product(a.dims[:-1]), a.dims[-1]])
    return op.reshaped(gemm(op, rows, b, False, False, cast), [*a.dims[:-1], b.dims[1]])


@dataclass(frozen=True)
class _Mix:
    """weights(p) @ values, where `weights` multiplies by these factors and zeroes by these conditions."""

    factors: frozenset[tuple[str, Tensor]]
    values: Tensor
    result: Tensor


class Attentions:
    """Softmax's gradient sums dp·p over each row of scores. In attention that equals the far shorter sum of dy·y."""

    def __init__(self, op: GpuTrace) -> None:
        self._op = op
        self._mixes: dict[Tensor, list[_Mix]] = {}
        self._moved: dict[Tensor, Tensor] = {}

    def softmax(self, p: Tensor, axis: int) -> Tensor:
        if axis == p.rank - 1:
            self._mixes.setdefault(p, [])
        return p

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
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
                if dy.dims != y.dims:
                    return None
                return reductions.total(op, op.cast(dy, x.dtype) * op.cast(y, x.dtype), axes)
        return None

    def _as_stored(self, y: Tensor) -> Tensor:
        """The heads are joined as the result is written, so it exists only in that order."""
        if (moved := self._moved.get(y)) is None:
            return y
        order = list(maker_of(moved).attributes["perm"])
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
