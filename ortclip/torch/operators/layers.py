"""Normalisations, embeddings, pooling and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortclip.torch.internals import decomposition_table
from ortclip.torch.operators.formulas import Untranslatable, fixed, formula

aten = torch.ops.aten


@formula(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        results = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)
        return *results, mean, variance
    if weight is not None and bias is not None and x.dtype == mean.dtype:
        return NotImplemented
    weight, bias = torch.ones_like(mean) if weight is None else weight, torch.zeros_like(mean) if bias is None else bias
    y, *rest = aten._native_batch_norm_legit_functional(
        x.to(mean.dtype), weight, bias, mean, variance, True, momentum, eps
    )
    return y.to(x.dtype), *rest


@formula(aten._native_batch_norm_legit.no_stats, takes_operator=True)
def batch_norm_without_statistics(operator: Any, *args: Any) -> Any:
    return decomposition_table[operator](*args)


@formula(aten.addbmm.default)
def added_matmuls(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a beta of 0, not even a NaN in x counts."""
    return NotImplemented if beta else aten.addbmm(torch.zeros_like(x), a, b, alpha=alpha)


@formula(aten.embedding.default)
def embedding(weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Any:
    if sparse or by_frequency:
        raise Untranslatable("its gradient is sparse" if sparse else "it scales its gradient by frequency")
    if padding < 0:
        return NotImplemented
    rows = aten.embedding(weight, ids)
    return torch.where((ids == padding).unsqueeze(-1), fixed(rows), rows)


@formula(aten.binary_cross_entropy.default)
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Any = None, reduction: int = 1) -> Tensor:
    """PyTorch bounds the logarithms, and the gradient in another way."""
    known = fixed(p)
    slope = fixed((p - target) / ((1 - p) * p).clamp_min(1e-12))
    bounded = (target - 1) * (-known).log1p().clamp_min(-100) - target * known.log().clamp_min(-100)
    losses = bounded + slope * (p - known)
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses  # as ATen numbers them


class _Hinged(torch.overrides.TorchFunctionMode):
    """A margin that is just met has no gradient, where the clamp in PyTorch's decomposition would pass one."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_hinge = func in (torch.clamp_min, Tensor.clamp_min)
        return args[0].relu() if is_hinge else func(*args, **(kwargs or {}))


@formula(aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default, takes_operator=True)
def margin_loss(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with _Hinged():
        return decomposition_table[operator](*args, **kwargs)


@formula(aten.avg_pool2d.default, aten.avg_pool3d.default, takes_operator=True)
def average_pool(
    operator: Any,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if divisor is None:
        return NotImplemented
    rank = 2 if operator is aten.avg_pool2d.default else 3
    window, stride, padding = (list(y) * (rank // len(y)) for y in (window, stride or window, padding))
    counts, pads = operator(x, window, stride, padding, ceil_mode).shape[-rank:], list[Any]()
    for size, count, k, s, p in zip(x.shape[-rank:], counts, window, stride, padding, strict=True):
        pads = [p, (count - 1) * s + k - size - p, *pads]
    return operator(aten.constant_pad_nd(x, pads), window, stride, [0] * rank) * (math.prod(window) / divisor)


@formula(aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    planes = torch.nn.functional.adaptive_avg_pool2d(x.flatten(0, -4), (size[1], size[2])).flatten(-2)
    return torch.nn.functional.adaptive_avg_pool2d(planes, (size[0], size[1] * size[2])).reshape(*x.shape[:-3], *size)


@formula(aten.nll_loss2d_forward.default)
def likelihood_of_pixels(x: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    loss, total = aten.nll_loss_forward(x.movedim(1, -1).flatten(0, -2), labels.flatten(), weight, reduction, ignored)
    return loss if reduction else loss.reshape(labels.shape), total


@formula(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    rank = len(size)
    if all(count == 1 for count in size):
        return tuple(y.reshape(*x.shape[:-rank], *size) for y in x.flatten(-rank).max(-1))
    if any(old % new for old, new in zip(x.shape[-rank:], size, strict=True)):
        places, step = torch.zeros_like(x, dtype=torch.int64), 1
        for axis in range(-1, -rank - 1, -1):  # the last first, so that the first of tied elements wins
            old, new = int(x.shape[axis]), size[axis]
            starts, ends = (torch.arange(new, device=x.device) * old + more for more in (0, old + new - 1))
            windows = starts[:, None] // new + torch.arange(old // new + 2, device=x.device)
            windows = windows.minimum(ends[:, None] // new - 1)
            places = places.movedim(axis, -1) + torch.arange(old, device=x.device) * step
            x, chosen = x.movedim(axis, -1)[..., windows].max(-1)
            places = places[..., windows].gather(-1, chosen.unsqueeze(-1)).squeeze(-1)
            x, places, step = x.movedim(-1, axis), places.movedim(-1, axis), step * old
        return x, places
    window = [int(old // new) for old, new in zip(x.shape[-rank:], size, strict=True)]
    return (aten.max_pool2d_with_indices if rank == 2 else aten.max_pool3d_with_indices)(x, window, window)


@formula(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(*args: Any, **kwargs: Any) -> Any:
    raise Untranslatable("its translation lacks the second result. Call scaled_dot_product_attention")


@formula(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(*args: Any, **kwargs: Any) -> Any:
    raise Untranslatable("its ONNX form is a loop, and a slow one")
