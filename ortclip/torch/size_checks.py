"""Writes into a model the conditions on sizes that its trace assumed, so that any host refuses an unfit batch."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import sympy  # type: ignore[import-untyped]

from ortclip.errors import Error
from ortclip.graph.editor import Editor
from ortclip.graph.lookups import CONDITION
from ortclip.torch.module.size_conditions import Sizes

_DIRECT = {
    **{name: name for name in ("Add", "Mul", "Pow", "Max", "Min", "Abs", "And", "Or", "Not")},
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "Div"),
    **dict.fromkeys(("FloatPow", "PowByNatural"), "Pow"),
    **dict.fromkeys(("FloorToInt", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "StrictGreaterThan": "Greater",
    "LessThan": "LessOrEqual",
    "GreaterThan": "GreaterOrEqual",
    "ToFloat": "Identity",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}
_SPELT_OUT: dict[str, Callable[..., Any]] = {
    "Unequality": lambda op, a, b: op.Not(op.Equal(a, b)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda op, a, b: op.Floor(op.Div(a, b))),
    **dict.fromkeys(("Mod", "PythonMod"), lambda op, a, b: op.Sub(a, op.Mul(b, op.Floor(op.Div(a, b))))),
    "TruncToInt": lambda op, a: op.Mul(op.Sign(a), op.Floor(op.Abs(a))),
}


def check_sizes(model: ir.Model, sizes: Sizes) -> str:
    """Returns the conditions in words, or nothing if the inputs' declared shapes say all."""
    axes = [(x, axis, str(dim)) for x in model.graph.inputs for axis, dim in enumerate(x.shape or ())]
    formulas = {str(equal): equal for equal in sizes.equals if isinstance(equal, sympy.Expr) and equal.free_symbols}
    symbols = {(x, axis): sympy.Symbol(f"{x.name}.shape[{axis}]") for x, axis, _ in axes}
    named = {
        formulas[dim]: symbols[x, axis]
        for x, axis, dim in reversed(axes)
        if dim in formulas and formulas[dim].is_Symbol
    }
    derived = [
        sympy.Eq(symbols[x, axis], formulas[dim]) for x, axis, dim in axes if formulas.get(dim) not in (None, *named)
    ]
    conditions = [c.xreplace(named) for c in (*sizes.conditions(), *derived)]
    conditions = [c for c in conditions if c.free_symbols and c.free_symbols <= set(symbols.values())]
    if not conditions:
        return ""
    op, text = Editor(model), " and ".join(map(_in_words, conditions))
    readers = {x: list(x.uses()) for x in model.graph.inputs if x.dtype != ir.DataType.BOOL}
    with op.before(model.graph[0], "sizes"):
        known = {s: op.Cast(op.Gather(op.Shape(x), axis), to=ir.DataType.DOUBLE) for (x, axis), s in symbols.items()}
        holds = functools.reduce(op.And, (_computed(op, condition, known) for condition in conditions))
        # ONNX has no assertion. This is 0, or an error that bears the node's name.
        zero = op.Gather([0], op.Cast(op.Not(holds), to=ir.DataType.INT64))
        if (node := zero.producer()) is not None:
            node.name = CONDITION + text
        for x, uses in readers.items():
            checked = op.Add(x, op.Cast(zero, to=x.dtype))
            checked.type, checked.shape = x.type, x.shape
            for reader, index in uses:
                reader.replace_input_with(index, checked)
    return text


def _computed(op: Editor, formula: Any, known: dict[Any, ir.Value]) -> Any:
    """In float64, which holds any size exactly."""
    if formula.is_Symbol:
        return known[formula]
    if formula.is_Number:
        return op.Constant(value=ir.tensor(float(formula), ir.DataType.DOUBLE))
    kind, operands = type(formula).__name__, [_computed(op, x, known) for x in formula.args]
    if kind in _SPELT_OUT:
        return _SPELT_OUT[kind](op, *operands)
    if kind not in _DIRECT:
        raise Error(f"The module's code depends on {formula}, which a step cannot check. Use ORTModule.")
    apply = getattr(op, _DIRECT[kind])
    return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)


def _in_words(condition: Any) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
