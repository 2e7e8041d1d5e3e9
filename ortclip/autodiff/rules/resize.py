"""Resize.

It is linear and acts on each axis by itself, so resizing an identity matrix gives the weights of one axis.
The gradient therefore follows the runtime's own kernel in every mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient
from ortclip.autodiff.rules.indexing import scatter_rows
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT, INT64, Tensor, Unsupported

# With these, nearest-neighbour enlargement by a whole factor repeats each element that often.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}
_WIDEST_KERNEL = 4


@gradient("Resize", settings=(1, 2))
def resize(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: list[int] | None,
    **attributes: Any,
) -> Tensor:
    resized = [axis % x.rank for axis in axes or range(x.rank)]
    transformation = attributes["coordinate_transformation_mode"]
    roi = roi if transformation == "tf_crop_and_resize" else None
    scales = scales if sizes is None or sizes.known_dims == (0,) else None
    repeats = attributes["mode"] == "nearest" and (transformation, attributes["nearest_mode"]) in _REPEATING
    attributes["extrapolation_value"] = 0.0
    for i, axis in enumerate(resized):
        bounds = None if roi is None else op.Gather(roi, [i, i + len(resized)])
        scale = None if scales is None else op.Gather(scales, [i])
        if scales is None and sizes is not None and attributes["keep_aspect_ratio_policy"] != "stretch":
            if roi is not None:
                raise Unsupported("it both crops and keeps the aspect ratio")
            dy = _mix(op, dy, _weights_keeping_aspect(op, x, sizes, resized, i, attributes), axis)
            continue
        factor = _whole_factor(x, y, axis, scale)
        if factor == 1 and (bounds is None or (bounds.constant is not None and bounds.constant.tolist() == [0, 1])):
            continue
        if factor and repeats:
            runs = (shapes.shape(op, dy, 0, axis), shapes.size(op, x, axis), factor, shapes.shape(op, dy, axis + 1))
            dy = shapes.total(op, shapes.reshape(op, dy, *runs), [axis + 1])
            continue
        probe = partial(_resized_rows, op, x=x, y=y, axis=axis, bounds=bounds, scale=scale, attributes=attributes)
        length = shapes.size(op, x, axis)
        if x.rank == 3 and axis == 2 and not attributes["antialias"]:
            dy = _scatter_along_signal(op, dy, probe, length)
        else:
            dy = _mix(op, dy, probe(op.cast(shapes.identity(op, length), FLOAT)), axis)
    return dy


def _whole_factor(x: Tensor, y: Tensor, axis: int, scale: Tensor | None) -> int | None:
    before, after = x.dims[axis], y.dims[axis]
    if scale is not None:
        return int(scale.constant.item()) if scale.constant is not None and scale.constant.item() % 1 == 0 else None
    if isinstance(before, int) and isinstance(after, int) and before and after % before == 0:
        return after // before
    return 1 if before == after else None


def _resized_rows(
    op: Builder,
    rows: Tensor,
    *,
    x: Tensor,
    y: Tensor,
    axis: int,
    bounds: Tensor | None,
    scale: Tensor | None,
    attributes: dict[str, Any],
) -> Tensor:
    """Resizes each row of a matrix just as the node resizes one axis of `x`."""
    probe, length = op.Unsqueeze(rows, [0, 2]), shapes.size(op, rows, 0)  # an image one pixel high, a channel a row
    # The runtime merely copies when the whole shape stays, so the probe's shape must change just when that of x does.
    height = 2 - op.ReduceMin(op.cast(op.Equal(shapes.shape(op, x), shapes.shape(op, y)), INT64))
    roi = None
    if bounds is not None:
        start, end = shapes.split(op, op.cast(bounds, FLOAT), 2, 0)
        roi = op.Concat([0.0] * 3, start, [1.0] * 3, end, axis=0)
    if scale is None:
        image = op.Resize(
            probe, roi, None, shapes.vector(op, 1, length, height, shapes.size(op, y, axis)), **attributes
        )
    else:
        image = op.Resize(probe, roi, op.Concat([1.0, 1.0], op.cast(height, FLOAT), scale, axis=0), **attributes)
    return op.Gather(op.Squeeze(image, [0]), 0, axis=1)


def _weights_keeping_aspect(
    op: Builder, x: Tensor, sizes: Tensor, resized: list[int], i: int, attributes: dict[str, Any]
) -> Tensor:
    """One axis's weights, where the scale depends on all resized axes. So the probe has them all."""
    others = [2 + j for j in range(len(resized)) if j != i]
    length = shapes.size(op, x, resized[i])
    full = shapes.vector(op, 1, length, *(shapes.size(op, x, axis) for axis in resized))
    probe = op.Expand(op.Unsqueeze(op.cast(shapes.identity(op, length), FLOAT), [0, *others]), full)
    image = op.Resize(probe, None, None, sizes, axes=list(range(2, 2 + len(resized))), **attributes)
    return op.ReduceMean(image, [0, *others], keepdims=0)


def _scatter_along_signal(op: Builder, dy: Tensor, probe: Callable[[Tensor], Tensor], length: Tensor) -> Tensor:
    """A signal is too long for an identity matrix, so the probes are combs with teeth a kernel's width apart.

    Each result reads one tooth of each comb. Plain teeth tell its weight, and numbered teeth tell which it was.
    """
    positions, offsets = shapes.positions(op, length), np.arange(_WIDEST_KERNEL)[:, None]
    combs = op.cast(op.Equal(op.Mod(positions, _WIDEST_KERNEL), offsets), FLOAT)
    weights, numbered = probe(combs), probe(combs * op.cast(positions / _WIDEST_KERNEL, FLOAT))
    teeth = op.cast(op.Round(op.Where(op.Equal(weights, 0), 0, numbered / weights)), INT64)
    sources = op.Max(op.Min(teeth * _WIDEST_KERNEL + offsets, length - 1), 0)
    terms = op.Reshape(op.Unsqueeze(dy, [2]) * op.cast(weights, dy.dtype), [0, 0, -1])
    return scatter_rows(op, terms, sources, length, 2)


def _mix(op: Builder, dy: Tensor, weights: Tensor, axis: int) -> Tensor:
    """`weights` says how much of each element of the input (rows) goes into each of the result (columns)."""
    weights = op.cast(weights, dy.dtype)
    if axis == dy.rank - 1:
        return op.MatMul(dy, op.Transpose(weights))
    columns = shapes.reshape(op, dy, shapes.shape(op, dy, 0, axis + 1), shapes.volume(op, dy, axis + 1))
    sizes = (shapes.shape(op, dy, 0, axis), shapes.size(op, weights, 0), shapes.shape(op, dy, axis + 1))
    return shapes.reshape(op, op.MatMul(weights, columns), *sizes)
