"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal by a Newton-Schulz iteration."""

import math

from ortclip.graph.builder import Builder
from ortclip.graph.tensor import DOUBLE, FLOAT, Tensor
from ortclip.optim.grad_norm import sum_of_squares
from ortclip.optim.parameter import Parameter

# Of the quintic that pushes every singular value towards 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
LR_ADJUSTMENTS = ("match_rms_adamw", "original")


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """A convolution's filters are its rows."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def average_gradients(op: Builder, p: Parameter, gradient: Tensor, *, nesterov: bool) -> Tensor:
    gain = p.scalar("m_gain", lambda op, scalar: 1 - scalar("momentum"))
    m = p.store("m", p.scalar("momentum") * p.slot("m") + gain * gradient)
    return p.scalar("momentum") * m + gain * gradient if nesterov else m


def orthogonalize(op: Builder, p: Parameter, direction: Tensor, *, shape: tuple[int, ...], steps: int) -> Tensor:
    rows, columns = as_matrix(shape)
    norm = op.Max(op.Sqrt(sum_of_squares(op, direction)), op.constant(_SMALLEST_NORM, DOUBLE))
    x = op.Reshape(direction, [rows, columns]) * op.Cast(1 / norm, to=FLOAT)
    x = op.Transpose(x, perm=[1, 0]) if rows > columns else x  # for the smaller of the two squares
    for _ in range(steps):
        square = op.MatMul(x, op.Transpose(x, perm=[1, 0]))
        x = _A * x + op.MatMul(_B * square + _C * op.MatMul(square, square), x)
    return op.Reshape(op.Transpose(x, perm=[1, 0]) if rows > columns else x, list(shape))


def adjust_to_shape(op: Builder, p: Parameter, direction: Tensor, *, shape: tuple[int, ...], how: str) -> Tensor:
    rows, columns = as_matrix(shape)
    return direction * (math.sqrt(max(1, rows / columns)) if how == "original" else 0.2 * math.sqrt(max(rows, columns)))
