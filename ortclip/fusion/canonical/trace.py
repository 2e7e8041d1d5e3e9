"""The graph in canonical form: every value has symbolic sizes, and equal computations are one value."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortclip.fusion.regions import Decision, place_of
from ortclip.graph import shapes, traits
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, Dims, Symbol, product, symbol
from ortclip.graph.functions import DOMAIN
from ortclip.graph.inference import Inferred, find_schema
from ortclip.graph.tensor import BOOL, FLOAT, FLOAT_TYPES, HALF_TYPES, INT64, Call, Operand, Tensor
from ortclip.iterables import postorder

# What a size is taken to be, where a choice between plans needs a number.
_TYPICAL_SIZE = 64
_TYPES = frozenset({*FLOAT_TYPES, BOOL, INT64, ir.DataType.INT32, ir.DataType.INT8, ir.DataType.UINT8})


@dataclass(frozen=True)
class Share:
    """An unknown size: that of each part, where another is cut into so many."""

    whole: Dim
    parts: int


def atoms_of(dims: Iterable[object]) -> list[Hashable]:
    return [atom for dim in dims if isinstance(dim, Symbol) for atom, _ in dim.powers]


def value_of(dim: Dim, atoms: Mapping[Hashable, int]) -> int:
    if isinstance(dim, int):
        return dim
    result = dim.coefficient
    for atom, power in dim.powers:
        guess = -(-value_of(atom.whole, atoms) // atom.parts) if isinstance(atom, Share) else _TYPICAL_SIZE
        result *= atoms.get(atom, guess) ** power
    return result


def typical(dim: Dim) -> int:
    return value_of(dim, {})


def volume(x: Tensor) -> Dim:
    return product(x.dims)


def operand(x: Tensor, index: int = 0) -> Tensor:
    """An input of the call that made `x`."""
    found = None if x.producer is None else x.producer.inputs[index]
    assert found is not None
    return found


def maker_of(x: Tensor) -> Call:
    assert x.producer is not None
    return x.producer


def operator_of(x: Tensor) -> str:
    return "" if x.producer is None else x.producer.operator


def unwidened(x: Tensor) -> Tensor:
    """The 16-bit tensor of which `x` is the float32 copy, or else `x`."""
    return operand(x) if operator_of(x) == "Cast" and x.dtype == FLOAT and operand(x).dtype in HALF_TYPES else x


def makers_of(call: Call) -> list[Call]:
    return [x.producer for x in call.operands if x is not None and x.producer is not None]


class Trace(Builder):
    """Each unknown size is measured once, on the first tensor that has it. All other shapes are computed from those.

    So no tensor is kept for its shape alone. A node that brings a new unknown size stays with the runtime.
    """

    def __init__(self, name: str, opset: int) -> None:
        super().__init__(name, opset)
        # For each unknown size, a vector of one element on the host.
        self.measured: dict[Hashable, Tensor] = {}
        self.left_to_runtime: set[Call] = set()
        # The patterns that were found and got no kernel.
        self.refusals: list[Decision] = []
        self._made: dict[Hashable, tuple[Tensor, ...]] = {}

    def emit(
        self,
        operator: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        outputs: int | Sequence[Inferred] = 1,
    ) -> tuple[Tensor, ...]:
        inputs = self.as_tensors(operator, operands)
        settings = {name: a.value if isinstance(a, ir.Attr) else a for name, a in (attributes or {}).items()}
        plain = all(isinstance(value, int | float | str | list | tuple | None) for value in settings.values())
        # An Identity is there to make an output of its own.
        is_known = operator.startswith(f"{DOMAIN}::") or find_schema(operator, self.opset) is not None
        if not plain or not is_known or operator in traits.RANDOM or operator == "Identity":
            return super().emit(operator, inputs, attributes, outputs)
        frozen = frozenset((name, tuple(a) if isinstance(a, list) else a) for name, a in settings.items())
        key = operator, inputs, frozen, outputs if isinstance(outputs, int) else len(outputs)
        if key not in self._made:
            self._made[key] = super().emit(operator, inputs, attributes, outputs)
        return self._made[key]

    def cast(self, tensor: Tensor, dtype: ir.DataType) -> Tensor:
        return super().cast(unwidened(tensor), ir.DataType(dtype))

    def decline(self, pattern: str, call: Call, reason: object) -> None:
        self.refusals.append(Decision(pattern, place_of(call.node), refusal=str(reason)))

    def reorder(self, wished: Iterable[Call]) -> None:
        """Each call comes where it is first wished for, or needed."""
        self.calls[:] = postorder(wished, lambda call: reversed(makers_of(call)))
        self.graph.extend(call.node for call in self.calls)

    def measure(self, x: Tensor, declared: Dims | None = None) -> None:
        """Takes note of the sizes that no tensor has had before, unless the graph declares them as known ones."""
        for axis, dim in enumerate(x.known_dims or ()):
            if self.knows([dim]):
                continue
            if x.producer is not None:
                self.left_to_runtime.add(x.producer)
            if declared is not None and len(declared) == x.rank and self.knows([declared[axis]]):
                self.assume(x, [*x.dims[:axis], declared[axis], *x.dims[axis + 1 :]])
                continue
            if not isinstance(dim, Symbol) or dim.atom is None:
                self.assume(x, [*x.dims[:axis], symbol(), *x.dims[axis + 1 :]])
            self.measured[atoms_of([x.dims[axis]])[0]] = self.Shape(x, start=axis, end=axis + 1)

    def knows(self, dims: Iterable[object]) -> bool:
        return all(atom in self.measured for atom in atoms_of(dims))

    def sizes(self, dims: Dims) -> Tensor:
        """A vector on the host."""
        return shapes.vector(self, *(dim if isinstance(dim, int) else self._size(dim) for dim in dims))

    def reshaped(self, x: Tensor, dims: Sequence[Dim]) -> Tensor:
        """To sizes that are known to hold as many elements."""
        while self.is_reshape(x):
            x = operand(x)
        if x.dims == (dims := tuple(dims)):
            return x
        fixed = [dim if isinstance(dim, int) else -1 for dim in dims]
        if fixed.count(-1) <= 1 and 0 not in fixed:
            return self.assume(self.Reshape(x, self.constant(fixed)), dims)
        return self.assume(self.Reshape(x, self.sizes(dims), allowzero=1), dims)

    def is_reshape(self, x: Tensor) -> bool:
        """Whether `x` is another shape of its operand, and the runtime has nothing to check about that."""
        if operator_of(x) != "Reshape" or x.producer in self.left_to_runtime:
            return False
        return None not in (x.known_dims, operand(x).known_dims) and volume(x) == volume(operand(x))

    def is_sum(self, call: Call) -> bool:
        return call.operator == "ReduceSum"

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if (call := x.producer) is not None and call.operator == "Transpose" and "perm" in call.attributes:
            x, order = operand(x), [call.attributes["perm"][axis] for axis in order]
        moving = [axis for axis in order if x.dims[axis] != 1]
        if moving == sorted(moving):
            return self.reshaped(x, [x.dims[axis] for axis in order])
        return self.Transpose(x, perm=list(order))

    def _size(self, dim: Symbol) -> Tensor:
        powers = dict(dim.powers)
        result, *others = (x for atom, x in self.measured.items() for _ in range(powers.get(atom, 0)))
        for factor in (*others, *([dim.coefficient] if dim.coefficient != 1 else [])):
            result = self.Mul(result, factor)
        return result


def is_plain(trace: Trace, x: Tensor) -> bool:
    """Whether it is a dense tensor of a common type, whose sizes are all measured."""
    dense = isinstance(x.value.type, ir.TensorType) and x.dtype in _TYPES
    return dense and x.known_dims is not None and 0 not in x.dims and trace.knows(x.dims)
