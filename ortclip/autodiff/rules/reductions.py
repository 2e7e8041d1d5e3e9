"""Reductions over axes."""

from ortclip.autodiff.registry import gradient
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


def reduced_axes(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> list[int]:
    given = [] if axes is None else sorted(axis % x.rank for axis in axes.integers())
    return given or ([] if noop_with_empty_axes else list(range(x.rank)))


def with_kept_axes(op: Builder, reduced: Tensor, axes: list[int], keepdims: int) -> Tensor:
    return reduced if keepdims or not axes else op.Unsqueeze(reduced, axes)


@gradient("ReduceSum")
def reduce_sum(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Tensor:
    return shapes.expand_like(op, with_kept_axes(op, dy, reduced_axes(x, axes, noop_with_empty_axes), keepdims), x)


@gradient("ReduceMean")
def reduce_mean(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Tensor:
    over = reduced_axes(x, axes, noop_with_empty_axes)
    return shapes.expand_like(
        op, with_kept_axes(op, dy, over, keepdims) / shapes.element_count(op, x, over, x.dtype), x
    )


@gradient("ReduceL2")
def reduce_l2(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Tensor:
    ratio = op.Where(op.Equal(y, 0), 0, dy / y)  # PyTorch's choice at the origin
    return x * with_kept_axes(op, ratio, reduced_axes(x, axes, noop_with_empty_axes), keepdims)
