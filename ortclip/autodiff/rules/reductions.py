"""Reductions over axes, and running sums and products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@dataclass(frozen=True)
class Axes:
    """The axes of `x` that a node reduces. They are a tensor if the model computes them."""

    op: Builder
    x: Tensor
    axes: list[int] | Tensor

    @classmethod
    def of(cls, op: Builder, x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> "Axes":
        if axes is not None and axes.dims != (0,):
            known = axes.constant is not None and x.known_dims is not None
            return cls(op, x, sorted(axis % x.rank for axis in axes.integers()) if known else axes)
        if noop_with_empty_axes:
            return cls(op, x, [])
        return cls(op, x, shapes.positions(op, op.Shape(op.Shape(x))) if x.known_dims is None else list(range(x.rank)))

    def restore(self, reduced: Tensor) -> Tensor:
        return reduced if self.axes == [] else self.op.Unsqueeze(reduced, self.axes)

    def reduce(self, operator: str, x: Tensor) -> Tensor:
        return x if self.axes == [] else self.op.emit(operator, [x, self.axes])[0]

    def count(self) -> Tensor:
        if isinstance(self.axes, Tensor):
            sizes = self.op.Gather(self.op.Shape(self.x), self.axes)
            return self.op.cast(self.op.ReduceProd(sizes, keepdims=0), self.x.dtype)
        return shapes.element_count(self.op, self.x, self.axes, self.x.dtype)


_Formula = Callable[[Builder, Tensor, Tensor, Tensor, Axes], Tensor]


def _reduction(*operators: str) -> Callable[[_Formula], _Formula]:
    """Registers a formula for which dy and y have kept their axes, so that they broadcast against x."""

    def register(formula: _Formula) -> _Formula:
        @gradient(*operators)
        def rule(
            op: Builder,
            dy: Tensor,
            y: Tensor,
            x: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int,
            noop_with_empty_axes: int,
        ) -> Tensor:
            over = Axes.of(op, x, axes, noop_with_empty_axes)
            dy, y = (dy, y) if keepdims else (over.restore(dy), over.restore(y))
            return shapes.expand_like(op, formula(op, dy, y, x, over), x)

        return formula

    return register


@_reduction("ReduceSum")
def reduce_sum(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return dy


@_reduction("ReduceMean")
def reduce_mean(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return dy / over.count()


@_reduction("ReduceSumSquare")
def reduce_sum_square(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return x * (2 * dy)


@_reduction("ReduceL1")
def reduce_l1(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return dy * op.Sign(x)


@_reduction("ReduceL2")
def reduce_l2(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return x * op.Where(op.Equal(y, 0), 0, dy / y)  # PyTorch's choice at the origin


@_reduction("ReduceLogSum")
def reduce_log_sum(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return dy / over.reduce("ReduceSum", x)


@lowering("ReduceLogSumExp")
def log_sum_exp_under_a_mask(op: Builder, x: Tensor, *axes: Tensor, **attributes: Any) -> Tensor | None:
    """The CPU's kernel shifts a row by 0 if its first element is -inf, and the others then underflow."""
    if not x.is_float:
        return None
    lowest = float(np.finfo(x.dtype.numpy()).min)
    y = op.ReduceLogSumExp(op.Where(op.Equal(x, -np.inf), lowest, x), *axes, **attributes)
    return op.Where(op.Equal(y, lowest), -np.inf, y)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    return dy * op.Exp(x - y)


@_reduction("ReduceMax", "ReduceMin")
def reduce_extremum(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    winners = op.cast(op.Equal(x, y), x.dtype)
    return winners * (dy / over.reduce("ReduceSum", winners))  # ties share it, as in PyTorch's amax


@_reduction("ReduceProd")
def reduce_product(op: Builder, dy: Tensor, y: Tensor, x: Tensor, over: Axes) -> Tensor:
    factors, zeros = without_zeros(op, x)
    return dy * product_of_others(op, x, over.reduce("ReduceProd", factors), over.reduce("ReduceSum", zeros))


def without_zeros(op: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with ones for its zeros, and an indicator of those."""
    zeros = op.cast(op.Equal(x, 0), x.dtype)
    return x + zeros, zeros


def product_of_others(op: Builder, x: Tensor, nonzero_product: Tensor, zero_count: Tensor) -> Tensor:
    """The derivative of a product by its factor `x`, which dividing by `x` would lose at 0."""
    factors, zeros = without_zeros(op, x)
    return op.Where(op.Equal(zero_count, zeros), nonzero_product / factors, 0)


@gradient("CumSum")
def running_sum(op: Builder, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return op.CumSum(dy, axis, exclusive=exclusive, reverse=not reverse)


@gradient("CumProd")
def running_product(op: Builder, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, **order: Any) -> Tensor:
    factors, zeros = without_zeros(op, x)
    first_zero = zeros * op.cast(op.Equal(op.CumSum(zeros, axis, reverse=order["reverse"]), 1), x.dtype)
    elsewhere = running_sum(op, dy * y, y, x, axis, **order) / factors
    at_first_zero = running_sum(op, dy * op.CumProd(x + first_zero, axis, **order), y, x, axis, **order)
    return op.Where(first_zero > 0, at_first_zero, elsewhere)


@gradient("LogCumSumExp")
def running_log_sum_exp(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    def flipped(tensor: Tensor) -> Tensor:
        return op.Slice(tensor, [-1], [-(2**62)], [axis], [-1])

    def pulled_back(positive: Tensor) -> Tensor:  # in logarithms, where nothing overflows
        return op.Exp(x + flipped(op.LogCumSumExp(flipped(op.Log(positive) - y), axis=axis)))

    return pulled_back(op.Relu(dy)) - pulled_back(op.Relu(-dy))
