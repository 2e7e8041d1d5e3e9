"""One element of a tensor, as an expression of the elements of stored tensors."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

from ortclip.backends.gpu.schedule.indexing import ZERO, Index, Position, combined, flattened, unflattened, whole
from ortclip.backends.gpu.schedule.inlining import cuts_of, is_known
from ortclip.backends.gpu.schedule.loops import INT32, Algebra, Expr, counting_type
from ortclip.fusion.canonical.trace import Trace, maker_of, typical, volume
from ortclip.graph.dims import Dim, product
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Tensor

Guard = Expr | None


def immediate(trace: Trace, x: Tensor) -> Any:
    """The one constant or size that all its elements are, or None."""
    if x.contents is None or not x.contents.size or not is_known(trace, x):
        return None
    distinct = {element if x.contents.dtype == object else element.tobytes() for element in x.contents.flat}
    return x.contents.flat[0] if len(distinct) == 1 else None


def broadcast(position: Position, x: Tensor) -> Position:
    own = position[len(position) - x.rank :]
    return tuple(ZERO if size == 1 else index for index, size in zip(own, x.dims, strict=True))


def moved(position: Position, axis: int, *indices: Index) -> Position:
    return (*position[:axis], *indices, *position[axis + 1 :])


class Elements(Algebra):
    """A method that is named after an operator gives an element of its result.

    Where a guard fails, the position may be anywhere, and no memory is read.
    """

    def __init__(self, trace: Trace, inlined: Container[Tensor]) -> None:
        super().__init__()
        self._trace, self._inlined = trace, inlined
        # What this very loop computes. The planner has checked that it is read only where it is computed.
        self.local: dict[Tensor, Expr] = {}
        self._found: dict[tuple[Tensor, Position, Guard], Expr] = {}

    def of(self, x: Tensor, position: Position, guard: Guard = None) -> Expr:
        if x in self.local:
            return self.local[x]
        if (key := (x, position, guard)) not in self._found:
            if (value := immediate(self._trace, x)) is not None:
                is_size = x.contents is not None and x.contents.dtype == object
                self._found[key] = self.size(value, x.dtype) if is_size else self.constant(value, x.dtype)
            elif x in self._inlined:
                self._found[key] = self.computed(x, position, guard)
            else:
                self._found[key] = self.load(x, flattened(position, x.dims), guard)
        return self._found[key]

    def load(self, x: Tensor, offset: Index, guard: Guard = None) -> Expr:
        return self.make("load", x.dtype, self.number(offset, volume(x)), *filter(None, [guard]), detail=(x, offset))

    def computed(self, y: Tensor, position: Position, guard: Guard = None) -> Expr:
        call = maker_of(y)
        rule: Callable[..., Expr] | None = getattr(self, call.node.op_type, None)
        if rule is not None:
            return rule(y, position, guard, *call.inputs, **call.attributes)
        args = [self.of(x, broadcast(position, x), guard) for x in call.inputs if x is not None]
        if call.operator in ("Min", "Max"):
            return functools.reduce(functools.partial(self.arithmetic, call.operator), args)
        return self.make(call.operator, y.dtype, *args, detail=tuple(sorted(call.attributes.items())) or None)

    def looked_up(self, raw: Expr, size: Dim, guard: Guard) -> tuple[Index, Expr]:
        """A position that is data, counted from the end if it is negative, and whether it exists."""
        raw = self.cast(raw, INT64)
        place = self.where(self.less(raw, 0), self.arithmetic("Add", raw, self.size(size, INT64)), raw)
        exists = self.both(self.at_least(place, 0), self.less(place, size))
        return whole(self.cast(place, counting_type(size)), size), self.both(guard, exists)

    def _gathered(self, x: Tensor, position: Position, exists: Expr) -> Expr:
        """NaN for an index out of range, which makes the step skip. The CPU fails there."""
        return self.where(exists, self.of(x, position, exists), math.nan if x.is_float else 0)

    def _within(self, index: Index, bound: Dim, start: int, end: int, guard: Guard) -> Guard:
        place = self.number(index, bound)
        guard = self.both(guard, self.at_least(place, start)) if start else guard
        return guard if end == bound else self.both(guard, self.less(place, end))

    def Cast(self, y: Tensor, at: Position, guard: Guard, x: Tensor, **_: int) -> Expr:
        return self.cast(self.of(x, at, guard), y.dtype)

    def Clip(self, y: Tensor, at: Position, guard: Guard, x: Tensor, *bounds: Tensor | None) -> Expr:
        result = self.of(x, at, guard)
        for operator, bound in zip(("Max", "Min"), bounds, strict=False):
            if bound is not None:
                result = self.arithmetic(operator, result, self.of(bound, broadcast(at, bound), guard))
        return result

    def Pow(self, y: Tensor, at: Position, guard: Guard, x: Tensor, exponent: Tensor) -> Expr:
        base, power = (self.of(operand, broadcast(at, operand), guard) for operand in (x, exponent))
        if power.op == "constant" and power.detail in (1, 2, 3):
            return functools.reduce(functools.partial(self.arithmetic, "Mul"), [base] * int(power.detail))
        return self.arithmetic("Pow", base, self.cast(power, base.dtype))

    def Reshape(self, y: Tensor, at: Position, guard: Guard, x: Tensor, *_: Tensor, **__: int) -> Expr:
        return self.of(x, unflattened(flattened(at, y.dims), x.dims), guard)

    Identity = Reshape

    def Transpose(self, y: Tensor, at: Position, guard: Guard, x: Tensor, *, perm: list[int]) -> Expr:
        return self.of(x, tuple(at[list(perm).index(axis)] for axis in range(x.rank)), guard)

    def Expand(self, y: Tensor, at: Position, guard: Guard, x: Tensor, sizes: Tensor) -> Expr:
        return self.of(x, broadcast(at, x), guard)

    def Slice(self, y: Tensor, at: Position, guard: Guard, x: Tensor, *_: Tensor | None) -> Expr:
        for axis, start, step in cuts_of(maker_of(y)) or ():
            at = moved(at, axis, combined([(at[axis], step), (Index(constant=start), 1)]))
        return self.of(x, at, guard)

    def Concat(self, y: Tensor, at: Position, guard: Guard, *parts: Tensor, axis: int) -> Expr:
        axis, start, result = axis % y.rank, 0, None
        for x in parts:
            length = x.dims[axis]
            assert isinstance(length, int)
            if at[axis].terms or start <= at[axis].constant < start + length:
                inside = self._within(at[axis], y.dims[axis], start, start + length, guard) if at[axis].terms else guard
                value = self.of(x, moved(at, axis, at[axis].shifted(-start, length)), inside)
                result = value if result is None or inside is None else self.where(inside, value, result)
            start += length
        return self.constant(0, y.dtype) if result is None else result

    def Pad(
        self, y: Tensor, at: Position, guard: Guard, x: Tensor, pads: Tensor, fill: Tensor | None = None, **_: str
    ) -> Expr:
        for axis, (size, before) in enumerate(zip(x.dims, pads.integers(), strict=False)):
            if isinstance(size, int) and size != y.dims[axis]:
                guard = self._within(at[axis], y.dims[axis], before, before + size, guard)
                at = moved(at, axis, at[axis].shifted(-before, size))
        value = self.of(x, at, guard)
        return value if guard is None else self.where(guard, value, 0 if fill is None else immediate(self._trace, fill))

    def Trilu(
        self, y: Tensor, at: Position, guard: Guard, x: Tensor, k: Tensor | None = None, *, upper: int = 1
    ) -> Expr:
        row, column = (self.cast(self.number(at[axis], y.dims[axis]), INT64) for axis in (-2, -1))
        diagonal = 0 if k is None else k.integers()[0]
        distance = self.arithmetic("Sub", *((column, row) if upper else (row, column)))
        return self.where(self.at_least(distance, diagonal if upper else -diagonal), self.of(x, at, guard), 0)

    def Gather(self, y: Tensor, at: Position, guard: Guard, x: Tensor, indices: Tensor, *, axis: int = 0) -> Expr:
        axis %= x.rank
        raw, size = self.of(indices, at[axis : axis + indices.rank], guard), x.dims[axis]
        at = (*at[:axis], ZERO, *at[axis + indices.rank :])
        if raw.op == "constant" and isinstance(size, int) and -size <= raw.detail < size:
            return self.of(x, moved(at, axis, Index(constant=raw.detail % size)), guard)
        index, exists = self.looked_up(raw, size, guard)
        return self._gathered(x, moved(at, axis, index), exists)

    def GatherElements(
        self, y: Tensor, at: Position, guard: Guard, x: Tensor, indices: Tensor, *, axis: int = 0
    ) -> Expr:
        index, exists = self.looked_up(self.of(indices, at, guard), x.dims[axis], guard)
        return self._gathered(x, moved(at, axis % x.rank, index), exists)

    def GatherND(self, y: Tensor, at: Position, guard: Guard, x: Tensor, indices: Tensor, **_: int) -> Expr:
        leading, found, exists = at[: indices.rank - 1], [], guard
        for axis in range(x.rank - (y.rank - len(leading))):
            raw = self.of(indices, (*leading, Index(constant=axis)), guard)
            index, exists = self.looked_up(raw, x.dims[axis], exists)
            found.append(index)
        position = (*found, *at[len(leading) :])
        return self.of(x, position) if exists is None else self._gathered(x, position, exists)

    def ScatterElements(
        self,
        y: Tensor,
        at: Position,
        guard: Guard,
        x: Tensor,
        indices: Tensor,
        updates: Tensor,
        *,
        axis: int = 0,
        **_: str,
    ) -> Expr:
        row, size = moved(at, axis % x.rank, ZERO), x.dims[axis]
        index, exists = self.looked_up(self.of(indices, row, guard), size, None)
        hit = self.both(exists, self.make("Equal", BOOL, self.number(index, size), self.number(at[axis], size)))
        return self.arithmetic("Add", self.of(x, at, guard), self.where(hit, self.of(updates, row, guard), 0))

    def Range(self, y: Tensor, at: Position, guard: Guard, start: Tensor, limit: Tensor, delta: Tensor) -> Expr:
        steps = self.arithmetic("Mul", self.cast(self.number(at[0], y.dims[0]), y.dtype), self.of(delta, ()))
        return self.arithmetic("Add", self.of(start, ()), steps)

    def ConstantOfShape(self, y: Tensor, at: Position, guard: Guard, sizes: Tensor, *, value: Any = None) -> Expr:
        return self.constant(0 if value is None else value.numpy().item(), y.dtype)

    def Windows(
        self, y: Tensor, at: Position, guard: Guard, x: Tensor, sizes: Tensor, *, fill: float, **window: list[int]
    ) -> Expr:
        rank, position = x.rank - 2, [at[0]]
        for axis, size in enumerate(x.dims[1:-1]):
            steps = [(at[1 + axis], window["strides"][axis]), (at[1 + rank + axis], window["dilations"][axis])]
            number = self.number(combined([*steps, (Index(constant=-window["pads"][axis]), 1)]), size)
            guard = self.both(guard, self.both(self.at_least(number, 0), self.less(number, size)))
            position.append(whole(number, size))
        value = self.of(x, (*position, at[-1]), guard)
        return value if guard is None or (value.op == "load" and not fill) else self.where(guard, value, fill)

    def OverTaps(self, y: Tensor, at: Position, guard: Guard, x: Tensor, *, combine: str, to: int) -> Expr:
        taps = (self.of(x, (at[0], Index(constant=tap), *at[1:]), guard) for tap in range(typical(x.dims[1])))
        return self.cast(functools.reduce(functools.partial(self.arithmetic, combine), taps), y.dtype)

    def Uniform(
        self, y: Tensor, at: Position, guard: Guard, counter: Tensor, sizes: Tensor, *, salt: int, rank: int
    ) -> Expr:
        row = self.number(flattened(at[:-1], y.dims[:-1]), product(y.dims[:-1]))
        column = self.number(flattened(at[-1:], y.dims[-1:]), product(y.dims[-1:]))
        return self.make("uniform", FLOAT, self.of(counter, ()), self.make("argument", INT32, detail=salt), row, column)

    def GreaterOrEqual(self, y: Tensor, at: Position, guard: Guard, *operands: Tensor) -> Expr:
        a, b = (self.of(x, broadcast(at, x), guard) for x in operands)
        return self.make("survives", BOOL, *a.args, b) if a.op == "uniform" else self.make("GreaterOrEqual", BOOL, a, b)
