"""Fourier transforms. A last axis of size 2 holds complex numbers, and one of size 1 real numbers."""

from ortclip.autodiff.registry import gradient
from ortclip.autodiff.reverse_mode import through
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor


def _with_length(op: Builder, x: Tensor, length: Tensor, axis: int) -> Tensor:
    """Cuts or pads with zeros."""
    return shapes.pad(op, x, shapes.vector(op, 0, length - shapes.size(op, x, axis)), [axis])


@gradient("DFT")
def fourier(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    axis = (-2 if along is None else along.integers()[0]) % x.rank
    if onesided and not inverse:
        count = shapes.size(op, x, axis) if length is None else op.Reshape(op.cast(length, INT64), [1])
        dy = _with_length(op, dy, count, axis)
    count = shapes.size(op, dy, axis)
    if not inverse:
        dx = op.DFT(dy, None, axis, inverse=1) * op.cast(count, dy.dtype)
    else:
        dx = op.DFT(dy, None, axis, onesided=onesided) / op.cast(count, dy.dtype)
    if inverse and onesided:  # each frequency also stood for its mirror image, unless it is its own
        frequencies = shapes.positions(op, shapes.size(op, dx, axis))
        mirrored = (frequencies > 0) & (2 * frequencies < count)
        dx *= shapes.along(op, 1 + op.cast(mirrored, dy.dtype), axis, x.rank)
    return op.Slice(_with_length(op, dx, shapes.size(op, x, axis), axis), [0], shapes.size(op, x, -1), [-1])


@gradient("STFT")
def short_time_fourier(
    op: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    hop: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> tuple[Tensor | None, ...]:
    given = length if window is None else shapes.shape(op, window)
    width = shapes.size(op, x, 1) if given is None else op.Reshape(op.cast(given, INT64), [1])
    starts = shapes.positions(op, shapes.size(op, y, 1)) * op.cast(hop, INT64)
    taps = op.Unsqueeze(starts, [1]) + shapes.positions(op, width)

    def spectra(x: Tensor, window: Tensor | None) -> Tensor:
        frames = op.Gather(op.Unsqueeze(x, [2]) if x.rank == 2 else x, taps, axis=1)
        return op.DFT(frames if window is None else frames * op.Unsqueeze(window, [1]), None, 2, onesided=onesided)

    dx, d_window = through(op, dy, spectra, x, window)
    return dx, None, d_window
