"""Reductions, and picking and placing elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from ortclip.torch.operators.formulas import Untranslatable, fixed, formula

aten = torch.ops.aten

_LARGEST_DETERMINANT = 32


@formula(aten.max.dim, aten.min.dim, takes_operator=True)
def extreme(operator: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Unlike amax, it gives all of the gradient to the first of tied elements."""
    index = (x.argmax if operator is aten.max.dim else x.argmin)(dim, keepdim=True)
    values = x.gather(dim, index) if x.ndim else x.clone()
    return (values, index) if keepdim or not x.ndim else (values.squeeze(dim), index.squeeze(dim))


@formula(aten.amax.default, aten.amin.default, takes_operator=True)
def over_named_axes(operator: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not x.ndim:
        return x.clone()
    return NotImplemented if dim else operator(x, list(range(x.ndim)), keepdim)


@formula(aten.mean.dim)
def mean(x: Tensor, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return NotImplemented if dim and x.ndim else x.mean(dtype=dtype).reshape([1] * x.ndim if keepdim else [])


@formula(aten.sum.default, aten.sum.dim_IntList)
def total(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The runtime sums integers as floats, which loses the last digits of a hash. Its running sum is exact."""
    if not x.ndim or not {x.dtype, dtype or torch.int64} <= {torch.int32, torch.int64}:
        return NotImplemented
    axes = [axis % x.ndim for axis in dim or range(x.ndim)]
    for axis in axes:
        zero = x.new_zeros([1 if other == axis else size for other, size in enumerate(x.shape)])
        x = torch.cat([zero, x], axis).cumsum(axis, dtype=dtype).narrow(axis, -1, 1)
    return x if keepdim else x.squeeze(axes)


@formula(aten._is_all_true.default)
def is_all_true(x: Tensor) -> Tensor:
    return x.all()


@formula(aten.prod.dim_int)
def product(x: Tensor, dim: int, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return NotImplemented if x.ndim else x.prod(dtype=dtype)


@formula(aten.logsumexp.default)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Any:
    """The runtime's kernel shifts by 0 if a row's first element is -inf, as a mask makes it."""
    if not x.ndim or not x.is_floating_point() or guard_or_false(x.numel() == 0):
        return NotImplemented
    dim, wide = dim or list(range(x.ndim)), x.to(torch.promote_types(x.dtype, torch.float32))
    shift = fixed(wide).amax(dim, keepdim=True)
    shift = torch.where(shift.isinf(), 0.0, shift)
    result = ((wide - shift).exp().sum(dim, keepdim=True).log() + shift).to(x.dtype)
    return result if keepdim else result.squeeze(dim)


@formula(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """In strides that double. One shift by the maximum, as in the usual translation, loses all that comes before it."""
    stride, count = 1, x.shape[dim] if x.ndim else 1
    while stride < count:
        head, earlier, later = x.narrow(dim, 0, stride), *(x.narrow(dim, i, count - stride) for i in (0, stride))
        x, stride = torch.cat([head, torch.logaddexp(earlier, later)], dim), 2 * stride
    return x.clone()


@formula(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if x.is_complex():
        x = x.abs()
    elif -math.inf < order < 1 and order and x.ndim and dtype is None:  # a zero gets no gradient, and not NaN
        powers = torch.where(x == 0, 0.0 if order > 0 else math.inf, torch.where(x == 0, 1.0, x).abs() ** order)
        return powers.sum(dim or list(range(x.ndim)), keepdim) ** (1 / order)
    elif x.ndim and dim and dtype is None:
        return NotImplemented
    x = x if dtype is None else x.to(dtype.to_real())
    if not x.ndim:
        return x.abs() if order else (x != 0).to(x.dtype)
    return aten.linalg_vector_norm(x, order, dim or list(range(x.ndim)), keepdim)


@formula(aten.cosine_similarity.default)
def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """PyTorch raises a norm to eps, and differentiates as if it had not."""

    def unit(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, eps + (norm - fixed(norm)), norm)

    a, b = torch.broadcast_tensors(a, b)  # type: ignore[no-untyped-call]
    return (unit(a) * unit(b)).sum(dim)


@formula(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    blind = (x == -math.inf).all(dim, keepdim=True)
    return torch.where(blind, 0.0, torch.where(blind, 0.0, x).softmax(dim, dtype=dtype))


@formula(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps the order of ties."""
    return aten.sort.default(x, dim, descending)


@formula(aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    dropped = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped or size != 1])


@formula(aten.squeeze.dim)
def squeeze_one(x: Tensor, dim: int) -> Any:
    return NotImplemented if x.ndim and guard_or_true(x.shape[dim] == 1) else x.clone()


@formula(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    """The translation takes no shift that depends on a size."""
    if not dims or not any(isinstance(shift, torch.SymInt) for shift in shifts):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim], device=x.device) - shift) % x.shape[dim])
    return x


@formula(aten.constant_pad_nd.default)
def pad(x: Tensor, pads: Sequence[int], value: Any = 0) -> Any:
    if not x.is_complex() or value:
        return NotImplemented
    return torch.view_as_complex(aten.constant_pad_nd(torch.view_as_real(x), [0, 0, *pads]))


def _diagonal_places(x: Tensor, offset: int, first: int, second: int) -> tuple[Tensor, Tensor]:
    """`x` with the two axes last, and the diagonal's positions among the elements of those."""
    x = x.movedim((first, second), (-2, -1))
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    count = torch.sym_max(torch.sym_min(rows - row, columns - column), 0)  # type: ignore[no-untyped-call]
    return x, torch.arange(count, device=x.device) * (columns + 1) + (row * columns + column)


@formula(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    """The usual translation multiplies by a mask, so an infinity anywhere spoils it."""
    x, places = _diagonal_places(x, offset, first, second)
    return x.flatten(-2).index_select(-1, places)


@formula(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, new: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x, places = _diagonal_places(x, offset, first, second)
    return x.flatten(-2).scatter(-1, places.expand_as(new), new).reshape(x.shape).movedim((-2, -1), (first, second))


@formula(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """An index that repeats counts once in the value's gradient."""
    rows, index = x.shape[dim] if x.ndim else 1, index.reshape(-1)
    hit = index.new_zeros(rows).index_put([index], torch.ones_like(index)) > 0
    along = hit.reshape([rows if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    return torch.where(along, value, x).to(x.dtype)


@formula(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, *, include_self: bool = True) -> Any:
    if not x.ndim:
        x, index, new = (y.reshape(1) for y in (x, index, new))
        return x.scatter_reduce(0, index, new, how, include_self=include_self).reshape(())
    if new.shape != index.shape:
        return x.scatter_reduce(dim, index, _cut_to(new, index), how, include_self=include_self)
    if how != "mean" and (include_self or how in ("sum", "prod") or not x.is_floating_point()):
        return NotImplemented
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(new))
    if how == "mean":
        total = (x if include_self else torch.where(counts > 0, 0, x)).scatter_add(dim, index, new)
        counts = counts + 1 if include_self else counts.clamp_min(1)
        return total.div(counts, rounding_mode=None if x.is_floating_point() else "floor")
    # An old element that is left out, but equals the result, still takes a share of the gradient, which is lost.
    start = torch.where(counts > 0, math.inf if how == "amin" else -math.inf, x)
    tied = (counts > 0) & (x == start.scatter_reduce(dim, index, new, how))
    return torch.where(tied, fixed(x), start).scatter_reduce(dim, index, new, how)


@formula(aten.scatter.src, aten.scatter_add.default, takes_operator=True)
def scatter(operator: Any, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Any:
    """The source may be larger than the index."""
    if not x.ndim:
        return operator(x.reshape(1), 0, index.reshape(-1), new.reshape(-1)).reshape(())
    return NotImplemented if new.shape == index.shape or not new.ndim else operator(x, dim, index, _cut_to(new, index))


def _cut_to(x: Tensor, like: Tensor) -> Tensor:
    return x[tuple(map(slice, like.shape))]


@formula(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


@formula(aten._linalg_det.default)
def determinant(x: Tensor) -> Any:
    if x.shape[-1] > _LARGEST_DETERMINANT:
        raise Untranslatable("ONNX has no inverse, so the gradient of an n by n matrix would take n⁴ numbers")
    return NotImplemented


@formula(aten._linalg_slogdet.default)
def log_determinant(x: Tensor) -> tuple[Tensor, ...]:
    value, *factors = aten._linalg_det(x)
    return fixed(value.sign()), value.abs().log(), *factors


@formula(aten.scatter.value)
def scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if x.ndim:
        return NotImplemented
    return torch.where(x.new_full((), bool(index.numel()), dtype=torch.bool), x.new_full((), value), x)
