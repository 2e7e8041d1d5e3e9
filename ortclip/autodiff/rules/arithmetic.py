"""Elementwise arithmetic."""

import math
from functools import reduce
from typing import Any

from ortclip.autodiff.gradient_types import gradient_type
from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@lowering("Identity")
def identity(op: Builder, x: Tensor) -> Tensor:
    return x


@lowering("CastLike")
def cast_like(op: Builder, x: Tensor, like: Tensor, **_: Any) -> Tensor:
    return op.cast(x, like.dtype)


@lowering("Sum")
def sum_of(op: Builder, *terms: Tensor) -> Tensor:
    return reduce(op.Add, terms)


@lowering("Mean")
def mean_of(op: Builder, *terms: Tensor) -> Tensor:
    return sum_of(op, *terms) / len(terms)


@gradient("Identity", "Cast")
def cast(op: Builder, dy: Tensor, y: Tensor, x: Tensor, **_: Any) -> Tensor:
    return op.cast(dy, gradient_type(x))


@gradient("Add", broadcasts=True)
def add(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return dy, dy


@gradient("Sub", broadcasts=True)
def subtract(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return dy, -dy


@gradient("Mul", broadcasts=True)
def multiply(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return dy * b, dy * a


@gradient("Div", broadcasts=True)
def divide(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    da = dy / b
    return da, -da * y


@gradient("Pow", broadcasts=True)
def power(op: Builder, dy: Tensor, y: Tensor, x: Tensor, exponent: Tensor) -> tuple[Tensor, ...]:
    p = op.cast(exponent, x.dtype)
    if p.constant is not None and p.constant.size == 1 and (fixed := p.constant.item()) != 0:
        slope = fixed * (x if fixed == 2 else op.Pow(x, op.constant(fixed - 1, x.dtype)))
        slope = _flat_at_zero(op, slope, x) if 0 < fixed < 1 else slope
    else:
        slope = op.Where(op.Equal(p, 0), 0, p * op.Pow(x, p - 1))
    return dy * slope, op.cast(dy * op.Where(op.Equal(x, 0), 0, y * op.Log(x)), exponent.dtype)


@gradient("Mod", broadcasts=True)
def remainder(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor, *, fmod: int) -> tuple[Tensor, ...]:
    return dy, dy * op.Round((y - a) / b)


@gradient("Where", broadcasts=True)
def where(op: Builder, dy: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    return None, op.Where(condition, dy, 0), op.Where(condition, 0, dy)


@gradient("Max", "Min", broadcasts=True)
def extremum(op: Builder, dy: Tensor, y: Tensor, *candidates: Tensor) -> list[Tensor]:
    winners = [op.cast(op.Equal(x, y), y.dtype) for x in candidates]
    share = dy / reduce(op.Add, winners)  # ties share it, as in PyTorch
    return [share * winner for winner in winners]


@gradient("Clip", broadcasts=True)
def clip(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> tuple[Tensor, ...]:
    if [None if t is None or t.constant is None else t.constant.tolist() for t in (low, high)] == [0, 6]:
        return (op.Where((y > 0) & (y < 6), dy, 0),)  # ReLU6: PyTorch's passes nothing at its corners, unlike clamp
    lowered = op.constant(False) if high is None else (x if low is None else op.Max(x, low)) > high
    raised = op.constant(False) if low is None else (x < low) & ~lowered
    return op.Where(raised | lowered, 0, dy), op.Where(raised, dy, 0), op.Where(lowered, dy, 0)


@gradient("Neg")
def negate(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return -dy


@gradient("Abs")
def absolute(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Sign(x)


@gradient("Reciprocal")
def reciprocal(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return -dy * y * y


@gradient("Sqrt")
def square_root(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _flat_at_zero(op, dy / (2 * y), x)


def _flat_at_zero(op: Builder, slope: Tensor, x: Tensor) -> Tensor:
    """Exporters spell distances with a root. At 0 PyTorch gives those no gradient, where the root's is infinite."""
    terms = x.producer.inputs if x.producer is not None and x.producer.operator == "Add" else ()
    has_epsilon = any(term is not None and term.constant is not None and (term.constant > 0).all() for term in terms)
    return slope if has_epsilon else op.Where(op.Equal(x, 0), 0, slope)


@gradient("Exp")
def exponential(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * y


@gradient("Log")
def logarithm(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / x


@gradient("Expm1")
def exponential_minus_one(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Exp(x)


@gradient("Log1p")
def logarithm_of_one_plus(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + x)


@gradient("Erf")
def error_function(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (2 / math.sqrt(math.pi) * op.Exp(-(x * x)))


@gradient("Range", settings=(1,))
def arange(
    op: Builder, dy: Tensor, y: Tensor, start: Tensor, limit: Tensor, delta: Tensor, **_: Any
) -> tuple[Tensor | None, ...]:
    steps = op.cast(shapes.positions(op, shapes.shape(op, y)), y.dtype)
    d_start = shapes.reshape_like(op, op.ReduceSum(dy), start)
    return d_start, None, shapes.reshape_like(op, op.ReduceSum(dy * steps), delta)
