"""Loop fusion. A nest is a set of stored values that one loop computes, and it decides what can join it."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ortclip.backends.gpu.schedule.elements import Elements
from ortclip.backends.gpu.schedule.indexing import Index, combined, flattened, unflattened, whole
from ortclip.backends.gpu.schedule.inlining import REDUCTIONS
from ortclip.backends.gpu.schedule.loops import Expr, Kind, Lane, Loop, LoopStore, Shape, within
from ortclip.backends.gpu.schedule.online_softmax import online_sum
from ortclip.backends.gpu.schedule.storage import Storage
from ortclip.fusion.canonical.trace import maker_of, operand, operator_of, volume
from ortclip.graph.axes import reduced_axes
from ortclip.graph.dims import Dim, product
from ortclip.graph.tensor import Tensor

# The sizes that a loop works through, outermost first, each with whether it is summed over.
Extent = tuple[tuple[Dim, bool], ...]


class LoopNest:
    kind = Kind.TEMPLATE

    def __init__(self, storage: Storage, root: Tensor) -> None:
        self.storage, self.members = storage, [root]

    def admit(self, root: Tensor) -> bool:
        """Takes the value in, if the loop can compute it too."""
        return False

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        """The kernels, in order, which store those members that are `written`."""
        raise NotImplementedError

    def new_elements(self) -> Elements:
        return Elements(self.storage.trace, self.storage.inlined)


def reduction(elements: Elements, y: Tensor, terms: Expr, rows: frozenset[object]) -> Expr:
    result = elements.make(REDUCTIONS[operator_of(y)], y.dtype, terms, variables=rows)  # type: ignore[arg-type]
    return online_sum(elements, result) if result.op == "sum" else result


class FusedLoop(LoopNest):
    """Reductions over the same axes, with elementwise prologues and epilogues. With no reduction, it is a map."""

    def __init__(self, storage: Storage, root: Tensor) -> None:
        super().__init__(storage, root)
        self._extent, self._parts = _extent_of(root), _parts_of(root)

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        return Kind.MAP if _size(self._extent, True) == 1 else Kind.ROWS

    def admit(self, root: Tensor) -> bool:
        extent, parts = self._extent, self._parts
        whole_size = product(size for size, _ in extent)
        if operator_of(root) in REDUCTIONS:
            if self.kind is Kind.MAP and volume(operand(root)) == whole_size:
                extent, parts = _extent_of(root), _parts_of(root)
            if (extent, parts) != (_extent_of(root), _parts_of(root)):
                return False
        elif volume(root) != whole_size and (volume(root) != _size(extent, False) or parts > 1):
            return False
        loads = (x.detail for x in within([_value(self.new_elements(), root, extent)]) if x.op == "load")
        if any(x in self.members and offset != _offset(x, extent) for x, offset in loads):
            return False
        self._extent, self._parts = extent, parts
        self.members.append(root)
        return True

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        elements, extent, stores = self.new_elements(), self._extent, []
        for y in self.members:
            elements.local[y] = _value(elements, y, extent)
            if y in written:
                stores.append(LoopStore(y, elements.number(_offset(y, extent), volume(y)), elements.local[y]))
        loop = Loop(Shape.MAP, tuple(stores), _size(extent, False), _size(extent, True), parts=self._parts)
        yield loop if self.kind is Kind.MAP else replace(loop, shape=Shape.ROWS if extent[-1][1] else Shape.COLUMNS)


def _parts_of(root: Tensor) -> int:
    return int(maker_of(root).attributes.get("parts", 1))


def _extent_of(root: Tensor) -> Extent:
    if operator_of(root) not in REDUCTIONS:
        return ((volume(root), False),)
    axes, extent = reduced_axes(maker_of(root)), list[tuple[Dim, bool]]()
    for axis, size in enumerate(operand(root).dims):
        if extent and extent[-1][1] == (axis in axes):
            extent[-1] = product([extent[-1][0], size]), axis in axes
        elif size != 1:
            extent.append((size, axis in axes))
    return tuple(extent)


def _size(extent: Extent, summed: bool) -> Dim:
    return product(size for size, is_summed in extent if is_summed == summed)


def _everywhere(extent: Extent, along: Lane = Lane.ALONG) -> Index:
    """The position among all elements."""
    digits = {}
    for summed, name in ((False, Lane.ROW), (True, along)):
        sizes = tuple(size for size, is_summed in extent if is_summed == summed)
        digits[summed] = iter(unflattened(whole(name, product(sizes)), sizes))
    return flattened([next(digits[summed]) for _, summed in extent], tuple(size for size, _ in extent))


def _offset(y: Tensor, extent: Extent) -> Index:
    rows = _size(extent, False)
    if operator_of(y) in REDUCTIONS or volume(y) == rows:
        return combined([(whole(Lane.PART, _parts_of(y)), rows), (whole(Lane.ROW, rows), 1)])
    return _everywhere(extent)


def _value(elements: Elements, y: Tensor, extent: Extent) -> Expr:
    if operator_of(y) not in REDUCTIONS:
        return elements.computed(y, unflattened(_offset(y, extent), y.dims))
    terms = elements.of(operand(y), unflattened(_everywhere(extent), operand(y).dims))
    rows = frozenset(digit.variable for digit, _ in whole(Lane.ROW, _size(extent, False)).terms)
    if maker_of(y).attributes.get("centred"):
        return _squared_distances(elements, y, terms, rows, extent)
    return terms if _size(extent, True) == 1 else reduction(elements, y, terms, rows)


def _squared_distances(elements: Elements, y: Tensor, terms: Expr, rows: frozenset[object], extent: Extent) -> Expr:
    """The squared distances from the part's mean, in one pass. Summed around its first term, little cancels."""
    length, do = _size(extent, True), elements.arithmetic
    start, end = (elements.number(whole(name, length), length) for name in (Lane.START, Lane.END))
    position = unflattened(_everywhere(extent, Lane.START), operand(y).dims)
    distances = do("Sub", terms, elements.of(operand(y), position, elements.less(start, end)))
    total, squares = (reduction(elements, y, x, rows) for x in (distances, do("Mul", distances, distances)))
    count = do("Max", elements.cast(do("Sub", end, start), y.dtype), elements.constant(1, y.dtype))
    return do("Max", do("Sub", squares, do("Mul", total, do("Div", total, count))), elements.constant(0, y.dtype))
