"""Sizes that must be equal, or the model would fail. Knowing them lets a kernel span the nodes between them."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from ortclip.graph.builder import declared_dims
from ortclip.graph.dims import Dim, Dims, Symbol, symbol


class _Namesake(NamedTuple):
    """The size of an input's axis, whose name an earlier axis has too."""

    name: str
    input: str | None
    axis: int


def declared_as(dim: Dim) -> Hashable:
    """Equal for sizes of which neither is 1 unless both are."""
    return symbol(dim.atom.name) if isinstance(dim, Symbol) and isinstance(dim.atom, _Namesake) else dim


class Equalities:
    """Some exports give one name to unrelated lengths, such as an encoder's and a decoder's, and a batch may use that.

    So a name proves only that the first axes are equal, and that neither size is 1 unless both are.
    """

    def __init__(self, inputs: Iterable[ir.Value]) -> None:
        self._same: dict[Hashable, Dim] = {}
        # The first n rows of a table are n, if the model broadcasts them against n rows.
        self._prefixes: dict[tuple[ir.Node, int], tuple[Dim, Dim]] = {}
        self._whole_prefixes: set[tuple[ir.Node, int]] = set()
        self._inputs: dict[ir.Value, Dims | None] = {}
        # The name of each size that has one, or that shares one with an earlier size.
        self._names: dict[Dim, str] = {}
        for value in inputs:
            dims = declared_dims(value)
            self._inputs[value] = dims and tuple(self._own(dim, value, axis) for axis, dim in enumerate(dims))

    def of_input(self, value: ir.Value) -> Dims | None:
        dims = self._inputs[value]
        return dims and tuple(map(self._resolved, dims))

    def declared(self, value: ir.Value) -> Dims | None:
        """Of an inner value, without the names that may stand for several sizes."""
        dims = declared_dims(value)
        unclear = {symbol(name) for dim, name in self._names.items() if self._resolved(dim) != symbol(name)}
        return dims and tuple(symbol() if dim in unclear else dim for dim in dims)

    def _resolved(self, dim: Dim) -> Dim:
        while isinstance(dim, Symbol) and dim.atom in self._same:
            dim = self._same[dim.atom]
        return dim

    def after_slice(self, node: ir.Node, axis: int, dim: Dim) -> Dim:
        """The size that a Slice is known to give. That is kept by node: a size without a name is new in each replay."""
        match dim.atom if isinstance(dim, Symbol) else None:
            case ("slice", int(rows), 0, Symbol() as n, 1) if rows > 1:
                self._prefixes[node, axis] = dim, n
                return n if (node, axis) in self._whole_prefixes else dim
        return dim

    def learn(self, atom: Hashable) -> bool:
        """From a set of sizes that a node has met, as in a broadcast. Returns whether there was anything to learn."""
        before, joined = len(self._same) + len(self._whole_prefixes), atom if isinstance(atom, frozenset) else set()
        firsts: dict[str, Dim] = {}
        for size, name in self._names.items():
            if size in joined and isinstance(size, Symbol) and firsts.setdefault(name, size) != size:
                self._same[size.atom] = firsts[name]
        self._whole_prefixes |= {cut for cut, sizes in self._prefixes.items() if set(sizes) <= joined}
        return len(self._same) + len(self._whole_prefixes) > before

    def _own(self, dim: Dim, value: ir.Value, axis: int) -> Dim:
        if not isinstance(dim, Symbol) or dim.name is None:
            return dim
        own = symbol(_Namesake(dim.name, value.name, axis)) if axis and dim in self._names else dim
        self._names[own] = dim.name
        return own
