"""What the builder hands out: values that support arithmetic, and the calls that made them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.graph.dims import Dims

FLOAT, DOUBLE, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64, ir.DataType.BOOL
HALF_TYPES = FLOAT16, BFLOAT16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
FLOAT_TYPES = (FLOAT, DOUBLE, *HALF_TYPES)


class Unsupported(Error):
    """This form of an operator cannot be handled. Whoever catches it adds the node's name."""


class _Emitter(Protocol):
    def arithmetic(self, op_type: str, *operands: Operand) -> Tensor: ...


def _operator(op_type: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return self.owner.arithmetic(op_type, *((other, self) if reflected else (self, other)))

    return method


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a graph under construction. Python's operators on it add nodes."""

    owner: _Emitter
    value: ir.Value
    dtype: ir.DataType
    known_dims: Dims | None
    # The elements of a small tensor. An array of objects may hold symbols, and None for what is unknown.
    contents: Array | None = None
    producer: Call | None = None

    __array_ufunc__ = None  # so that `array * tensor` comes here instead of looping over the array

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Tensor:
        return self.owner.arithmetic("Neg", self)

    def __invert__(self) -> Tensor:
        return self.owner.arithmetic("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("A tensor has no truth value while the graph is being built; use op.Where.")

    def __repr__(self) -> str:
        dims = "[...]" if self.known_dims is None else list(self.known_dims)
        return f"{self.name!r}: {self.dtype.name.lower()}{dims}"

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def dims(self) -> Dims:
        if self.known_dims is None:
            raise Unsupported(f"the rank of {self.name!r} is unknown; declare its shape in the model")
        return self.known_dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    @property
    def is_sequence(self) -> bool:
        return type(self.value.type) is ir.SequenceType  # isinstance would check a protocol, which is slow

    @property
    def is_optional(self) -> bool:
        return isinstance(self.value.type, ir.OptionalType)

    @property
    def static_dims(self) -> tuple[int, ...] | None:
        """The sizes, if all are fixed."""
        sizes = tuple(dim for dim in self.known_dims or () if isinstance(dim, int))
        return sizes if sizes == self.known_dims else None

    @property
    def constant(self) -> Array | None:
        """The elements, if this is a small tensor that never changes."""
        return None if self.contents is None or self.contents.dtype == object else self.contents

    def integers(self) -> list[int]:
        """The elements of an operand, such as axes, that must be fixed."""
        if self.constant is None:
            raise Unsupported(f"{self.name!r} is computed while the model runs, but must be a constant")
        return [int(element) for element in self.constant.ravel()]


Operand: TypeAlias = Tensor | float | Sequence[float] | Array | np.generic | None


@dataclass(eq=False)
class Call:
    """One node, with its attributes as Python values."""

    node: ir.Node
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Any]
    # Outer values that the node's subgraphs read. Gradients flow through these too.
    captures: tuple[Tensor, ...] = ()
    operator: str = field(init=False)

    def __post_init__(self) -> None:
        self.operator = qualified_name(self.node)

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self.inputs + self.captures


def qualified_name(node: ir.Node) -> str:
    """`Relu`, or `com.microsoft::Gelu` outside the standard domain."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type
