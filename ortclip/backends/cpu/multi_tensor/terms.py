"""Reads a local function as expressions over the elements of one tensor, its sums, and numbers that all calls share."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.fusion.patterns.nodes import dims_of
from ortclip.fusion.regions import Declined
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT
from ortclip.graph.traits import COMPARISONS, ELEMENTWISE, LOGIC, constant_of

SUMS = ("ReduceSum", "ReduceSumSquare")


class Scope(enum.IntEnum):
    """A term has one value for all calls, for each call, or for each element."""

    SHARED = enum.auto()
    TENSOR = enum.auto()
    ELEMENT = enum.auto()


@dataclass(frozen=True, eq=False)
class Term:
    # A standard operator, or "Input". The sums are over a whole tensor, in float64.
    operation: str
    dtype: ir.DataType
    scope: Scope
    operands: tuple["Term", ...] = ()
    constant: Array | None = None


@dataclass(frozen=True, eq=False)
class Store:
    """An output that is a tensor, and the input whose memory it may take."""

    value: Term
    over: Term


# The tensor's number of elements.
SIZE = Term("Size", DOUBLE, Scope.TENSOR)


def read_body(function: ir.Function, calls: Sequence[ir.Node]) -> tuple[list[Term], list[Term]]:
    """The inputs and the outputs. A saved function has no types, so its calls tell what the inputs are."""
    if any((len(call.inputs), len(call.outputs)) != (len(function.inputs), len(function.outputs)) for call in calls):
        raise Declined("a call leaves out an argument or a result")
    terms: dict[ir.Value | None, Term] = {
        value: _input([call.inputs[index] for call in calls]) for index, value in enumerate(function.inputs)
    }
    for node in function:
        terms[node.outputs[0]] = _term(node, [terms.get(value) for value in node.inputs])
    return [terms[value] for value in function.inputs], [terms[value] for value in function.outputs]


def in_order(roots: Iterable[Term], is_given: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """All that the roots need, with each term after its operands. The walk stops at what is given."""
    order: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in order:
            for operand in () if is_given(term) else term.operands:
                visit(operand)
            order[term] = None

    for root in roots:
        visit(root)
    return list(order)


def applied(operation: str, *operands: Term, dtype: ir.DataType | None = None) -> Term:
    if operation in COMPARISONS | LOGIC | {"IsNaN"}:
        dtype = BOOL
    dtype = dtype or operands[operation == "Where"].dtype
    return Term(operation, dtype, max(operand.scope for operand in operands), operands)


def _input(arguments: Sequence[ir.Value | None]) -> Term:
    match list({value.dtype for value in arguments if value is not None} - {None}):
        case [ir.DataType() as dtype] if all(dims_of(value) == () for value in arguments):
            return Term("Input", dtype, Scope.SHARED)
        case [ir.DataType.FLOAT] if None not in arguments and any(map(dims_of, arguments)):
            return Term("Input", FLOAT, Scope.ELEMENT)
    raise Declined("an argument is neither a single number nor a float32 tensor")


def _constant(data: Array) -> Term:
    return Term("Constant", ir.DataType.from_numpy(data.dtype), Scope.SHARED, constant=data)


def _term(node: ir.Node, given: Sequence[Term | None]) -> Term:
    """Operators that are short for others are spelled out, so that the kernel needs few."""
    if node.domain or any(attribute.is_ref() for attribute in node.attributes.values()):
        raise Declined(f"its body has the operator {node.op_type}")
    operands = [term for term in given if term is not None]
    match node.op_type, operands:
        case "Constant", [] if (data := constant_of(node.outputs[0], 1)) is not None and data.ndim == 0:
            return _constant(data)
        case "Identity", [x]:
            return x
        case "Cast", [x]:
            return _cast(x, ir.DataType(node.attributes.get_int("to", 0)))
        case "Clip", [x, *_] if x.dtype in (FLOAT, DOUBLE) and not node.attributes:
            limits, (low, high) = np.finfo(x.dtype.numpy()), [*given, None, None][1:3]
            raised = applied("Max", x, low or _constant(np.array(limits.min)))
            return applied("Min", raised, high or _constant(np.array(limits.max)))
        case "Reciprocal", [x]:
            return applied("Div", _constant(np.ones((), x.dtype.numpy())), x)
        case "Pow", [x, exponent] if exponent.constant in (2, 3):
            return _folded("Mul", [x] * int(exponent.constant))
        case "Sum" | "Min" | "Max", _:
            return _folded("Add" if node.op_type == "Sum" else node.op_type, operands)
        case operation, _ if operation in ELEMENTWISE and operation != "IsInf" and not node.attributes:
            return applied(operation, *operands)
        case operation, [x] if x.scope == Scope.ELEMENT and set(node.attributes) <= {"keepdims"}:
            return _cast(_reduction(operation, x), x.dtype)
    raise Declined(f"its body has the operator {node.op_type}")


def _folded(operation: str, operands: Sequence[Term]) -> Term:
    result, *rest = operands
    for other in rest:
        result = applied(operation, result, other)
    return result


def _cast(x: Term, dtype: ir.DataType) -> Term:
    return x if x.dtype == dtype else applied("Cast", x, dtype=dtype)


def _reduction(operation: str, x: Term) -> Term:
    match operation:
        case "ReduceSum" if x.dtype == DOUBLE and x.operation == "Mul" and x.operands[0] is x.operands[1]:
            return _reduction("ReduceSumSquare", x.operands[0])
        case "ReduceSum" | "ReduceSumSquare":
            is_widened = x.dtype == DOUBLE and x.operation == "Cast"
            return Term(operation, DOUBLE, Scope.TENSOR, x.operands if is_widened else (x,))
        case "ReduceMean":
            return applied("Div", _reduction("ReduceSum", x), SIZE)
        case "ReduceL1":
            return _reduction("ReduceSum", applied("Abs", x))
        case "ReduceL2":
            return applied("Sqrt", _reduction("ReduceSumSquare", x))
    raise Declined(f"its body has the operator {operation}")
