"""Operators that move elements without changing them."""

from itertools import accumulate
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor, Unsupported


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *_: Tensor, **__: Any) -> Tensor:
    return shapes.reshape_like(op, dy, x)


@gradient("Transpose")
def transpose(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, perm: list[int] | None) -> Tensor:
    return op.Transpose(dy, perm=None if perm is None else np.argsort(perm).tolist())


@gradient("Expand", broadcasts=True)
def expand(op: Builder, dy: Tensor, y: Tensor, x: Tensor, shape: Tensor) -> Tensor:
    return dy


@gradient("Concat")
def concat(op: Builder, dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> list[Tensor]:
    edges = [op.constant([0]), *accumulate(shapes.size(op, part, axis) for part in parts)]
    return [op.Slice(dy, edges[i], edges[i + 1], [axis]) for i in range(len(parts))]


@gradient("Split", several_outputs=True)
def split(
    op: Builder, dys: tuple[Tensor | None, ...], ys: tuple[Tensor, ...], *_: Tensor, axis: int, num_outputs: int | None
) -> Tensor:
    return op.Concat(
        *(shapes.zeros_like(op, y) if dy is None else dy for dy, y in zip(dys, ys, strict=True)), axis=axis
    )


@lowering("SequenceAt")
def sequence_at(op: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    """PyTorch's exporter writes `split` and `chunk` this way."""
    source = sequence.producer
    if source is None or source.operator != "SplitToSequence" or source.inputs[0] is None:
        raise Unsupported("its sequence does not come straight from SplitToSequence")
    x, lengths = source.inputs[0], (*source.inputs, None)[1]
    axis, [index] = source.attributes.get("axis", 0), position.integers()
    if lengths is None:
        return op.Gather(x, [index] if source.attributes.get("keepdims", 1) else index, axis=axis)
    if lengths.rank == 1:
        return op.emit("Split", [x, lengths], {"axis": axis}, (lengths.static_dims or (0,))[0])[index]
    length = op.Reshape(op.cast(lengths, position.dtype), [1])
    start = length * (index if index >= 0 else (shapes.size(op, x, axis) + length - 1) / length + index)
    return op.Slice(x, start, start + length, [axis])
