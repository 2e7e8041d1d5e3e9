"""Puts one kernel in place of a matrix product and what surrounds it: transposes, scalar factors, a bias and Relu.

The runtime is only fast on weights that it can pack once, and it copies an operand to move its heads.
"""

from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.rewriting import dims_of, is_float32, made_by, only_reader, order_of, replace

# In a batch of narrower matrices, most of a tile would idle.
NARROWEST = 8
_MOST_AXES = 8


@dataclass(frozen=True)
class _View:
    """A matrix, or a batch of them, as `stored` times `factors`. Its axis i is axis places[i] of `stored`."""

    stored: ir.Value
    places: tuple[int, ...]
    factors: tuple[ir.Value, ...] = ()

    @property
    def has_dense_lines(self) -> bool:
        return len(self.places) - 1 in self.places[-2:]

    @property
    def settings(self) -> list[int]:
        rank = len(self.places)
        return [*(rank - 1 - place for place in reversed(self.places)), *range(rank, _MOST_AXES)]


def fuse_products(graph: ir.Graph, threads: int) -> None:
    for node in list(graph):
        if not node.domain and node.op_type in ("MatMul", "Gemm") and _suits(node):
            _fuse(node, threads)


def _rank(value: ir.Value | None) -> int:
    return len(dims_of(value) or ())


def _suits(node: ir.Node) -> bool:
    (a, b, *rest), y = node.inputs, node.outputs[0]
    unscaled = node.attributes.get_float("alpha", 1.0) == node.attributes.get_float("beta", 1.0) == 1
    if b is None or not (unscaled and all(is_float32(x) and 2 <= _rank(x) <= _MOST_AXES for x in (a, b, y))):
        return False
    if _rank(b) > 2:
        return all(size is None or size >= NARROWEST for size in (dims_of(y) or ())[-2:])
    return not _source(b, False).stored.is_initializer() and all(c is None or _is_bias(c, y) for c in rest)


def _is_bias(value: ir.Value | None, of: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and None not in dims and dims == (dims_of(of) or (None,))[-1:]


def _scaled(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The tensor and the scalar that a Mul reads."""
    if node is not None and made_by(node.outputs[0], "Mul"):
        for x, factor in (node.inputs, node.inputs[::-1]):
            if x is not None and factor is not None and dims_of(factor) in ((), (1,)) and _rank(x) >= 2:
                return x, factor
    return None


def _source(value: ir.Value, flipped: bool) -> _View:
    view = best = _View(value, (1, 0) if flipped else tuple(range(_rank(value))))
    while (node := view.stored.producer()) is not None:
        if (order := order_of(node)) and node.inputs[0] is not None:
            view = _View(node.inputs[0], tuple(order[place] for place in view.places), view.factors)
        elif scaled := _scaled(node):
            view = _View(scaled[0], view.places, (*view.factors, scaled[1]))
        else:
            break
        best = view if view.has_dense_lines else best
    return best


def _destination(node: ir.Node) -> _View:
    view = best = _View(node.outputs[0], tuple(range(_rank(node.outputs[0]))))
    while reader := only_reader(node):
        if order := order_of(reader):
            view = _View(reader.outputs[0], tuple(map(order.index, view.places)), view.factors)
        elif (scaled := _scaled(reader)) and scaled[0] is view.stored:
            view = _View(reader.outputs[0], view.places, (*view.factors, scaled[1]))
        else:
            break
        node, best = reader, view if view.has_dense_lines else best
    return best


def _fuse(node: ir.Node, threads: int) -> None:
    left, right, *bias = (value for value in node.inputs if value is not None)
    a, b = (_source(x, bool(node.attributes.get_int(name))) for x, name in ((left, "transA"), (right, "transB")))
    result = node.outputs[0]
    y = _View(result, tuple(range(_rank(result)))) if bias else _destination(node)
    if not bias and (reader := only_reader(node)) and made_by(reader.outputs[0], "Add"):
        bias = [
            value for value in reader.inputs if value is not None and value is not result and _is_bias(value, result)
        ]
        y = _View(reader.outputs[0], y.places) if bias else y
    factors = (*a.factors, *b.factors, *y.factors)
    last = y.stored.producer() or node
    relu = made_by(reader.outputs[0], "Relu") if (reader := only_reader(last)) else None
    settings = [threads, len(factors), relu is not None, *a.settings, *b.settings, *y.settings]
    replace(relu or last, "Product", settings, [a.stored, b.stored, *factors, *bias])
