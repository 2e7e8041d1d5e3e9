"""Tensors that share memory. A graph sees only their values, but a change in place shows through the others.

Dynamo leaves these to its backend: see tests/torch/test_layouts.py.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ortclip.torch.internals import base_of
from ortclip.torch.module.sizes import Values, formula_of


def overlapping(inputs: Sequence[Any], changed: Sequence[int]) -> Sequence[int]:
    """The places of a `changed` tensor and of another that may have elements in common, if there are any."""
    storages = {index: x.untyped_storage() for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    if len(set(storages.values())) < len(storages):
        for first, second in itertools.product(changed, storages):
            if first != second and storages[first] == storages[second]:
                starts, ends = zip(_span(inputs[first]), _span(inputs[second]), strict=True)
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

    def of(self, base: torch.Tensor, value: Values) -> torch.Tensor:
        sizes, strides = (list(map(value, formulas)) for formulas in (self.sizes, self.strides))
        return base.as_strided(sizes, strides, base.storage_offset() + value(self.offset))


def hidden_bases(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The traced tensors that are not among these, and of which several of these are views."""
    bases = [base for x in tensors if isinstance(x, torch.Tensor) and (base := base_of(x)) is not None]
    ids, known = list(map(id, bases)), set(map(id, tensors))
    return list({id(base): base for base in bases if ids.count(id(base)) > 1 and id(base) not in known}.values())


def views_among(tensors: Sequence[Any], inputs: int) -> dict[int, View]:
    """The views among traced tensors, of which the first are the `inputs`."""
    foreseen = {i: x for i, x in enumerate(tensors) if isinstance(x, torch.Tensor) and not has_free_unbacked_symbols(x)}
    bases = {x.untyped_storage(): i for i, x in reversed(foreseen.items()) if base_of(x) is None}
    views = {}
    for index, y in foreseen.items():
        base = bases.get(y.untyped_storage(), index)
        if index >= inputs and base != index and y.dtype == tensors[base].dtype and not y.is_complex():
            sizes, strides = (tuple(map(formula_of, numbers)) for numbers in (y.shape, y.stride()))
            views[index] = View(base, sizes, strides, formula_of(y.storage_offset()))
    return views
