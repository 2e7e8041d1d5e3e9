"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.rules.convolution import Window, same_padding, spread
from ortclip.autodiff.rules.indexing import scatter_sum
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@lowering("GlobalAveragePool")
def global_average_pool(op: Builder, x: Tensor) -> Tensor:
    return op.ReduceMean(x, list(range(2, x.rank)))


@lowering("AveragePool", "MaxPool", "LpPool")
def unambiguous_pool(
    op: Builder, x: Tensor, *, operator: str, outputs: int, auto_pad: str, **attributes: Any
) -> Tensor | Sequence[Tensor] | None:
    """Rewrites the forms on whose windows the standard, its shape inference and the runtime disagree."""
    window = Window.of(attributes["kernel_shape"], **attributes)
    if not x.is_float or (outputs > 1 and (auto_pad.startswith("SAME") or attributes["storage_order"])):
        return None
    if not auto_pad.startswith("SAME"):
        return _without_empty_windows(op, x, operator, window, attributes, outputs) if attributes["ceil_mode"] else None
    if window.spans == window.kernel and all(k >= s for k, s in zip(window.kernel, window.strides, strict=True)):
        return None
    pads = same_padding(op, x, window, auto_pad)

    def pooled(image: Tensor) -> Tensor:
        padded = shapes.pad(op, image, pads, window.axes, -math.inf if operator == "MaxPool" else None)
        return op.emit(operator, [padded], attributes | {"ceil_mode": None})[0]

    if operator != "AveragePool" or attributes["count_include_pad"]:
        return pooled(x)
    return pooled(x) / pooled(shapes.full(op, shapes.vector(op, 1, 1, shapes.shape(op, x, 2)), 1, x.dtype))


def _without_empty_windows(
    op: Builder, x: Tensor, operator: str, window: Window, attributes: dict[str, Any], outputs: int
) -> Sequence[Tensor] | None:
    """Rounding up adds no window that starts past the input, but before opset 22 shape inference counts it."""
    pads, count, ends = list(window.pads), len(window.kernel), dict[int, int]()
    for i, (size, span, stride) in enumerate(zip(x.dims[2:], window.spans, window.strides, strict=True)):
        if isinstance(size, int):
            last_start = -((span - size - pads[i] - pads[count + i]) // stride) * stride - pads[i]
            if last_start >= size:
                end = last_start - stride + span
                pads[count + i] = max(end - size, 0)
                ends |= {2 + i: end} if end < size else {}
    if pads == window.pads and not ends:
        return None

    def trimmed(image: Tensor) -> Tensor:
        return op.Slice(image, [0] * len(ends), list(ends.values()), list(ends)) if ends else image

    y, *winners = op.emit(operator, [trimmed(x)], attributes | {"pads": pads}, outputs)
    if winners and ends:  # they count the elements of the whole input
        places = shapes.reshape_like(op, shapes.positions(op, shapes.volume(op, x)), x)
        winners = [op.Gather(op.Reshape(trimmed(places), [-1]), winners[0])]
    return y, *winners


@gradient("GlobalMaxPool")
def global_max_pool(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    planes = op.Reshape(x, [0, 0, -1])
    winners = op.ArgMax(planes, axis=2)  # the first of a tie takes all, as in MaxPool
    dx = op.ScatterElements(shapes.zeros_like(op, planes), winners, op.Reshape(dy, [0, 0, 1]), axis=2)
    return shapes.reshape_like(op, dx, x)


@gradient("MaxPool")
def max_pool(op: Builder, dy: Tensor, y: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    _, winners = op.emit("MaxPool", [x], attributes | {"storage_order": None}, outputs=2)
    dx = scatter_sum(op, op.Reshape(dy, [-1]), op.Reshape(winners, [-1]), shapes.volume(op, x), 0)
    return shapes.reshape_like(op, dx, x)


@gradient("MaxUnpool")
def max_unpool(op: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *_: Tensor, **__: Any) -> Tensor:
    return op.Gather(op.Reshape(dy, [-1]), indices)


@gradient("AveragePool")
def average_pool(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, count_include_pad: int, ceil_mode: int, **attributes: Any
) -> Tensor:
    window, before, after = _geometry(op, x, **attributes)
    unpadded = all(pads.constant is not None and not pads.constant.any() for pads in (before, after))
    if not ceil_mode and (count_include_pad or unpadded):
        return _spread_evenly(op, dy / math.prod(window.kernel), x, window, before)
    for i, axis in enumerate(window.axes):
        first, last, length = op.Gather(before, [i]), op.Gather(after, [i]), shapes.size(op, x, axis)
        starts = shapes.positions(op, shapes.size(op, y, axis)) * window.strides[i] - first
        taps = op.Unsqueeze(starts, [1]) + np.arange(window.kernel[i]) * window.dilations[i]
        counted = taps < length + last if count_include_pad else (taps >= 0) & (taps < length)
        counts = op.Max(op.ReduceSum(op.cast(counted, dy.dtype), [1], keepdims=0), 1)
        dy = dy / shapes.along(op, counts, axis, x.rank)
    return _spread_evenly(op, dy, x, window, before)


@gradient("LpPool")
def lp_pool(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    window, before, _ = _geometry(op, x, **attributes)
    return _spread_evenly(op, _over_power(op, dy, y, p - 1), x, window, before) * _signed_power(op, x, p - 1)


@gradient("GlobalLpPool")
def global_lp_pool(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, p: int) -> Tensor:
    return _over_power(op, dy, y, p - 1) * _signed_power(op, x, p - 1)


def _signed_power(op: Builder, x: Tensor, exponent: int) -> Tensor:
    return x if exponent == 1 else op.Sign(x) * op.Pow(op.Abs(x), op.constant(exponent, x.dtype))


def _over_power(op: Builder, dy: Tensor, norm: Tensor, exponent: int) -> Tensor:
    return op.Where(op.Equal(norm, 0), 0, dy / _signed_power(op, norm, exponent))


def _geometry(
    op: Builder, x: Tensor, *, kernel_shape: list[int], auto_pad: str, **attributes: Any
) -> tuple[Window, Tensor, Tensor]:
    """The window, and the padding before and after each axis."""
    window = Window.of(kernel_shape, **attributes)
    pads = same_padding(op, x, window, auto_pad) if auto_pad.startswith("SAME") else op.constant(window.pads)
    count = len(window.kernel)
    return window, op.Slice(pads, [0], [count]), op.Slice(pads, [count], [2 * count])


def _spread_evenly(op: Builder, dy: Tensor, x: Tensor, window: Window, before: Tensor) -> Tensor:
    """Adds each element of `dy` to every element of its window."""
    planes = shapes.reshape(op, dy, shapes.volume(op, dy, 0, 2), 1, shapes.shape(op, dy, 2))
    ones = shapes.full(op, op.constant([1, 1, *window.kernel]), 1, dy.dtype)
    return shapes.reshape_like(op, spread(op, planes, ones, x, window, before, 1), x)
