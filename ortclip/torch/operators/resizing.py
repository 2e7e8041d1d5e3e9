"""Interpolation. At some sizes, ONNX's Resize picks other pixels than PyTorch, or makes another number of them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ortclip.torch.operators.formulas import Untranslatable, formula

aten = torch.ops.aten

NEAREST = (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
CENTRED = (aten._upsample_nearest_exact1d.vec, aten._upsample_nearest_exact2d.vec, aten._upsample_nearest_exact3d.vec)
_LINEAR = aten.upsample_linear1d.vec
BLENDING = (_LINEAR, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec, aten.upsample_trilinear3d.vec)
_POWERS_OF_TWO = [2**n for n in range(7)]


def _scaled(x: Tensor, scales: Sequence[float], shortcuts: Sequence[int]) -> list[Any]:
    """The new sizes. Some of PyTorch's kernels ignore a scale whose result rounds to one of the `shortcuts`."""
    sizes = []
    for old, scale in zip(x.shape[2:], scales, strict=True):
        sizes.append(new := old * int(scale) if scale == int(scale) else math.trunc(old * scale))
        if any(factor < scale < factor + 1 and new == factor * old for factor in shortcuts):
            raise Untranslatable("at this size, PyTorch's own kernels differ on where its samples are")
    return sizes


@formula(*NEAREST, *CENTRED, takes_operator=True)
def _nearest(operator: Any, x: Tensor, size: Any, scales: Any) -> Any:
    """PyTorch multiplies by a rounded ratio where ONNX divides. Only for a power of two is that the same."""
    offset = 0.5 if operator in CENTRED else 0.0
    axes = list(zip(x.shape[2:], size or _scaled(x, scales, (1, 2)), strict=True))
    if not offset and all(any(statically_known_true(new == n * old) for n in _POWERS_OF_TWO) for old, new in axes):
        return NotImplemented
    number = functools.partial(x.new_full, (), dtype=torch.float32)
    for axis, (old, new) in reversed(list(enumerate(axes))):  # the last is dearest to gather, so while it is small
        ratio = number(1 / scales[axis]) if scales else number(old) / number(new)
        places = (torch.arange(new, device=x.device).float() + offset) * ratio
        x = x.index_select(2 + axis, places.long().clamp_max(old - 1))
    return x


@formula(*BLENDING, takes_operator=True)
def _blended(operator: Any, x: Tensor, size: Any, align_corners: bool, scales: Any) -> Any:
    """Resize works out its size from a float32 scale. For any other, the operator's own parts take over."""
    _require_floats(x)
    if scales and not align_corners:
        _scaled(x, scales, (1,))
    if operator is not _LINEAR and all(float(np.float32(scale)) == scale for scale in scales or ()):
        return NotImplemented
    return operator(x, size, align_corners, scales)


def _require_floats(x: Tensor) -> None:
    if not x.is_floating_point():
        raise Untranslatable("ONNX rounds the bytes of an image differently")


@formula(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def antialiased(x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Any:
    rounded = any(scale and old * scale != new for scale, old, new in zip(scales, x.shape[2:], size, strict=False))
    if align_corners or rounded:
        raise Untranslatable("ONNX places its samples differently, with aligned corners or a scale that rounds")
    _require_floats(x)
    return NotImplemented
