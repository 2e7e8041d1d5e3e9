"""Circular and hyperbolic functions."""

from ortclip.autodiff.registry import gradient
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@gradient("Sin")
def sin(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Cos(x)


@gradient("Cos")
def cos(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return -dy * op.Sin(x)


@gradient("Tan")
def tan(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (1 + y * y)


@gradient("Asin")
def asin(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / op.Sqrt((1 - x) * (1 + x))


@gradient("Acos")
def acos(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return -dy / op.Sqrt((1 - x) * (1 + x))


@gradient("Atan")
def atan(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + x * x)


@gradient("Sinh")
def sinh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Cosh(x)


@gradient("Cosh")
def cosh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Sinh(x)


@gradient("Asinh")
def asinh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / op.Sqrt(x * x + 1)


@gradient("Acosh")
def acosh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / op.Sqrt((x - 1) * (x + 1))


@gradient("Atanh")
def atanh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / ((1 - x) * (1 + x))
