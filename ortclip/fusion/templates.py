"""The two loops that are neither maps nor rows nor attention: a scatter, and a convolution's weight gradient."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from ortclip.fusion.elements import Elements, Guard, moved
from ortclip.fusion.indexing import Index, Variable, combined, flattened, unflattened, whole
from ortclip.fusion.loops import Expr, Lane, Loop, Shape, Store, lane
from ortclip.fusion.nests import Nest
from ortclip.fusion.tracing import operand, typical, volume
from ortclip.graph.dims import Dim, product
from ortclip.graph.tensor import FLOAT, Tensor

# The taps that one program takes, about as many programs as keep a large GPU busy, and the least for each to sum.
_TAPS, _PROGRAMS, _SHORTEST_PART = 64, 256, 512


class Scatter(Nest):
    """Updates that meet are added in no fixed order, as by the provider's own kernel."""

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        (y,), elements = self.members, self.new_elements()
        assert y.producer is not None
        x, indices, updates = (operand(y, index) for index in range(3))
        axis, everywhere = y.producer.attributes.get("axis", 0) % y.rank, lane(Lane.ROW, volume(y))
        start = Store(y, elements.number(everywhere, volume(y)), elements.of(x, unflattened(everywhere, y.dims)))
        yield Loop(Shape.MAP, (start,), volume(y))
        at = unflattened(lane(Lane.ROW, volume(updates)), updates.dims)
        index, exists = elements.looked_up(elements.of(indices, at), y.dims[axis], None)
        offset = elements.number(flattened(moved(at, axis, index), y.dims), volume(y))
        yield Loop(Shape.MAP, (Store(y, offset, elements.of(updates, at), only_if=exists, adds=True),), volume(updates))


class KernelGradient(Nest):
    """A product of filters × places by places × taps, whose second operand is gathered from the image.

    It has few results and long sums, so the places are taken in parts, which a second loop adds in a fixed order.
    """

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        (y,), elements = self.members, self.new_elements()
        assert y.producer is not None
        x, dy, groups = operand(y), operand(y, 1), y.producer.attributes["group"]
        filters, taps, places = typical(y.dims[0]) // groups, typical(product(y.dims[1:])), (dy.dims[0], *dy.dims[2:])
        length, tiles = product(places), -(-taps // _TAPS)
        programs = groups * tiles * -(-filters // _TAPS)
        parts = max(1, min(_PROGRAMS // programs, typical(length) // _SHORTEST_PART, 64))

        group, tile = unflattened(lane(Lane.BATCH, groups * tiles), (groups, tiles))
        tap = combined([(tile, _TAPS), (lane(Lane.FEATURE, _TAPS), 1)])
        exists = elements.less(elements.number(tap, tiles * _TAPS), taps) if taps % _TAPS else None
        image, *place = unflattened(lane(Lane.ALONG, length), places)
        number = combined([(group, filters), (lane(Lane.ROW, filters), 1)])
        left = elements.of(dy, (image, number, *place))
        right = self._under_taps(elements, x, places, group, whole(tap, taps), exists)
        variables = Variable(Lane.ROW, filters), Variable(Lane.FEATURE, _TAPS)
        total = elements.make("contract", FLOAT, left, right, detail=_TAPS, variables=variables)

        offset = combined([(lane(Lane.PART, parts), volume(y)), (number, taps), (tap, 1)])
        partial = y if parts == 1 else Tensor(y.owner, ir.Value(), FLOAT, (parts, volume(y)))
        store = Store(
            partial, elements.number(offset, volume(partial)), elements.cast(total, partial.dtype), only_if=exists
        )
        yield Loop(Shape.TILES, (store,), filters, length, groups * tiles, parts)
        if parts > 1:
            row = lane(Lane.ROW, volume(y))
            term = elements.load(partial, combined([(lane(Lane.ALONG, parts), volume(y)), (row, 1)]))
            total = elements.make("sum", FLOAT, term, variables=[Variable(Lane.ROW, volume(y))])
            store = Store(y, elements.number(row, volume(y)), elements.cast(total, y.dtype))
            yield Loop(Shape.COLUMNS, (store,), volume(y), parts)

    def _under_taps(
        self, elements: Elements, x: Tensor, places: tuple[Dim, ...], group: Index, tap: Index, guard: Guard
    ) -> Expr:
        (y,) = self.members
        assert y.producer is not None
        window = y.producer.attributes
        image, *place = unflattened(lane(Lane.ALONG_DOWN, product(places)), places)
        channel, *offsets = unflattened(tap, y.dims[1:])
        position = [image, combined([(group, y.dims[1]), (channel, 1)])]
        for axis, size in enumerate(x.dims[2:]):
            steps = [(place[axis], window["strides"][axis]), (offsets[axis], window["dilations"][axis])]
            index = combined([*steps, (Index(constant=-window["pads"][axis]), 1)])
            number = elements.number(index, size)
            guard = elements.both(guard, elements.both(elements.at_least(number, 0), elements.less(number, size)))
            position.append(whole(number, size))
        value = elements.of(x, tuple(position), guard)
        return value if value.op == "load" or guard is None else elements.where(guard, value, 0)
