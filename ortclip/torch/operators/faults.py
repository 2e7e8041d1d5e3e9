"""The values that PyTorch refuses and ONNX would take, and those on which the runtime gives other numbers.

Each function counts them, from the operator's arguments. ORTModule leaves a call that has any to PyTorch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

aten = torch.ops.aten

ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)


def _untrue(x: Any, *_: Any) -> Tensor:
    return ((x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.bool)) == 0).sum()


def _outside(index: Tensor, size: int) -> Tensor:
    return (index < 0) | (index >= size)


def _rows(weight: Tensor, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return _outside(index, weight.shape[0]).sum()


def _along(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return _outside(index, x.shape[dim] if x.ndim else 1).sum()


def _labels(x: Tensor, labels: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, *_: Any) -> Tensor:
    return (_outside(labels, x.shape[min(1, x.ndim - 1)]) & (labels != ignored)).sum()


def _probabilities(x: Tensor, target: Tensor, *_: Any) -> Tensor:
    return functools.reduce(torch.add, ((~((p >= 0) & (p <= 1))).sum() for p in (x, target)))


def nans(*args: Any, **_: Any) -> Tensor | None:
    floats = [x.sum().isnan().sum() for x in args if isinstance(x, Tensor) and x.is_floating_point()]
    return functools.reduce(torch.add, floats) if floats else None


def _not_finite(first: Tensor, second: Tensor, *_: Any) -> Tensor:
    return (~(first.sum() + second.sum()).isfinite()).sum()


def _sampled(x: Tensor, grid: Tensor, mode: int, padding: int, *_: Any) -> Tensor:
    """For the nearest pixel, PyTorch reflects and then rounds. The runtime does it the other way round."""
    return _not_finite(x, grid) + ((grid.abs() > 1).sum() if (mode, padding) == (1, 2) else 0)


def _scattered(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, **_: Any) -> Tensor:
    return _along(x, dim, index) + (_not_finite(x, new) if how in ("amax", "amin") and x.is_floating_point() else 0)


def _inexact(estimate: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers that the runtime works out in float64, where PyTorch's are exact and wrap round."""
    return (~(estimate.abs() < min(torch.iinfo(dtype).max, 2**53))).sum()


def _product(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor | None:
    """Among floats, whether a zero comes before the overflow depends on the order."""
    y = x.prod(*args, dtype=dtype)
    if y.is_floating_point() or y.is_complex() or torch.bool in (x.dtype, y.dtype):
        return nans(y)
    return _inexact(x.double().prod(*args), y.dtype)


def _power(x: Any, exponent: Tensor) -> Tensor | None:
    if (dtype := torch.result_type(x, exponent)) not in (torch.int32, torch.int64):
        return None
    base = x.double() if isinstance(x, Tensor) else exponent.new_full((), x, dtype=torch.float64)
    return (exponent < 0).sum() + _inexact(base ** exponent.double(), dtype)


def _too_few(x: Tensor, dim: Any = None, *, correction: Any = None, **_: Any) -> Tensor | None:
    """PyTorch then divides by 0."""
    if not correction or correction <= 1 or not x.ndim:
        return None
    count = math.prod(x.shape[axis] for axis in dim or range(x.ndim))
    return x.new_full((), count, dtype=torch.int64).le(correction).sum()


def without_elements(*args: Any, **_: Any) -> Tensor | None:
    """Tensors that a mask has left empty. For an operator that does any of NEEDING_ELEMENTS."""
    picked = [x for x in args if isinstance(x, Tensor) and has_free_unbacked_symbols(x)]
    counts = [(x.new_full((), x.numel(), dtype=torch.int64) == 0).sum() for x in picked]
    return functools.reduce(torch.add, counts) if counts else None


# Of nothing, PyTorch's are NaN, False or an error, and the runtime's are other numbers.
NEEDING_ELEMENTS = {
    *(aten.mean, aten.var, aten.std, aten.var_mean, aten.std_mean, aten.mse_loss, aten.nll_loss_forward),
    *(aten.cross_entropy_loss, aten.linalg_vector_norm, aten.amax, aten.amin, aten.max, aten.min, aten.any, aten.all),
}

_LOSING_NAN: tuple[Any, ...] = (
    *(aten.max, aten.min, aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.sort, aten.topk),
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    *(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.angle, aten.sign, aten.sgn),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.renorm),
)

BY_INDEX = (aten.embedding.default, aten.index_select.default, aten.gather.default)

FAULTS: dict[Any, Callable[..., Tensor | None]] = {
    **{getattr(packet, overload): nans for packet in _LOSING_NAN for overload in packet.overloads()},
    aten.linalg_vector_norm.default: lambda x, order=2, *_, **__: nans(x) if math.isinf(order) else None,
    aten._log_softmax.default: lambda x, *_: nans(x) if x.dtype == torch.float64 else None,
    aten._linalg_slogdet.default: lambda x: (~(aten._linalg_det(x)[0].abs().log().abs() < 80)).sum(),  # float32's range
    **dict.fromkeys((aten.grid_sampler_2d.default, aten.grid_sampler_3d.default), _sampled),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _product),
    **dict.fromkeys((aten.pow.Tensor_Tensor, aten.pow.Scalar), _power),
    **{packet.correction: _too_few for packet in (aten.var, aten.std, aten.var_mean, aten.std_mean)},
    aten.polar.default: lambda size, angle: (size <= 0).sum(),
    aten.scatter_reduce.two: _scattered,
    aten.embedding.default: _rows,
    **dict.fromkeys((aten.index_select.default, aten.index_add.default, aten.index_copy.default), _along),
    **dict.fromkeys((aten.gather.default, aten.scatter_add.default), _along),
    **dict.fromkeys((aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce), _along),
    **dict.fromkeys((aten.cross_entropy_loss.default, aten.nll_loss_forward.default), _labels),
    aten.nll_loss2d_forward.default: _labels,
    aten.binary_cross_entropy.default: _probabilities,
    **dict.fromkeys(ASSERTIONS, _untrue),
}
