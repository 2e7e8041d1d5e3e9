"""Operators that read an image at computed places.

Their nodes stay. Their gradients are those of the same computation written with gathers.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.reverse_mode import through
from ortclip.autodiff.rules.convolution import Window
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor, Unsupported


class _Tap(NamedTuple):
    """For every sample, one position along an axis and its weight."""

    position: Tensor
    weight: Tensor


def _taps(op: Builder, at: Tensor, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(op.cast(op.Round(at), INT64), op.constant(1, at.dtype))]
    floor = op.Floor(at)
    index, t = op.cast(floor, INT64), at - floor
    if mode == "linear":
        return [_Tap(index, 1 - t), _Tap(index + 1, t)]
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]  # Keys' cubic, with a = -0.75
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (1 + t, 2 - t)]
    return [_Tap(index + offset, weight) for offset, weight in enumerate((far[0], *near, far[1]), -1)]


def _inside(op: Builder, tap: _Tap, length: Tensor, padding: str, align_corners: int = 0) -> _Tap:
    """Moves a tap that lies outside the image to where its value comes from."""
    index, weight = tap
    if padding == "reflection":
        mirror = 2 * length - (2 if align_corners else 1)
        index = op.Mod(index, op.Max(mirror, 1) if align_corners else 2 * length)
        index = op.Min(index, mirror - index)
    clamped = op.Max(op.Min(index, length - 1), 0)
    return _Tap(clamped, weight * op.cast(op.Equal(clamped, index), weight.dtype) if padding == "zeros" else weight)


def _read(op: Builder, x: Tensor, index: Tensor) -> Tensor:
    """Takes from [batch, channels, ...] at the flat positions [batch, 1, ...], for every channel."""
    planes, samples = op.Reshape(x, [0, 0, -1]), shapes.volume(op, index, 2)
    flat = shapes.reshape(op, index, shapes.shape(op, index, 0, 2), samples)
    values = op.GatherElements(planes, op.Expand(flat, shapes.vector(op, shapes.shape(op, x, 0, 2), 1)), axis=2)
    return shapes.reshape(op, values, shapes.shape(op, x, 0, 2), shapes.shape(op, index, 2))


def _corners(op: Builder, x: Tensor, taps: Sequence[Sequence[_Tap]]) -> list[Tensor]:
    """The weighted terms of an interpolation, given the taps along each spatial axis."""
    terms = []
    for corner in itertools.product(*taps):
        index = corner[0].position
        for axis, tap in enumerate(corner[1:], 3):
            index = index * shapes.size(op, x, axis) + tap.position
        terms.append(_read(op, x, index) * reduce(op.Mul, (tap.weight for tap in corner)))
    return terms


def _folded(op: Builder, at: Tensor, size: Tensor, padding: str, align_corners: int) -> Tensor:
    """The place in the image that has the same value. Moving the taps alone would give other slopes on the pixels."""
    if padding == "reflection":
        low, span = (0.0, op.Max(size - 1, 1)) if align_corners else (-0.5, size)
        away = op.Abs(at - low)
        flips = op.Floor(away / span)
        rest = away - flips * span
        at = low + op.Where(flips > 2 * op.Floor(flips / 2), span - rest, rest)
    return op.Where(at <= 0, 0, op.Where(at >= size - 1, size - 1, at))  # as in PyTorch, the border has no slope


@gradient("GridSample")
def grid_sample(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> list[Tensor | None]:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        taps = []
        for axis in range(2, x.rank):
            length = shapes.size(op, x, axis)
            unit = (op.cast(op.Unsqueeze(op.Gather(grid, x.rank - 1 - axis, axis=-1), [1]), x.dtype) + 1) / 2
            size = op.cast(length, x.dtype)
            at = unit * (size - 1) if align_corners else unit * size - 0.5
            padding = padding_mode
            if mode == "linear" and padding != "zeros":
                at, padding = _folded(op, at, size, padding, align_corners), "border"
            taps.append([_inside(op, tap, length, padding, align_corners) for tap in _taps(op, at, mode)])
        return reduce(op.Add, _corners(op, x, taps))

    return through(op, dy, sample, x, grid)


@lowering("AffineGrid")
def affine_grid(op: Builder, theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    if not isinstance(rank := size.dims[0], int):
        raise Unsupported("the length of its size is not fixed")
    spatial = op.Slice(size, [2], [rank])
    coordinates = [op.constant(1, theta.dtype)]
    for axis in range(rank - 2):
        length = op.Gather(spatial, [axis])
        steps, count = op.cast(shapes.positions(op, length), theta.dtype), op.cast(length, theta.dtype)
        at = 2 * steps / op.Max(count - 1, 1) - 1 if align_corners else (2 * steps + 1) / count - 1
        coordinates.insert(0, shapes.along(op, at, axis, rank - 2))
    points = op.Concat(*(op.Reshape(op.Expand(at, spatial), [-1, 1]) for at in coordinates), axis=1)
    return shapes.reshape(
        op, op.MatMul(points, shapes.swap_axes(op, theta)), shapes.size(op, theta, 0), spatial, rank - 2
    )


@gradient("DeformConv")
def deformable_conv(
    op: Builder, dy: Tensor, y: Tensor, *inputs: Tensor | None, group: int, offset_group: int, **attributes: Any
) -> list[Tensor | None]:
    def convolve(
        x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        window, places = Window.of(w.dims[2:], **attributes), shapes.shape(op, offsets, 2)
        count, width, batch = x.rank - 2, math.prod(window.kernel), shapes.size(op, x, 0)
        images = op.Reshape(x, shapes.vector(op, batch * offset_group, -1, shapes.shape(op, x, 2)))
        shifts = shapes.reshape(op, offsets, batch * offset_group, 1, width, count, places)
        taps = []
        for i, in_kernel in enumerate(np.indices(window.kernel).reshape(count, width, *[1] * count)):
            starts = shapes.positions(op, shapes.size(op, offsets, 2 + i)) * window.strides[i] - window.pads[i]
            regular = shapes.along(op, starts, i, count) + in_kernel * window.dilations[i]
            at = op.cast(regular, x.dtype) + op.Gather(shifts, i, axis=3)
            taps.append([_inside(op, tap, shapes.size(op, x, 2 + i), "zeros") for tap in _taps(op, at, "linear")])
        patches = reduce(op.Add, _corners(op, images, taps))
        if mask is not None:
            patches *= shapes.reshape(op, mask, batch * offset_group, 1, width, places)
        columns = op.Reshape(patches, shapes.vector(op, batch, group, -1, shapes.volume(op, offsets, 2)))
        kernels = op.Reshape(w, shapes.vector(op, group, -1, shapes.volume(op, w, 1)))
        result = shapes.reshape(op, op.MatMul(kernels, columns), batch, shapes.size(op, w, 0), places)
        return result if bias is None else result + shapes.along(op, bias, 1, x.rank)

    return through(op, dy, convolve, *inputs)


# Regions are sampled into [1, channels, region, bin row, bin column, row in the bin, column in the bin].
_REGION_RANK = 7


def _per_region(op: Builder, x: Tensor) -> Tensor:
    return op.Reshape(x, [1, 1, -1, 1, 1, 1, 1])


def _counting(op: Builder, count: Tensor, axis: int, like: Tensor) -> Tensor:
    return shapes.along(op, op.cast(shapes.positions(op, count), like.dtype), axis, _REGION_RANK)


def _most(op: Builder, counts: Tensor) -> Tensor:
    return op.cast(op.ReduceMax(op.Concat(op.Reshape(counts, [-1]), [1], axis=0)), INT64)


def _as_one_volume(op: Builder, x: Tensor) -> Tensor:
    """Makes the batch a spatial axis, so that every region can read its own image."""
    return op.Unsqueeze(shapes.swap_axes(op, x, 0, 1), [0])


def _by_region(op: Builder, bins: Tensor) -> Tensor:
    return shapes.swap_axes(op, op.Squeeze(bins, [0]), 0, 1)


@gradient("RoiAlign", settings=(1,))  # as in torchvision, the boxes get no gradient
def roi_align(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> list[Tensor | None]:
    half_pixel = coordinate_transformation_mode == "half_pixel"
    edges = [_per_region(op, edge * spatial_scale - 0.5 * half_pixel) for edge in shapes.split(op, boxes, 4, 1)]
    taps, counts, used = [[_Tap(_per_region(op, images), op.constant(1, x.dtype))]], [], []
    for i, bins in enumerate((output_height, output_width)):
        start, extent, length = edges[1 - i], edges[3 - i] - edges[1 - i], shapes.size(op, x, 2 + i)
        bin_size, size = (extent if half_pixel else op.Max(extent, 1)) / bins, op.cast(length, x.dtype)
        count = op.constant(sampling_ratio, x.dtype) if sampling_ratio > 0 else op.Ceil(bin_size)
        samples = _counting(op, _most(op, count), 5 + i, x)
        counts.append(op.Max(count, 1))
        used.append(samples < count)
        at = start + bin_size * (_counting(op, op.constant([bins]), 3 + i, x) + (samples + 0.5) / counts[i])
        counted = op.cast(used[i] & (at >= -1) & (at <= size), x.dtype)
        linear = _taps(op, op.Min(op.Max(at, 0), size - 1), "linear")
        taps.append([_inside(op, _Tap(index, weight * counted), length, "border") for index, weight in linear])

    def pool(x: Tensor) -> Tensor:
        terms = _corners(op, _as_one_volume(op, x), taps)
        if mode == "avg":
            return _by_region(op, op.ReduceSum(reduce(op.Add, terms) / (counts[0] * counts[1]), [5, 6], keepdims=0))
        return _by_region(op, op.ReduceMax(op.Where(used[0] & used[1], op.Max(*terms), -math.inf), [5, 6], keepdims=0))

    return through(op, dy, pool, x)


@gradient("MaxRoiPool", settings=(1,))
def max_roi_pool(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, boxes: Tensor, *, pooled_shape: list[int], spatial_scale: float
) -> list[Tensor | None]:
    images, *edges = (_per_region(op, column) for column in shapes.split(op, boxes, 5, 1))
    edges = [op.Sign(edge) * op.Floor(op.Abs(edge * spatial_scale) + 0.5) for edge in edges]
    taps = [[_Tap(op.cast(images, INT64), op.constant(1, x.dtype))]]
    for i, bins in enumerate(pooled_shape):
        length = shapes.size(op, x, 2 + i)
        bin_size = op.Max(edges[3 - i] - edges[1 - i] + 1, 1) / bins
        numbers = _counting(op, op.constant([bins]), 3 + i, x)
        first = op.Max(op.Floor(numbers * bin_size) + edges[1 - i], 0)
        end = op.Min(op.Ceil((numbers + 1) * bin_size) + edges[1 - i], op.cast(length, x.dtype))
        at = op.Min(first + _counting(op, _most(op, end - first), 5 + i, x), end - 1)  # short bins repeat their last
        taps.append([_inside(op, _Tap(op.cast(at, INT64), op.cast(end > first, x.dtype)), length, "border")])

    def pool(x: Tensor) -> Tensor:
        return _by_region(op, op.ReduceMax(_corners(op, _as_one_volume(op, x), taps)[0], [5, 6], keepdims=0))

    return through(op, dy, pool, x)
