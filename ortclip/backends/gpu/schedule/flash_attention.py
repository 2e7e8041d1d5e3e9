"""Flash attention's loops. A program takes a tile of queries and walks along the keys, or the other way round."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from ortclip.backends.gpu.schedule.attention_masks import Masking
from ortclip.backends.gpu.schedule.elements import Elements, Guard, broadcast
from ortclip.backends.gpu.schedule.indexing import Index, Position, Variable, flattened, unflattened, whole
from ortclip.backends.gpu.schedule.inlining import REDUCTIONS
from ortclip.backends.gpu.schedule.loop_fusion import LoopNest, reduction
from ortclip.backends.gpu.schedule.loops import REDUCING, Expr, Lane, Loop, LoopStore, Shape, within
from ortclip.backends.gpu.schedule.online_softmax import online_matmul
from ortclip.backends.gpu.schedule.storage import Storage
from ortclip.backends.gpu.schedule.unmasked import simplified
from ortclip.fusion.canonical.trace import operand, operator_of, volume
from ortclip.fusion.patterns.attention import Scores
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Tensor


class _Tiles(Elements):
    def __init__(self, storage: Storage, scores: Scores, along_keys: bool) -> None:
        super().__init__(storage.trace, storage.inlined)
        self.scores, self._along_keys = scores, along_keys
        self.rows, self.length = scores.dims[-2:] if along_keys else scores.dims[-2:][::-1]
        self.row, self.along = whole(Lane.ROW, self.rows), whole(Lane.ALONG, self.length)
        self.variables = frozenset({Variable(Lane.BATCH, scores.batch), Variable(Lane.ROW, self.rows)})

    def heads(self, x: Tensor) -> Position:
        return unflattened(whole(Lane.BATCH, self.scores.batch), x.dims[:-2])

    def tile(self, x: Tensor) -> Expr:
        return self.of(x, self._position(x))

    def beside(self, x: Tensor, scores: Tensor) -> Expr:
        """An operand that is broadcast against these scores."""
        return self.of(x, broadcast(self._position(scores), x))

    def cast(self, x: Expr, dtype: ir.DataType) -> Expr:
        """Scores that are widened again keep their digits."""
        is_rounded = x.op == "Cast" and x.args[0].op == "matmul"
        return x.args[0] if is_rounded and dtype == FLOAT else super().cast(x, dtype)

    def _position(self, x: Tensor) -> Position:
        as_given = self._along_keys != self.scores.tiles[x]
        return (*self.heads(x), *((self.row, self.along) if as_given else (self.along, self.row)))

    def MatMul(self, y: Tensor, at: Position, guard: Guard, a: Tensor, b: Tensor) -> Expr:
        def matrix(side: int, inner: Index, outer: Index) -> Expr:
            x = (a, b)[side]
            return self.of(x, broadcast((*at[:-2], *((inner, outer) if side else (outer, inner))), x))

        if y in self.scores.tiles:
            side, width = int(not self._along_keys), a.dims[-1]
            left = matrix(side, whole(Lane.FEATURE, width), self.row)
            right = matrix(1 - side, whole(Lane.FEATURE, width), whole(Lane.ALONG_DOWN, self.length))
            variables = {*self.variables, Variable(Lane.ALONG, self.length)}
            return self.cast(self.make("matmul", FLOAT, left, right, detail=width, variables=variables), y.dtype)
        side = self.scores.side_of(y)
        width = y.dims[-1 - side]
        other = matrix(1 - side, whole(Lane.ALONG_DOWN, self.length), whole(Lane.FEATURE, width))
        variables = {*self.variables, Variable(Lane.FEATURE, width)}
        result = self.make("contract", FLOAT, self.tile((a, b)[side]), other, detail=width, variables=variables)
        result = online_matmul(self, result)
        if not isinstance(self.length, int):  # over no keys at all, dividing by the softmax's sum would give NaN
            result = self.where(self.at_least(self.size(self.length, INT64), 1), result, 0)
        return self.cast(result, y.dtype)


class FlashAttention(LoopNest):
    def __init__(self, storage: Storage, root: Tensor) -> None:
        super().__init__(storage, root)
        self._scores, result = storage.written_by[root]
        self._along_keys = self._scores.runs_along_keys(result)
        self._masking = storage.maskings.get(self._scores)

    def admit(self, root: Tensor) -> bool:
        scores, result = self.storage.written_by.get(root, (None, root))
        if self._masking is not None and root is self._masking.log_sum_exp:
            if self._masking.peak not in self.members:
                return False
        elif scores is not self._scores or scores.runs_along_keys(result) != self._along_keys:
            return False
        tiles = _Tiles(self.storage, self._scores, self._along_keys)
        loads = (x.detail for x in within([self._value(tiles, root)]) if x.op == "load")
        for x, offset in loads:  # a program has only its own rows' sums
            if x in self.members and (offset != self._offset(tiles, x) or self._is_matmul(x)):
                return False
        self.members.append(root)
        return True

    def loops(self, written: Collection[Tensor]) -> Iterator[Loop]:
        tiles, stores = _Tiles(self.storage, self._scores, self._along_keys), []
        for y in self.members:
            tiles.local[y] = self._value(tiles, y)
            if y in written:
                stores.append(LoopStore(y, tiles.number(self._offset(tiles, y), volume(y)), tiles.local[y]))
        loop = Loop(Shape.TILES, tuple(stores), tiles.rows, tiles.length, self._scores.batch)
        yield loop if self._masking is None else self._with_hints(tiles, loop, self._masking)

    def _is_matmul(self, root: Tensor) -> bool:
        return root in self.storage.written_by and operator_of(self.storage.written_by[root][1]) == "MatMul"

    def _position(self, tiles: _Tiles, root: Tensor) -> Position:
        if not self._is_matmul(root):
            batch = self._scores.batch
            return unflattened(flattened([whole(Lane.BATCH, batch), tiles.row], (batch, tiles.rows)), root.dims)
        result, orders = self.storage.written_by[root][1], []
        while root is not result and root.producer is not None:
            orders.append(root.producer.attributes.get("perm", range(root.rank)))
            root = operand(root)
        side = self._scores.side_of(result)
        pair = tiles.row, whole(Lane.FEATURE, result.dims[-1 - side])
        position = (*tiles.heads(result), *(pair[::-1] if side else pair))
        for order in reversed(orders):
            position = tuple(position[axis] for axis in order)
        return position

    def _offset(self, tiles: _Tiles, root: Tensor) -> Index:
        return flattened(self._position(tiles, root), root.dims)

    def _value(self, tiles: _Tiles, root: Tensor) -> Expr:
        if operator_of(root) in REDUCTIONS:
            return reduction(tiles, root, tiles.tile(operand(root)), tiles.variables)
        return tiles.computed(root, self._position(tiles, root))

    def _with_hints(self, tiles: _Tiles, loop: Loop, masking: Masking) -> Loop:
        """Tiles are skipped only if nothing that the loop sums can come from a hidden score."""
        scores, sums = operand(masking.peak), [x for x in loop.expressions() if x.op in REDUCING]
        peak = tiles.beside(masking.peak, scores)
        spans = tuple(tiles.beside(x, masking.masked) for x in masking.spans.get(self._along_keys, ()))
        if spans and not all(x is peak or _vanishes(x.args[0], tiles.tile(scores), peak) for x in sums):
            return loop
        known = {tiles.beside(x, y): tiles.constant(value, x.dtype) for (x, y), value in masking.neutral.items()}
        if masking.weights is not None and masking.log_sum_exp in self.storage.hints_for(self.members[0]):
            weights, shift = tiles.tile(masking.weights), tiles.beside(masking.log_sum_exp, scores)
            known[weights] = tiles.make("Exp", weights.dtype, tiles.arithmetic("Sub", tiles.tile(scores), shift))
            # The test is for queries that see nothing. Any other NaN reaches the gradients whatever it says.
            known[tiles.make("IsNaN", BOOL, weights)] = tiles.constant(False, BOOL)
        unmasked = simplified(tiles, (x.args[0] for x in sums), known)
        return replace(loop, spans=spans, unmasked=unmasked, last_rows_first=self._along_keys)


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
