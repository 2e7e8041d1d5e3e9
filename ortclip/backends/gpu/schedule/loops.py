"""The loop IR: what a generated kernel computes, as one loop whose stores are expressions of its variables."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortclip.backends.gpu.schedule.indexing import Digit, Index, Variable
from ortclip.fusion.canonical.trace import typical
from ortclip.graph.dims import Dim
from ortclip.graph.tensor import BOOL, INT64, Tensor
from ortclip.iterables import postorder

INT32 = ir.DataType.INT32
# The largest size that is counted in 32 bits, with room for a tile past its end.
LARGEST_SIZE = 2**31 - 2**16


class Kind(enum.Enum):
    # Elementwise work, casts, broadcasts and random masks.
    MAP = enum.auto()
    # Maps around reductions over the same axes.
    ROWS = enum.auto()
    # The same work on each of a list of tensors.
    MANY = enum.auto()
    # A hand-shaped kernel: attention, a matmul, a convolution, a scatter.
    TEMPLATE = enum.auto()


class Lane(enum.IntEnum):
    """The variables of a loop. A program has one batch and one part, a tile of rows, and walks along them."""

    BATCH = enum.auto()
    PART = enum.auto()
    # Where the part begins and ends.
    START = enum.auto()
    END = enum.auto()
    ROW = enum.auto()
    ALONG = enum.auto()
    # A matmul's short axis, such as that of a head.
    FEATURE = enum.auto()
    # ALONG, where it numbers the rows of a matmul's second operand.
    ALONG_DOWN = enum.auto()


class Shape(enum.Enum):
    MAP = enum.auto()
    # Reductions whose neighbouring terms lie side by side, and those whose neighbouring results do.
    ROWS = enum.auto()
    COLUMNS = enum.auto()
    # Tiles that go through matmuls.
    TILES = enum.auto()


@dataclass(frozen=True, eq=False)
class Expr:
    """An elementwise operator of ONNX, or one of these:

    constant, size, argument, variable: leaves. Kernels that differ only in sizes and arguments share their code.
    running: the value so far of the max in `detail`, or 0 while that is -inf.
    load(offset, [guard]): an element of the tensor in `detail`, or 0 where the guard fails.
    quotient, remainder: of integers that are not negative.
    uniform(counter, salt, row, column): as in intrinsics.py. survives(..., rate): whether that is at least `rate`.
    exp2(x), fma(a, b, c): as in C.
    matmul(a, b): a tile of rows × ALONG, from operands of rows × FEATURE and ALONG_DOWN × FEATURE.
    sum, max, min(x), contract(tile, b): over ALONG. Given a max too, they use its running value (online softmax).
    """

    op: str
    args: tuple[Expr, ...]
    dtype: ir.DataType
    detail: Any
    # The loop variables that it varies with.
    variables: frozenset[Variable]

    @property
    def is_one_number(self) -> bool:
        """Whether it is one scalar for each program, and not a tile."""
        return all(variable.source in (Lane.BATCH, Lane.PART, Lane.START, Lane.END) for variable in self.variables)

    @property
    def walks(self) -> bool:
        """Whether it changes from one tile of the row to the next."""
        return any(variable.source in (Lane.ALONG, Lane.ALONG_DOWN) for variable in self.variables)


REDUCING = frozenset({"sum", "max", "min", "contract"})
_NEUTRAL = {"Add": 0, "Mul": 1, "And": True, "Or": False}


@dataclass(frozen=True)
class LoopStore:
    tensor: Tensor
    offset: Expr
    value: Expr
    # Where in the tensor offset 0 is.
    start: int = 0
    only_if: Expr | None = None
    # To what is there, where other programs may add too.
    adds: bool = False

    @property
    def parts(self) -> list[Expr]:
        return [x for x in (self.offset, self.value, self.only_if) if x is not None]


@dataclass(frozen=True)
class Loop:
    shape: Shape
    stores: tuple[LoopStore, ...]
    rows: Dim
    length: Dim = 1
    batch: Dim = 1
    # Each takes one stretch of the length.
    parts: int = 1
    # For each row, as in attention_masks.Spans. With none, every tile matters and is unmasked.
    spans: tuple[Expr, ...] = ()
    # For the terms of its reductions, a cheaper form that holds on whole, unmasked tiles.
    unmasked: Mapping[Expr, Expr] = field(default_factory=dict, compare=False)
    # Whether later rows are likely to take longer, as under a causal mask.
    last_rows_first: bool = False

    def expressions(self) -> Iterator[Expr]:
        return within([*(x for store in self.stores for x in store.parts), *self.spans, *self.unmasked.values()])

    def loaded(self) -> list[Tensor]:
        return list(dict.fromkeys(x.detail[0] for x in self.expressions() if x.op == "load"))


def within(roots: Iterable[Expr], enters: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each expression once, after those that it is made of."""
    return postorder(roots, lambda x: x.args if enters(x) else ())


def counting_type(bound: Dim) -> ir.DataType:
    """An unknown size is checked to fit 32 bits. A product of sizes need not."""
    return INT32 if (bound <= LARGEST_SIZE if isinstance(bound, int) else bound.atom is not None) else INT64


class Algebra:
    """Makes expressions. Equal ones are one object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Expr] = {}

    def make(
        self, op: str, dtype: ir.DataType, *args: Expr, detail: Any = None, variables: Iterable[Variable] | None = None
    ) -> Expr:
        if op in _NEUTRAL and not dtype.is_floating_point():
            for x, other in (args, args[::-1]):
                if other.op == "constant" and other.detail == _NEUTRAL[op]:
                    return x
        key = op, dtype, args, repr(detail) if op == "constant" else detail  # -0.0 is not 0.0, and NaN is NaN
        if key not in self._made:
            given = [v for arg in args for v in arg.variables] if variables is None else variables
            self._made[key] = Expr(op, args, dtype, detail, frozenset(given))
        return self._made[key]

    def constant(self, value: float, dtype: ir.DataType) -> Expr:
        kind = bool if dtype == BOOL else float if dtype.is_floating_point() else int
        return self.make("constant", dtype, detail=kind(value))

    def cast(self, x: Expr, dtype: ir.DataType) -> Expr:
        return x if x.dtype == dtype else self.make("Cast", dtype, x)

    def arithmetic(self, op: str, a: Expr, b: Expr) -> Expr:
        return self.make(op, a.dtype, a, b)

    def both(self, a: Expr | None, b: Expr) -> Expr:
        return b if a is None else self.make("And", BOOL, a, b)

    def where(self, condition: Expr, a: Expr, b: Expr | float) -> Expr:
        return self.make("Where", a.dtype, condition, a, b if isinstance(b, Expr) else self.constant(b, a.dtype))

    def less(self, a: Expr, b: Expr | Dim) -> Expr:
        return self.make("Less", BOOL, a, b if isinstance(b, Expr) else self.size(b, a.dtype))

    def at_least(self, a: Expr, least: float) -> Expr:
        return self.make("GreaterOrEqual", BOOL, a, self.constant(least, a.dtype))

    def size(self, dim: Dim, dtype: ir.DataType) -> Expr:
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        atoms = [atom for atom, power in sorted(dim.powers, key=_stable) for _ in range(power)]
        factors = [self.cast(self.make("size", INT32, detail=atom), dtype) for atom in atoms]
        factors += [self.constant(dim.coefficient, dtype)] if dim.coefficient != 1 else []
        return functools.reduce(functools.partial(self.arithmetic, "Mul"), factors)

    def number(self, index: Index, bound: Dim) -> Expr:
        """The index as an expression, in a type that holds every number below `bound`."""
        dtype, terms = counting_type(bound), []
        for digit, stride in sorted(index.terms, key=_outermost_first):
            term = self.cast(self._digit(digit), dtype)
            terms.append(term if stride == 1 else self.arithmetic("Mul", term, self.size(stride, dtype)))
        terms += [self.constant(index.constant, dtype)] if index.constant or not terms else []
        return functools.reduce(functools.partial(self.arithmetic, "Add"), terms)

    def _digit(self, digit: Digit) -> Expr:
        source, bound = digit.variable
        if isinstance(source, Lane):
            x = self.make("variable", counting_type(bound), detail=digit.variable, variables=[digit.variable])
        else:
            x = source if isinstance(source, Expr) else self.number(source, bound)  # type: ignore[arg-type]
        if digit.step != 1:
            x = self.arithmetic("quotient", x, self.size(digit.step, x.dtype))
        if not digit.is_highest:
            x = self.arithmetic("remainder", x, self.size(digit.size, x.dtype))
        return x


def _stable(power: tuple[Hashable, int]) -> str:
    """An order that is the same in every process, as far as sizes have names. Cached code is found by its text."""
    return power[0] if isinstance(power[0], str) else ""


def _outermost_first(term: tuple[Digit, Dim]) -> tuple[int, ...]:
    digit, stride = term
    order = digit.variable.source if isinstance(digit.variable.source, Lane) else 0
    return order, -typical(stride), typical(digit.step), typical(digit.size)
