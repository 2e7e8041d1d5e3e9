"""Checks the indices that a model computes from its batch, by computing them on the host first.

An input that goes into a lookup as it is needs none of this: its description has the range.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.graph.builder import NAMESPACE
from ortclip.graph.dataflow import ancestors
from ortclip.graph.editor import Editor
from ortclip.graph.extract import part
from ortclip.graph.hoisting import hoist, inner_lookups
from ortclip.graph.lookups import CONDITION, Lookup, find_lookups, foreseen_shape, size_names
from ortclip.runtime.batch import Input, outside
from ortclip.runtime.providers import candidates
from ortclip.runtime.session import Session


class ComputedIndices:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Input]) -> None:
        labels = {name for name, wanted in inputs.items() if wanted.holds_labels}
        has_inner = any(inner_lookups(_forward_nodes(model)))
        graph = (model := model.clone() if has_inner else model).graph
        forward, batch = _forward_nodes(model), [value for value in graph.inputs if value.name in inputs]
        if has_inner:
            edit, paths = Editor(model), list(inner_lookups([node for node in graph if node in forward]))
            forward.update(filter(None, [hoist(edit, path, batch) for path in paths]))
        named = size_names(batch)
        lookups = [
            lookup
            for lookup in find_lookups(graph, batch)
            if lookup.node in forward and not lookup.direct and not lookup.sources & labels
            if any(isinstance(size, int) or size in named for size in lookup.sizes)
        ]
        self._model, self._inputs, self._lookups = model, inputs, lookups
        shapes = ((node, foreseen_shape(node, named)) for node in ancestors(lookup.indices for lookup in lookups))
        self._shapes = {node.outputs[0].name or "": dims for node, dims in shapes if dims is not None}
        # What follows from sizes alone is looked at once for each layout of the batch.
        self._by_elements = [lookup for lookup in lookups if lookup.sources]
        self._layouts: set[object] = set()
        self._session = functools.cache(self._opened)

    def check(self, batch: Mapping[str, Any]) -> None:
        """`batch` is checked already. Of an input that is on a device, only the shape is looked at."""
        if not self._lookups:
            return
        arrays = {name: x for name, x in batch.items() if isinstance(x, np.ndarray)}
        layout = tuple((name, x.shape) for name, x in batch.items())
        if not (lookups := self._by_elements if layout in self._layouts else self._lookups):
            return
        sizes = self._named_sizes(batch)
        for name, dims in self._shapes.items():
            if None not in (shape := [dim if isinstance(dim, int) else sizes.get(dim) for dim in dims]):
                arrays[name] = np.array(shape, np.int64)
        # A decoder looks its positions up in every layer, so lookups of the same origin share a session.
        for sources in dict.fromkeys(lookup.sources for lookup in lookups):
            alike = [lookup for lookup in lookups if lookup.sources == sources]
            found = arrays | self._computed(alike, arrays)
            for lookup in alike:
                if (indices := found.get(lookup.indices.name or "")) is not None:
                    _check(lookup, indices, sizes)
        self._layouts.add(layout)

    def _named_sizes(self, batch: Mapping[str, Any]) -> dict[object, int]:
        """Some exports give one name to unrelated lengths. Such a name tells nothing."""
        found = defaultdict[object, set[int]](set)
        for name, x in batch.items():
            for dim, size in zip(self._inputs[name].dims or (), x.shape, strict=False):
                found[dim].add(size)
        return {dim: min(sizes) for dim, sizes in found.items() if isinstance(dim, str) and len(sizes) == 1}

    def _computed(self, lookups: Sequence[Lookup], arrays: Mapping[str, Any]) -> dict[str, Any]:
        names = tuple(dict.fromkeys(x.indices.name or "" for x in lookups if not x.indices.is_graph_input()))
        if not names or not arrays.keys() >= (session := self._session(names)).inputs:
            return {}
        return dict(zip(names, session.run(arrays, names), strict=True))

    def _opened(self, indices: Sequence[str]) -> Session:
        model = part(self._model, inputs=self._shapes.keys() - set(indices), outputs=indices)
        return Session(model, candidates("cpu")[0], threads=1, fused=False)


def _forward_nodes(model: ir.Model) -> set[ir.Node]:
    graph = model.graph
    return ancestors([value for value in graph.outputs if value.name == "loss"] or graph.outputs).intersection(graph)


def _check(lookup: Lookup, indices: Any, sizes: Mapping[object, int]) -> None:
    columns = np.moveaxis(np.atleast_1d(indices), -1, 0) if lookup.node.op_type == "GatherND" else [indices]
    for column, dim in zip(columns, lookup.sizes, strict=False):
        size = dim if isinstance(dim, int) else sizes.get(dim)
        if size is not None and (wrong := outside(column, lookup.allowed(size))) is not None:
            if condition := lookup.node.metadata_props.get(NAMESPACE, "").partition(CONDITION)[2]:
                raise Error(f"{CONDITION}{condition}, and this is not one.")
            origin = listing(sorted(lookup.sources)) if lookup.sources else "the sizes of this batch"
            raise Error(
                f"From {origin} the model gets the index {np.asarray(column)[wrong].flat[0]}, "
                f"but what it looks that up in has the entries 0 to {size - 1}."
            )
