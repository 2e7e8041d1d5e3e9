"""Attention's loops. A program takes a tile of queries and walks along the keys, or the other way round."""

from collections.abc import Collection, Iterator

from ortclip.fusion.attention import Scores
from ortclip.fusion.elements import Elements, Guard, broadcast
from ortclip.fusion.indexing import Index, Position, Variable, flattened, unflattened
from ortclip.fusion.loops import REDUCING, Expr, Lane, Loop, Shape, Store, lane, within
from ortclip.fusion.nests import Nest, reduction
from ortclip.fusion.online import online_product
from ortclip.fusion.storage import Storage
from ortclip.fusion.tracing import operand, operator_of, volume
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Tensor

# Below this, a score has a weight of exactly 0 beside any score above it.
_HIDDEN = -1e30
# Looking for hidden tiles costs more than it saves in a sequence that is known to be shorter.
_SHORTEST_SKIPPING = 256


class _Tiles(Elements):
    def __init__(self, storage: Storage, scores: Scores, along_keys: bool) -> None:
        super().__init__(storage.trace, storage.inlined)
        self.scores, self._along_keys = scores, along_keys
        self.rows, self.length = scores.dims[-2:] if along_keys else scores.dims[-2:][::-1]
        self.row, self.along = lane(Lane.ROW, self.rows), lane(Lane.ALONG, self.length)
        self._variables = frozenset({Variable(Lane.BATCH, scores.batch), Variable(Lane.ROW, self.rows)})

    def heads(self, x: Tensor) -> Position:
        return unflattened(lane(Lane.BATCH, self.scores.batch), x.dims[:-2])

    def tile(self, x: Tensor) -> Expr:
        as_given = self._along_keys != self.scores.tiles[x]
        return self.of(x, (*self.heads(x), *((self.row, self.along) if as_given else (self.along, self.row))))

    def reduced(self, y: Tensor) -> Expr:
        return reduction(self, y, self.tile(operand(y)), self._variables)

    def MatMul(self, y: Tensor, at: Position, guard: Guard, a: Tensor, b: Tensor) -> Expr:
        def matrix(side: int, inner: Index, outer: Index) -> Expr:
            x = (a, b)[side]
            return self.of(x, broadcast((*at[:-2], *((inner, outer) if side else (outer, inner))), x))

        if y in self.scores.tiles:
            side, width = int(not self._along_keys), a.dims[-1]
            left = matrix(side, lane(Lane.FEATURE, width), self.row)
            right = matrix(1 - side, lane(Lane.FEATURE_DOWN, width), self.along)
            variables = {*self._variables, Variable(Lane.ALONG, self.length)}
            return self.cast(self.make("product", FLOAT, left, right, detail=width, variables=variables), y.dtype)
        side = self.scores.side_of(y)
        width = y.dims[-1 - side]
        other = matrix(1 - side, lane(Lane.ALONG_DOWN, self.length), lane(Lane.FEATURE, width))
        variables = {*self._variables, Variable(Lane.FEATURE, width)}
        result = self.make("contract", FLOAT, self.tile((a, b)[side]), other, detail=width, variables=variables)
        result = online_product(self, result)
        if not isinstance(self.length, int):  # over no keys at all, dividing by the softmax's sum would give NaN
            result = self.where(self.at_least(self.size(self.length, INT64), 1), result, 0)
        return self.cast(result, y.dtype)


class Attention(Nest):
    def __init__(self, storage: Storage, root: Tensor) -> None:
        super().__init__(storage, root)
        self._scores, result = storage.written_by[root]
        self._along_keys = self._scores.runs_along_keys(result)

    def admit(self, root: Tensor) -> bool:
        scores, result = self.storage.written_by.get(root, (None, root))
        if scores is not self._scores or scores.runs_along_keys(result) != self._along_keys:
            return False
        tiles = _Tiles(self.storage, scores, self._along_keys)
        loads = (x.detail for x in within([self._value(tiles, root)]) if x.op == "load")
        for x, offset in loads:  # a program has only its own rows' sums
            if x in self.members and (offset != self._offset(tiles, x) or self._is_product(x)):
                return False
        self.members.append(root)
        return True

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        tiles, stores = _Tiles(self.storage, self._scores, self._along_keys), []
        for y in self.members:
            tiles.local[y] = self._value(tiles, y)
            if y in written:
                stores.append(Store(y, tiles.number(self._offset(tiles, y), volume(y)), tiles.local[y]))
        live, rows_need_life = self._liveness(tiles, [store.value for store in stores])
        yield Loop(Shape.TILES, tuple(stores), tiles.rows, tiles.length, self._scores.batch, 1, live, rows_need_life)

    def _is_product(self, root: Tensor) -> bool:
        return operator_of(self.storage.written_by[root][1]) == "MatMul"

    def _position(self, tiles: _Tiles, root: Tensor) -> Position:
        result, orders = self.storage.written_by[root][1], []
        if not self._is_product(root):
            return unflattened(
                flattened([lane(Lane.BATCH, self._scores.batch), tiles.row], (self._scores.batch, tiles.rows)),
                root.dims,
            )
        while root is not result and root.producer is not None:
            orders.append(root.producer.attributes.get("perm", range(root.rank)))
            root = operand(root)
        side = self._scores.side_of(result)
        pair = tiles.row, lane(Lane.FEATURE, result.dims[-1 - side])
        position = (*tiles.heads(result), *(pair[::-1] if side else pair))
        for order in reversed(orders):
            position = tuple(position[axis] for axis in order)
        return position

    def _offset(self, tiles: _Tiles, root: Tensor) -> Index:
        return flattened(self._position(tiles, root), root.dims)

    def _value(self, tiles: _Tiles, root: Tensor) -> Expr:
        return tiles.computed(root, self._position(tiles, root)) if self._is_product(root) else tiles.reduced(root)

    def _liveness(self, tiles: _Tiles, values: list[Expr]) -> tuple[Expr | None, bool]:
        """Where the mask leaves a score visible, if nothing that the loop sums can come from the other places."""
        peaks = [y for y in self._scores.results if operator_of(y) == "ReduceMax"]
        if len(peaks) != 1 or (isinstance(tiles.length, int) and tiles.length < _SHORTEST_SKIPPING):
            return None, False
        scores, sums = tiles.tile(operand(peaks[0])), [x for x in within(values) if x.op in REDUCING]
        is_local = peaks[0] in tiles.local
        query = [lane(Lane.BATCH, self._scores.batch), tiles.row if self._along_keys else tiles.along]
        peak = tiles.of(
            peaks[0], unflattened(flattened(query, (self._scores.batch, self._scores.dims[-2])), peaks[0].dims)
        )
        mask = _without_product(tiles, scores)
        if mask is None or not mask.variables or not all(x is peak or _vanishes(x.args[0], scores, peak) for x in sums):
            return None, False
        live = _visible(tiles, mask)
        return (
            (live, True)
            if is_local
            else (tiles.make("Or", BOOL, live, tiles.make("Not", BOOL, _visible(tiles, peak))), False)
        )


def _visible(tiles: Elements, score: Expr) -> Expr:
    """NaN is."""
    return tiles.make("Not", BOOL, tiles.make("Less", BOOL, score, tiles.constant(_HIDDEN, score.dtype)))


def _without_product(tiles: Elements, x: Expr) -> Expr | None:
    """The scores if the product were 0. None unless it is only scaled by constants, added to and selected."""
    if x.op == "product":
        return tiles.constant(0, x.dtype)
    if not any(inner.op == "product" for inner in within([x])):
        return x
    is_scaled = x.op in ("Mul", "Div") and not any(inner.op == "load" for inner in within([x.args[1]]))
    args = [_without_product(tiles, arg) for arg in x.args]
    known = [arg for arg in args if arg is not None]
    fits = is_scaled or x.op in ("Cast", "Add", "Sub") or (x.op == "Where" and args[0] is x.args[0])
    return tiles.make(x.op, x.dtype, *known) if fits and len(known) == len(args) else None


def _vanishes(x: Expr, scores: Expr, peak: Expr) -> bool:
    """Whether it is 0 wherever exp(scores - peak) is."""
    if x.op == "Exp" and x.args[0].op == "Sub":
        first, second = x.args[0].args
        return first is scores and (second is peak or (second.op == "running" and second.detail is peak))
    if x.op == "constant":
        return bool(x.detail == 0)
    terms = {"Mul": x.args, "Div": x.args[:1], "Cast": x.args, "Neg": x.args, "Where": x.args[1:], "Add": x.args}
    enough = any if x.op == "Mul" else all
    return x.op in terms and enough(_vanishes(arg, scores, peak) for arg in terms[x.op])
