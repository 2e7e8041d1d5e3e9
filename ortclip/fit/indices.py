"""Checks the indices that a model computes from its batch, by computing them on the host first.

An input that goes into a lookup as it is needs none of this: its description has the range.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.graph.flow import ancestors
from ortclip.graph.lookups import Lookup, find_lookups
from ortclip.graph.parts import part
from ortclip.graph.traits import behind
from ortclip.runtime.batch import Input, outside
from ortclip.runtime.providers import candidates
from ortclip.runtime.session import Session


class ComputedIndices:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Input]) -> None:
        graph, labels = model.graph, {name for name, wanted in inputs.items() if wanted.holds_labels}
        forward = ancestors([value for value in graph.outputs if value.name == "loss"] or graph.outputs)
        named = {dim for wanted in inputs.values() for dim in wanted.dims or () if isinstance(dim, str)}
        lookups = [
            lookup
            for lookup in find_lookups(graph, [value for value in graph.inputs if value.name in inputs])
            if lookup.node in forward and not lookup.direct and not lookup.sources & labels
            if any(isinstance(size, int) or size in named for size in lookup.sizes)
        ]
        self._model, self._inputs, self._lookups = model, inputs, lookups
        # What follows from sizes alone is looked at once for each layout of the batch.
        self._by_elements = [lookup for lookup in lookups if lookup.sources]
        self._layouts: set[object] = set()
        self._session = functools.cache(self._opened)

    def check(self, batch: Mapping[str, Any]) -> None:
        """`batch` is checked already. Inputs that it lacks, or that are on a device, are not looked at."""
        if not self._lookups:
            return
        arrays = {name: x for name, x in batch.items() if isinstance(x, np.ndarray)}
        layout = tuple((name, x.shape) for name, x in arrays.items())
        dims = (zip(self._inputs[name].dims or (), shape, strict=False) for name, shape in layout)
        sizes: dict[object, int] = {}
        for dim, size in (pair for pairs in dims for pair in pairs if isinstance(pair[0], str)):
            sizes[dim] = max(size, sizes.get(dim, 0))  # some exports give one name to unrelated lengths
        for lookup in self._by_elements if layout in self._layouts else self._lookups:
            self._check(lookup, arrays, sizes)
        self._layouts.add(layout)

    def _check(self, lookup: Lookup, arrays: Mapping[str, Any], sizes: Mapping[object, int]) -> None:
        name = lookup.indices.name or ""
        session = None if lookup.indices.is_graph_input() else self._session(name)
        needed = sorted(session.inputs) if session else [name]
        if not arrays.keys() >= set(needed):
            return
        indices = session.run(arrays)[0] if session else arrays[name]
        columns = np.moveaxis(np.atleast_1d(indices), -1, 0) if lookup.node.op_type == "GatherND" else [indices]
        for column, dim in zip(columns, lookup.sizes, strict=False):
            size = dim if isinstance(dim, int) else sizes.get(dim)
            if size is not None and (wrong := outside(column, lookup.allowed(size))) is not None:
                origin = listing(sorted(lookup.sources)) if lookup.sources else f"the size of {listing(needed)}"
                raise Error(
                    f"From {origin} the model gets the index {np.asarray(column)[wrong].flat[0]}, "
                    f"but {behind(lookup.table).name!r} has the entries 0 to {size - 1}."
                )

    def _opened(self, indices: str) -> Session:
        return Session(part(self._model, outputs=[indices]), candidates("cpu")[0], threads=1, fused=False)
