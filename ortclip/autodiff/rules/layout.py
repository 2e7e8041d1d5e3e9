"""Operators that move elements without changing them."""

from itertools import accumulate
from typing import Any

import numpy as np

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *_: Tensor, **__: Any) -> Tensor:
    return shapes.reshape_like(op, dy, x)


@gradient("Transpose")
def transpose(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, perm: list[int] | None) -> Tensor:
    return op.Transpose(dy, perm=None if perm is None else np.argsort(perm).tolist())


@gradient("Expand", broadcasts=True)
def expand(op: Builder, dy: Tensor, y: Tensor, x: Tensor, shape: Tensor) -> Tensor:
    return dy


@gradient("Tile")
def tile(op: Builder, dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    sizes: list[Tensor] = []
    copies = []
    for axis in range(x.rank):
        count = op.Gather(repeats, [axis])
        if count.constant is None or count.constant.item() != 1:
            copies.append(len(sizes))
            sizes.append(count)
        sizes.append(shapes.size(op, x, axis))
    return shapes.total(op, shapes.reshape(op, dy, *sizes), copies)


@gradient("Trilu")
def triangle(op: Builder, dy: Tensor, y: Tensor, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    return op.Trilu(dy, k, upper=upper)


@gradient("ReverseSequence")
def reverse_sequence(op: Builder, dy: Tensor, y: Tensor, x: Tensor, lengths: Tensor, **axes: int) -> Tensor:
    return op.ReverseSequence(dy, lengths, **axes)


@gradient("DepthToSpace")
def depth_to_space(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str) -> Tensor:
    height, width = shapes.size(op, x, 2), shapes.size(op, x, 3)
    blocks = shapes.reshape(op, dy, shapes.shape(op, dy, 0, 2), height, blocksize, width, blocksize)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return shapes.reshape_like(op, op.Transpose(blocks, perm=order), x)


@gradient("SpaceToDepth")
def space_to_depth(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return op.DepthToSpace(dy, blocksize=blocksize, mode=mode)


@lowering("Concat")
def concat_without_empty_parts(op: Builder, *parts: Tensor, axis: int) -> Tensor | None:
    """Drops parts such as a decoder's empty cache. The keys are then known to be as long as the queries."""
    kept = [x for x in parts if not x.known_dims or x.dims[axis] != 0]
    if len(kept) in (0, len(parts)):
        return None
    return kept[0] if len(kept) == 1 else op.Concat(*kept, axis=axis)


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
