"""The two hand-shaped loops beside flash attention: a scatter, and a convolution's implicit GEMM."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from ortclip.backends.gpu.lowering.reductions import part_count
from ortclip.backends.gpu.schedule.elements import Elements, Guard, moved
from ortclip.backends.gpu.schedule.indexing import Index, Variable, combined, flattened, unflattened, whole
from ortclip.backends.gpu.schedule.loop_fusion import LoopNest
from ortclip.backends.gpu.schedule.loops import Expr, Lane, Loop, LoopStore, Shape
from ortclip.backends.gpu.source_lines import padded
from ortclip.fusion.canonical.trace import maker_of, operand, typical, volume
from ortclip.graph.dims import product
from ortclip.graph.tensor import FLOAT, Tensor

# About as many programs as keep a large GPU busy, and the least for each to sum.
_PROGRAMS, _SHORTEST_PART = 264, 512
# A program's tile of the result has at most this many columns, and is taken to have as many rows.
_WIDEST_TILE = 128


class Scatter(LoopNest):
    """Updates that meet are added in no fixed order, as by the provider's own kernel."""

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        (y,), elements = self.members, self.new_elements()
        x, indices, updates = (operand(y, index) for index in range(3))
        axis, everywhere = maker_of(y).attributes.get("axis", 0) % y.rank, whole(Lane.ROW, volume(y))
        start = LoopStore(y, elements.number(everywhere, volume(y)), elements.of(x, unflattened(everywhere, y.dims)))
        yield Loop(Shape.MAP, (start,), volume(y))
        at = unflattened(whole(Lane.ROW, volume(updates)), updates.dims)
        index, exists = elements.looked_up(elements.of(indices, at), y.dims[axis], None)
        offset = elements.number(flattened(moved(at, axis, index), y.dims), volume(y))
        store = LoopStore(y, offset, elements.of(updates, at), only_if=exists, adds=True)
        yield Loop(Shape.MAP, (store,), volume(updates))


class ImplicitGemm(LoopNest):
    """A matmul whose operands are gathered as it goes, as a convolution's windows are.

    With few results and long sums, as in a weight gradient, it sums in parts, which a second loop adds in order.
    """

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        (y,), elements = self.members, self.new_elements()
        a, b = operand(y), operand(y, 1)
        (groups, rows, length), columns = a.dims, typical(b.dims[2])
        width = _tile_width(columns, y.dtype)
        tiles = -(-columns // width)
        programs = typical(groups) * tiles * -(-typical(rows) // _WIDEST_TILE)
        parts = part_count(length, min(_PROGRAMS // programs, typical(length) // _SHORTEST_PART))
        parts = parts if parts > 2 and isinstance(rows, int) else 1

        batch, row = product([groups, tiles]), whole(Lane.ROW, rows)
        group, tile = unflattened(whole(Lane.BATCH, batch), (groups, tiles))
        column, exists = combined([(tile, width), (whole(Lane.FEATURE, width), 1)]), None
        if columns % width:
            number = elements.number(column, tiles * width)
            column, exists = whole(number, columns), elements.less(number, columns)
        left = elements.of(a, (group, row, whole(Lane.ALONG, length)))
        right = elements.of(b, (group, whole(Lane.ALONG_DOWN, length), column), exists)
        variables = Variable(Lane.ROW, rows), Variable(Lane.FEATURE, width)
        total = elements.make("contract", FLOAT, left, right, detail=width, variables=variables)
        place = flattened((group, row, column), (groups, rows, columns))
        if parts == 1:
            store = self._final_store(elements, place, total, exists)
            yield Loop(Shape.TILES, (store,), rows, length, batch)
            return
        partial = Tensor(y.owner, ir.Value(), FLOAT, (parts, volume(y)))
        offset = elements.number(flattened((whole(Lane.PART, parts), place), partial.dims), volume(partial))
        yield Loop(Shape.TILES, (LoopStore(partial, offset, total, only_if=exists),), rows, length, batch, parts)
        place = whole(Lane.ROW, volume(y))
        term = elements.load(partial, flattened((whole(Lane.ALONG, parts), place), partial.dims))
        total = elements.make("sum", FLOAT, term, variables=[Variable(Lane.ROW, volume(y))])
        yield Loop(Shape.COLUMNS, (self._final_store(elements, place, total, None),), volume(y), parts)

    def _final_store(self, elements: Elements, place: Index, total: Expr, exists: Guard) -> LoopStore:
        (y,) = self.members
        order = list(maker_of(y).attributes["order"])
        position = unflattened(place, tuple(y.dims[order.index(axis)] for axis in range(y.rank)))
        offset = elements.number(flattened([position[axis] for axis in order], y.dims), volume(y))
        return LoopStore(y, offset, elements.cast(total, y.dtype), only_if=exists)


def _tile_width(columns: int, dtype: ir.DataType) -> int:
    """Float32 has no matrix instructions that keep its digits, so its tiles must fit the registers."""
    if columns <= 32:
        return padded(columns)
    return _WIDEST_TILE if dtype != FLOAT and -columns % _WIDEST_TILE <= max(-columns % 64, columns // 8) else 64
