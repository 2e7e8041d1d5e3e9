"""The transposes and scalar factors around a product, which its kernel applies as it reads and writes."""

from collections.abc import Container
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortclip.fusion.patterns.nodes import only_reader, operands_of, order_of, rank_of, scaling_of

# RANK in kernel.h.
MOST_AXES = 8


@dataclass(frozen=True)
class View:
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
    def transposed(self) -> "View":
        return replace(self, places=(*self.places[:-2], self.places[-1], self.places[-2]))

    @property
    def settings(self) -> list[int]:
        rank = len(self.places)
        return [*(rank - 1 - place for place in reversed(self.places)), *range(rank, MOST_AXES)]


def plain_view(value: ir.Value) -> View:
    return View(value, tuple(range(rank_of(value))))


def source_view(value: ir.Value, stored: Container[ir.Value], *, flipped: bool = False) -> View:
    """It reaches back no further than what is `stored`."""
    view = best = plain_view(value).transposed if flipped else plain_view(value)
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


def destination_view(node: ir.Node, needed: Container[ir.Value]) -> View:
    """It reaches on no further than what is `needed`."""
    view = best = plain_view(node.outputs[0])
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
