"""Tensors side by side in one block of a device's memory, so that a few large messages carry them all."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ortclip.host_memory import untouched_zeros
from ortclip.iterables import grouped
from ortclip.runtime.memory import Buffer
from ortclip.transforms.sharding import ALIGNMENT, Share

_BUCKET_ELEMENTS = 25 * 2**20 // 4


class Bucket(NamedTuple):
    elements: torch.Tensor
    # None where every rank needs the result.
    owner: int | None = None


class FlatBuffer:
    """Each tensor starts on the boundary that it would have in memory of its own. All start as zeros."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], device: str, dtype: Any = np.float32) -> None:
        self.shapes, self.device, self._dtype = shapes, device, np.dtype(dtype)
        sizes = [-(-max(math.prod(shape), 1) // ALIGNMENT) * ALIGNMENT for shape in shapes.values()]
        self._places = dict(zip(shapes, itertools.pairwise(itertools.accumulate(sizes, initial=0)), strict=True))
        zeros = torch.from_numpy(untouched_zeros((sum(sizes) + ALIGNMENT,), dtype)).to(device)
        self._elements = zeros[-zeros.data_ptr() // zeros.itemsize % ALIGNMENT :]

    def span(self, names: Collection[str] | None = None) -> torch.Tensor:
        """Of tensors that lie together, or of all."""
        places = [self._places[name] for name in (self.shapes if names is None else names)] or [(0, 0)]
        return self._elements[places[0][0] : places[-1][1]]

    def buffer(self, name: str, share: Share | None = None) -> Buffer:
        shape = share.shape_in(self.shapes[name]) if share else self.shapes[name]
        address = self._elements[self._places[name][0] + (share.start if share else 0) :].data_ptr()
        return Buffer(tuple(shape), self._dtype, address, self._elements.is_cpu, self._elements)

    def buffers(self) -> dict[str, Buffer]:
        return {name: self.buffer(name) for name in self.shapes}

    def buckets(self, shares: Mapping[str, Sequence[Share]], names: Collection[str] | None = None) -> list[Bucket]:
        """A tensor without shares belongs to all ranks. The owners take turns, so that all links are busy at once."""
        starts: list[tuple[int, int | None]] = []
        end = 0
        for name in self.shapes if names is None else names:
            start, end = self._places[name]
            starts += [(start + x.start, x.rank) for x in shares[name]] if name in shares else [(start, None)]
        firsts = [next(run) for _, run in itertools.groupby(starts, key=lambda pair: pair[1])]
        buckets = [
            Bucket(self._elements[at : min(at + _BUCKET_ELEMENTS, stop)], owner)
            for (start, owner), (stop, _) in itertools.pairwise([*firsts, (end, None)])
            for at in range(start, stop, _BUCKET_ELEMENTS)
        ]
        turns = itertools.zip_longest(*grouped(buckets, lambda bucket: bucket.owner).values())
        return [bucket for turn in turns for bucket in turn if bucket is not None]
