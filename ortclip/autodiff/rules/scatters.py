"""Operators that write into a copy of a tensor."""

from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.rules.indexing import flat_positions
from ortclip.autodiff.rules.reductions import product_of_others, without_zeros
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@gradient("ScatterElements")
def scatter_elements(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> tuple[Tensor | None, ...]:
    def read(tensor: Tensor) -> Tensor:
        return op.GatherElements(tensor, indices, axis=axis)

    def write(tensor: Tensor, values: Tensor, how: str) -> Tensor:
        return op.ScatterElements(tensor, indices, values, axis=axis, reduction=how)

    if reduction == "none":
        return write(dy, shapes.zeros_like(op, updates), "none"), None, read(dy)
    if reduction == "add":
        return dy, None, read(dy)
    if reduction == "mul":
        (factors, zeros), (new_factors, new_zeros) = without_zeros(op, x), without_zeros(op, updates)
        product, count = write(factors, new_factors, "mul"), write(zeros, new_zeros, "add")
        d_updates = read(dy) * product_of_others(op, updates, read(product), read(count))
        return dy * product_of_others(op, x, product, count), None, d_updates
    winners, new_winners = op.cast(op.Equal(x, y), y.dtype), op.cast(op.Equal(updates, read(y)), y.dtype)
    share = dy / write(winners, new_winners, "add")  # ties share it, as in PyTorch
    return share * winners, None, read(share) * new_winners


@lowering("ScatterND")
def reducing_scatter(op: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor | None:
    """Indices may repeat here, and then the CPU's ScatterND loses updates on several threads."""
    if reduction == "none":
        return None
    rows, leading = flat_positions(op, x, indices)
    width = shapes.volume(op, x, leading)
    updates = shapes.reshape(op, updates, shapes.shape(op, rows), width)
    everywhere = op.Expand(op.Unsqueeze(rows, [1]), shapes.shape(op, updates))
    table = shapes.reshape(op, x, shapes.volume(op, x, 0, leading), width)
    return shapes.reshape_like(op, op.ScatterElements(table, everywhere, updates, reduction=reduction), x)


@gradient("ScatterND")
def scatter_nd(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor
) -> tuple[Tensor | None, ...]:
    return op.ScatterND(dy, indices, shapes.zeros_like(op, updates)), None, op.GatherND(dy, indices)


@lowering("TensorScatter")
def cache_update(
    op: Builder, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    places = shapes.along(op, shapes.positions(op, shapes.size(op, update, axis)), axis, cache.rank)
    if starts is not None:
        places += shapes.along(op, starts, 0, cache.rank)
    if mode == "circular":
        places = op.Mod(places, shapes.size(op, cache, axis))
    return op.ScatterElements(cache, shapes.expand_like(op, places, update), update, axis=axis)
