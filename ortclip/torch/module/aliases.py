"""Tensors that share memory. A graph sees only their values, but a change in place shows through the others."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from ortclip.torch.module.size_conditions import Values, formula_of

_storage_of: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def overlapping(tensors: Sequence[torch.Tensor], changed: Sequence[int], used: Sequence[int]) -> Sequence[int]:
    """The places of a `changed` tensor and of another `used` one that may have elements in common, if there are any."""
    storages = [_storage_of(tensors[index]) for index in used]
    if len(set(storages)) < len(storages):
        for first, second in itertools.product(changed, used):
            if first != second and _storage_of(tensors[first]) == _storage_of(tensors[second]):
                starts, ends = zip(_span(tensors[first]), _span(tensors[second]), strict=True)
                if max(starts) < min(ends):
                    return first, second
    return ()


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


@dataclass(frozen=True)
class View:
    """A result that shares the memory of another tensor. It is made again from that, by formulas of the sizes."""

    base: int
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    def of(self, base: torch.Tensor, values: Values) -> torch.Tensor:
        sizes, strides = ([values[formula] for formula in formulas] for formulas in (self.sizes, self.strides))
        return base.as_strided(sizes, strides, base.storage_offset() + values[self.offset])


def views_among(tensors: Sequence[Any], inputs: int) -> dict[int, View]:
    """Of traced tensors, of which the first are the `inputs`. A base must be contiguous."""
    known = free_symbols([x.shape for x in tensors[:inputs]])
    foreseen = {index: x for index, x in enumerate(tensors) if free_symbols(x) <= known and not x.is_complex()}
    bases = {_storage_of(x.elem): i for i, x in reversed(foreseen.items()) if not x._is_view() and _is_in_order(x)}
    views = {}
    for index, y in foreseen.items():
        base = bases.get(_storage_of(y.elem), index)
        if index >= inputs and base != index and y.dtype == tensors[base].dtype:
            sizes, strides = (tuple(map(formula_of, numbers)) for numbers in (y.shape, y.stride()))
            views[index] = View(base, sizes, strides, formula_of(y.storage_offset()))
    return views


def _is_in_order(x: torch.Tensor) -> bool:
    strides = torch._prims_common.make_contiguous_strides_for(x.shape)
    return all(statically_known_true(a == b) for a, b in zip(x.stride(), strides, strict=True))
