"""Matmuls, and the determinant."""

from ortclip.autodiff.barriers import dequantized_again
from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor


@lowering("MatMul")
def matrix_times_vector(op: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    """The runtime folds a Transpose of `a` into the matmul, and then ignores it if `b` is a vector."""
    if b.known_dims is None or b.rank != 1:
        return None
    return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [-1])


@gradient("MatMul")
def matmul(op: Builder, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    a, b = dequantized_again(op, a, dy), dequantized_again(op, b, dy)
    if b.rank == 2:  # a linear layer: two plain matmuls, with no transposed copy and no sum over the batch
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
    a, b = dequantized_again(op, a, dy), dequantized_again(op, b, dy)
    if transA:
        da = op.Gemm(b, dy, alpha=alpha, transA=transB, transB=1)
    else:
        da = op.Gemm(dy, b, alpha=alpha, transB=not transB)
    if transB:
        db = op.Gemm(dy, a, alpha=alpha, transA=1, transB=transA)
    else:
        db = op.Gemm(a, dy, alpha=alpha, transA=not transA)
    return da, db, None if c is None else shapes.sum_to(op, dy if beta == 1 else dy * beta, c)


@lowering("GroupedMatMul")
def grouped_matmul(
    op: Builder, x: Tensor, w: Tensor, chosen: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    """Multiplies by every group and then chooses: a copy of the weights for each row would take far more memory."""
    results = shapes.swap_axes(op, op.MatMul(x, shapes.swap_axes(op, w) if transB else w), 0, 1)
    y = op.GatherND(results, op.Unsqueeze(op.cast(chosen, INT64), [2]), batch_dims=1)
    return y if bias is None else y + op.Gather(bias, chosen)


@gradient("Det")
def determinant(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """ONNX has no inverse. Cofactor (i, j) is the determinant with unit vector j for row i, singular or not."""
    unit = shapes.identity(op, shapes.size(op, x, -1))
    replaced = op.Where(
        op.Unsqueeze(unit, [1, 3]), op.Unsqueeze(op.cast(unit, x.dtype), [1]), op.Unsqueeze(x, [-4, -3])
    )
    return op.Det(replaced) * op.Unsqueeze(dy, [-2, -1])
