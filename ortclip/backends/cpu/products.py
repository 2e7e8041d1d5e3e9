"""One kernel for a matrix product and what surrounds it: transposes, scalar factors, a bias and Relu.

The runtime is only fast on weights that it can pack once, and it copies an operand to move its heads.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns import dims_of, is_a, is_float32, only_reader, operands_of, order_of, rank_of, scaling_of
from ortclip.graph.editor import Editor

# In a batch of narrower matrices, most of a tile would idle.
NARROWEST = 8
_MOST_AXES = 8


@dataclass(frozen=True)
class _View:
    """A matrix, or a batch of them, as `stored` times `factors`. Its axis i is axis places[i] of `stored`."""

    stored: ir.Value
    places: tuple[int, ...]
    factors: tuple[ir.Value, ...] = ()
    # Those between the product and `stored`, in the graph's order.
    nodes: tuple[ir.Node, ...] = ()

    @property
    def has_dense_lines(self) -> bool:
        return len(self.places) - 1 in self.places[-2:]

    @property
    def settings(self) -> list[int]:
        rank = len(self.places)
        return [*(rank - 1 - place for place in reversed(self.places)), *range(rank, _MOST_AXES)]


@dataclass(eq=False, kw_only=True)
class Product(Kernel):
    # The two operands and the result.
    views: Sequence[_View]
    relu: bool
    threads: int

    def operands(self, edit: Editor) -> Sequence[object]:
        factors = sum(len(view.factors) for view in self.views)
        return [[self.threads, factors, self.relu, *(n for view in self.views for n in view.settings)], *self.inputs]


def find_products(graph: ir.Graph, found: Sequence[Kernel], *, threads: int) -> Iterator[Product]:
    # Other kernels read or write these, so no view reaches past them.
    stored = {value for region in found for value in region.outputs}
    needed = {value for region in found for value in region.inputs}
    for node in graph:
        if is_a(node, "MatMul", "Gemm") and _suits(node, stored):
            yield (region := _around(node, stored, needed, threads))
            stored.update(region.outputs)


def _suits(node: ir.Node, stored: Container[ir.Value]) -> bool:
    (a, b, *rest), y = node.inputs, node.outputs[0]
    unscaled = node.attributes.get_float("alpha", 1.0) == node.attributes.get_float("beta", 1.0) == 1
    if b is None or not (unscaled and all(is_float32(x) and 2 <= rank_of(x) <= _MOST_AXES for x in (a, b, y))):
        return False
    if rank_of(b) > 2:
        return all(size is None or size >= NARROWEST for size in (dims_of(y) or ())[-2:])
    return not _source(b, False, stored).stored.is_initializer() and all(c is None or _is_bias(c, y) for c in rest)


def _is_bias(value: ir.Value | None, of: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and None not in dims and dims == (dims_of(of) or (None,))[-1:]


def _plain(value: ir.Value) -> _View:
    return _View(value, tuple(range(rank_of(value))))


def _source(value: ir.Value, flipped: bool, stored: Container[ir.Value]) -> _View:
    view = best = _View(value, (1, 0)) if flipped else _plain(value)
    while view.stored not in stored and (node := view.stored.producer()) is not None:
        if order := order_of(node):
            view = replace(view, stored=operands_of(node)[0], places=tuple(order[place] for place in view.places))
        elif scaled := scaling_of(node):
            view = replace(view, stored=scaled[0], factors=(*view.factors, scaled[1]))
        else:
            break
        view = replace(view, nodes=(node, *view.nodes))
        best = view if view.has_dense_lines else best
    return best


def _destination(node: ir.Node, needed: Container[ir.Value]) -> _View:
    view = best = _plain(node.outputs[0])
    while view.stored not in needed and (reader := only_reader(node)):
        if order := order_of(reader):
            view = replace(view, places=tuple(map(order.index, view.places)))
        elif (scaled := scaling_of(reader)) and scaled[0] is view.stored:
            view = replace(view, factors=(*view.factors, scaled[1]))
        else:
            break
        view = replace(view, stored=reader.outputs[0], nodes=(*view.nodes, reader))
        node, best = reader, view if view.has_dense_lines else best
    return best


def _around(node: ir.Node, stored: Container[ir.Value], needed: Container[ir.Value], threads: int) -> Product:
    (left, right, *bias), result = operands_of(node), node.outputs[0]
    a = _source(left, bool(node.attributes.get_int("transA")), stored)
    b = _source(right, bool(node.attributes.get_int("transB")), stored)
    y = _plain(result) if bias else _destination(node, needed)
    if not bias and (add := only_reader(node)) and is_a(add, "Add"):
        bias = [value for value in operands_of(add) if value is not result and _is_bias(value, result)]
        y = _View(add.outputs[0], y.places, nodes=(add,)) if bias else y
    nodes = list(dict.fromkeys((*a.nodes, *b.nodes, node, *y.nodes)))
    if (relu := only_reader(nodes[-1])) and is_a(relu, "Relu"):
        nodes.append(relu)
    return Product(
        nodes=nodes,
        inputs=[a.stored, b.stored, *a.factors, *b.factors, *y.factors, *bias],
        outputs=nodes[-1].outputs,
        views=(a, b, y),
        relu=nodes[-1] is relu,
        threads=threads,
    )
