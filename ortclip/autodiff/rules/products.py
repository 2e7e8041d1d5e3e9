"""Matrix products."""

from ortclip.autodiff.registry import gradient
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@gradient("MatMul")
def matmul(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    if b.rank == 2:  # a linear layer: two plain products, with no transposed copy and no sum over the batch
        rows = shapes.as_matrix(op, dy)
        da = shapes.reshape_like(op, op.Gemm(rows, b, transB=1), a)
        return da, op.Gemm(shapes.as_matrix(op, a), rows, transA=1)
    left, right = a, b
    if b.rank == 1:
        right, dy = op.Unsqueeze(b, [1]), op.Unsqueeze(dy, [-1])
    if a.rank == 1:
        left, dy = op.Unsqueeze(a, [0]), op.Unsqueeze(dy, [-2])
    da = shapes.sum_to(op, op.MatMul(dy, shapes.swap_axes(op, right)), left)
    db = shapes.sum_to(op, op.MatMul(shapes.swap_axes(op, left), dy), right)
    return shapes.reshape_like(op, da, a), shapes.reshape_like(op, db, b)


@gradient("Gemm")
def gemm(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> tuple[Tensor | None, ...]:
    if transA:
        da = op.Gemm(b, dy, alpha=alpha, transA=transB, transB=1)
    else:
        da = op.Gemm(dy, b, alpha=alpha, transB=not transB)
    if transB:
        db = op.Gemm(dy, a, alpha=alpha, transA=1, transB=transA)
    else:
        db = op.Gemm(a, dy, alpha=alpha, transA=not transA)
    return da, db, None if c is None else shapes.sum_to(op, dy if beta == 1 else dy * beta, c)
