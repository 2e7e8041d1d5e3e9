"""Writes into a model the conditions that its trace assumed, so that any host refuses an unfit batch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir
import sympy  # type: ignore[import-untyped]
import torch

from ortclip.errors import Error, listing
from ortclip.graph.editor import Editor
from ortclip.graph.lookups import CONDITION
from ortclip.torch.module.sizes import formula_of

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


def check_sizes(model: ir.Model, graph: torch.fx.Graph) -> str:
    """Returns the conditions in words, or nothing if the inputs' declared shapes say all.

    `graph` is the model's source. Its last inputs are the model's.
    """
    inputs = list(model.graph.inputs)
    traced = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    shapes = {x: fake.shape for x, fake in zip(inputs, traced[len(traced) - len(inputs) :], strict=True)}
    formulas = {(x, axis): sympy.sympify(formula_of(size)) for x in inputs for axis, size in enumerate(shapes[x])}
    symbols = {(x, axis): sympy.Symbol(f"{x.name}.shape[{axis}]") for x, axis in formulas}
    named = {formula: symbols[place] for place, formula in reversed(formulas.items()) if formula.is_Symbol}
    derived = [sympy.Eq(symbols[place], formula) for place, formula in formulas.items() if not formula.is_Atom]
    conditions = [c.xreplace(named) for c in (*_guards(traced[0].fake_mode.shape_env), *derived)]
    conditions = [c for c in conditions if c.free_symbols and c.free_symbols <= set(symbols.values())]
    if not conditions:
        return ""
    op, text = Editor(model), " and ".join(map(_in_words, conditions))
    readers = {x: list(x.uses()) for x in inputs if x.dtype != ir.DataType.BOOL}
    with op.before(model.graph[0], "sizes"):
        known = {s: op.Cast(op.Gather(op.Shape(x), axis), to=ir.DataType.DOUBLE) for (x, axis), s in symbols.items()}
        zero = _asserted(op, functools.reduce(op.And, (_computed(op, c, known) for c in conditions)), text)
        for x, uses in readers.items():
            checked = _after(op, x, zero)
            for reader, index in uses:
                reader.replace_input_with(index, checked)
    return text


def check_values(model: ir.Model, results: int, operators: Sequence[str]) -> None:
    """The model's last output counts the values that these operators refuse. Its `results` now need that to be 0."""
    op, outputs = Editor(model), model.graph.outputs
    count = outputs.pop()
    with op.after(model.graph[-1], "values"):
        zero = _asserted(op, op.Equal(count, 0), f"values that are fit for {listing(dict.fromkeys(operators))}")
        for index, y in enumerate(outputs[:results]):
            outputs[index] = y if y.dtype == ir.DataType.BOOL else _after(op, y, zero)


def _guards(shape_env: Any) -> Iterable[Any]:
    """PyTorch records a guard whenever traced code looks at a size."""
    deferred = (check for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
    return dict.fromkeys(shape_env.replace(check.expr) for check in (*shape_env.guards, *deferred))


def _asserted(op: Editor, holds: ir.Value, text: str) -> ir.Value:
    """ONNX has no assertion. This is 0, or an error that bears the node's name."""
    zero: ir.Value = op.Gather([0], op.Cast(op.Not(holds), to=ir.DataType.INT64))
    if (node := zero.producer()) is not None:
        node.name = CONDITION + text
    return zero


def _after(op: Editor, x: ir.Value, zero: ir.Value) -> ir.Value:
    checked: ir.Value = op.Add(x, op.Cast(zero, to=x.dtype))
    checked.type, checked.shape = x.type, x.shape
    return checked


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
