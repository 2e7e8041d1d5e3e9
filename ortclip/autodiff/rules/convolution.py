"""Convolutions in any number of dimensions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor, Unsupported


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @classmethod
    def of(cls, kernel: Any, strides: Any = None, dilations: Any = None, pads: Any = None, **_: Any) -> "Window":
        if not all(isinstance(size, int) for size in kernel):
            raise Unsupported("the size of its kernel is not fixed")
        ones = [1] * len(kernel)
        return cls(list(kernel), list(strides or ones), list(dilations or ones), list(pads or [0] * 2 * len(kernel)))

    @property
    def spans(self) -> list[int]:
        return [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    @property
    def attributes(self) -> dict[str, list[int]]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations, "pads": self.pads}


def same_padding(op: Builder, x: Tensor, window: Window, auto_pad: str) -> Tensor:
    """The pads that `auto_pad` stands for."""
    sizes = shapes.shape(op, x, 2)
    steps = (sizes + [stride - 1 for stride in window.strides]) / window.strides
    needed = (steps - 1) * window.strides + window.spans - sizes
    needed = op.Where(needed < 0, 0, needed)
    halves = [needed / 2, needed - needed / 2]
    return shapes.vector(op, *(halves if auto_pad == "SAME_UPPER" else halves[::-1]))


def spread(op: Builder, dy: Tensor, kernel: Tensor, x: Tensor, window: Window, before: Tensor, group: int) -> Tensor:
    """The transpose of sliding `kernel` over `x`: it spreads each element of `dy` back over its window.

    `before` is the padding at the start of each axis.
    """
    covered = (shapes.shape(op, dy, 2) - 1) * window.strides + window.spans
    missing = shapes.shape(op, x, 2) + before - covered  # what the last window left over, or minus the padding it read
    if missing.constant is not None and before.constant is not None and all(missing.constant < window.strides):
        after = missing.integers()
        pads = {
            "pads": [*before.integers(), *(max(-m, 0) for m in after)],
            "output_padding": [max(m, 0) for m in after],
        }
        return op.ConvTranspose(dy, kernel, group=group, **window.attributes | pads)
    whole = op.ConvTranspose(dy, kernel, group=group, **window.attributes | {"pads": None})
    padded = shapes.pad(op, whole, shapes.vector(op, [0] * len(window.kernel), op.Max(missing, 0)), window.axes)
    return op.Slice(padded, before, shapes.shape(op, x, 2) + before, window.axes)


def conv_weight_grad(op: Builder, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    """Correlates `x` with `dy`: a convolution in which batch and channels swap roles, as do stride and dilation."""
    spatial = shapes.shape(op, x, 2)
    if group == 1:
        by_channel = shapes.swap_axes(op, x, 0, 1)
    else:
        channels = shapes.size(op, x, 1) / group
        grouped = op.Reshape(x, shapes.vector(op, -1, group, channels, spatial))
        by_channel = op.Reshape(shapes.swap_axes(op, grouped, 0, 2), shapes.vector(op, channels, -1, spatial))
    swapped = {"strides": window.dilations, "dilations": window.strides, "pads": window.pads}
    taps = op.Conv(by_channel, shapes.swap_axes(op, dy, 0, 1), group=group, **swapped)
    return shapes.swap_axes(op, op.Slice(taps, [0] * len(window.kernel), window.kernel, window.axes), 0, 1)


@lowering("Conv")
def conv_with_explicit_pads(
    op: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, auto_pad: str, **attributes: Any
) -> Tensor | None:
    if not auto_pad.startswith("SAME"):
        return None
    window = Window.of(w.dims[2:], **attributes)
    pads = same_padding(op, x, window, auto_pad)
    if pads.constant is None:
        return op.Conv(shapes.pad(op, x, pads, window.axes), w, bias, **attributes)
    return op.Conv(x, w, bias, **attributes | {"pads": pads.integers()})


@gradient("Conv")
def conv(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    window = Window.of(w.dims[2:], **attributes)
    dx = spread(op, dy, w, x, window, op.constant(window.pads[: x.rank - 2]), group)
    return dx, conv_weight_grad(op, x, dy, window, group), shapes.total(op, dy, [0, *window.axes])


@lowering("ConvTranspose")
def conv_transpose_with_explicit_pads(
    op: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, auto_pad: str, **attributes: Any
) -> Tensor | None:
    if not auto_pad.startswith("SAME") or attributes["output_shape"]:
        return None
    window = Window.of(w.dims[2:], **attributes)
    cut = np.maximum(np.add(window.spans, attributes["output_padding"] or 0) - window.strides, 0)
    halves = [cut // 2, cut - cut // 2]
    pads = np.concatenate(halves if auto_pad == "SAME_UPPER" else halves[::-1])
    return op.ConvTranspose(x, w, bias, **attributes | {"pads": pads.tolist()})


@gradient("ConvTranspose")
def conv_transpose(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_shape: list[int] | None,
    output_padding: list[int] | None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    window, count = Window.of(w.dims[2:], **attributes), x.rank - 2
    extra = list(output_padding or [0] * count)
    if output_shape:
        cut = (shapes.shape(op, x, 2) - 1) * window.strides + window.spans + extra - list(output_shape[-count:])
        before = op.Max(cut, 0) / 2 if auto_pad == "SAME_UPPER" else (op.Max(cut, 0) + 1) / 2
        pads = shapes.vector(op, before, cut - before - extra)
    else:
        pads = op.constant(window.pads) - ([0] * count + extra)
    # With these pads, `dy` is just what the kernel covers, and the operator is the transpose of a convolution.
    if pads.constant is not None and pads.constant.min() >= 0:
        whole, window = dy, replace(window, pads=pads.integers())
    else:
        whole, window = shapes.pad(op, dy, pads, window.axes), replace(window, pads=[0] * 2 * count)
    dx = op.Conv(whole, w, group=group, **window.attributes)
    return dx, conv_weight_grad(op, whole, x, window, group), shapes.total(op, dy, [0, *window.axes])


@lowering("CausalConvWithState")
def causal_conv(
    op: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Tensor, ...]:
    history = Window.of(w.dims[2:], dilations=[dilation]).spans[0] - 1
    whole = shapes.pad(op, x, [history, 0], [2]) if past is None else op.Concat(past, x, axis=2)
    if not isinstance(channels := w.dims[0], int):
        raise Unsupported("the number of its channels is not fixed")
    y, length = op.Conv(whole, w, bias, group=channels, dilations=[dilation]), shapes.size(op, x, 2)
    return y if activation == "none" else y * op.Sigmoid(y), op.Slice(whole, length, length + history, [2])


@gradient("Col2Im")
def fold(op: Builder, dy: Tensor, y: Tensor, x: Tensor, image: Tensor, block: Tensor, **attributes: Any) -> Tensor:
    window = Window.of(block.integers(), **attributes)
    patches = shapes.pad(op, dy, window.pads, window.axes)
    for i, axis in reversed(list(enumerate(window.axes))):  # each axis becomes two: within the block, and of blocks
        starts = op.Range(0, op.Squeeze(shapes.size(op, patches, axis)) - window.spans[i] + 1, window.strides[i])
        taps = starts + np.arange(window.kernel[i])[:, None] * window.dilations[i]
        patches = op.Gather(patches, taps, axis=axis)
    order = [0, 1, *range(2, patches.rank, 2), *range(3, patches.rank, 2)]
    return shapes.reshape_like(op, shapes.transpose(op, patches, order), x)
