"""PyTorch's results where ONNX's differ, for a step, which cannot hand a batch over to PyTorch as ORTModule does.

The step refuses a batch with any other of the values that faults.py counts.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ortclip.torch.operators.faults import BY_INDEX, nans, without_elements

aten = torch.ops.aten


def _keeping_nan(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An extreme is NaN wherever one of its candidates is, and its index is that of the first."""
    if not x.is_floating_point():
        return NotImplemented
    sign = -1 if operator.overloadpacket in (aten.min, aten.amin, aten.argmin) else 1
    is_nan = x.isnan()
    result = operator(x.masked_fill(is_nan, sign * math.inf), *args, **kwargs)
    marks = operator(is_nan.to(x.dtype) * sign, *args, **kwargs)
    if operator.overloadpacket in (aten.argmax, aten.argmin):
        return result
    if isinstance(result, Tensor):
        return _nan_if(marks == sign, result)
    return _nan_if(marks[0] == sign, result[0]), result[1]


def _nan_last(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch sorts NaN above all numbers."""
    if not x.is_floating_point() or not x.ndim:
        return NotImplemented
    after_k = args[1:] if operator is aten.topk.default else args
    _, indices = operator(x.masked_fill(x.isnan(), math.inf), *args, **kwargs)
    return x.gather(after_k[0] if after_k else kwargs.get("dim", -1), indices), indices


def _sign(x: Tensor) -> Any:
    return x.masked_fill(x.isnan(), 0).sign() if x.is_floating_point() else NotImplemented


def _nan_of_nothing(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For the elements that a mask has picked. If there are none, any result that remains is a mean of nothing."""
    if not has_free_unbacked_symbols(x):
        return NotImplemented
    return _nan_if(x.new_full((), x.numel(), dtype=torch.int64) == 0, operator(x, *args, **kwargs))


def _squared_error(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    return _nan_of_nothing(aten.mse_loss.default, x, target) if reduction == 1 else NotImplemented


def _of_labels(operator: Any, x: Tensor, labels: Tensor, weight: Any = None, reduction: int = 1, *rest: Any) -> Any:
    """The mean over no labels, or over labels that are all ignored."""
    if reduction != 1:
        return NotImplemented
    is_nothing = (labels != (rest[0] if rest else -100)).sum() == 0
    result = operator(x, labels, weight, reduction, *rest)
    return _nan_if(is_nothing, result) if isinstance(result, Tensor) else (_nan_if(is_nothing, result[0]), result[1])


def _nan_if(condition: Tensor, y: Any) -> Any:
    if not isinstance(y, Tensor):
        return tuple(_nan_if(condition, part) for part in y)
    return y + torch.where(condition, math.nan, 0.0).to(y.dtype)


_EXTREMES = (
    *(aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default),
    *(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default),
    *(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default),
)
_SORTS = (aten.sort.default, aten.sort.stable, aten.topk.default)
_MEANS = (aten.mean.default, aten.mean.dim, aten.var.correction, aten.std.correction)
_LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_FAMILIES: dict[Any, Any] = {_EXTREMES: _keeping_nan, _SORTS: _nan_last, _MEANS: _nan_of_nothing, _LOSSES: _of_labels}

REWRITES: dict[Any, Callable[..., Any]] = {
    **{operator: functools.partial(rewrite, operator) for family, rewrite in _FAMILIES.items() for operator in family},
    aten.sign.default: _sign,
    aten.mse_loss.default: _squared_error,
}


def needs_check(operator: Any, counter: Callable[..., Any]) -> bool:
    """Whether a step must count this fault of this operator. A Trainer checks indices by itself."""
    if counter is without_elements:
        return operator not in REWRITES or operator in _EXTREMES
    return operator not in BY_INDEX and not (counter is nans and operator in REWRITES)
