"""Python's arithmetic on sizes and on the results of `item`.

The exporter divides towards zero and works in float32, so that `-(-n // 8)` or `int(n * 0.7)` can be off by one.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from onnxscript.function_libs.torch_lib import ops
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ortclip.torch.internals import pytree
from ortclip.torch.operators.formulas import Untranslatable, formula

op: Any = opset20
_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
# Under this key, the float32 that the exporter expects of a number keeps its float64.
_EXACT = "ortclip.exact"


def _is_float(x: Any) -> bool:
    return isinstance(x, float | torch.SymFloat) or (isinstance(x, ir.Value) and x.dtype in (_FLOAT, _DOUBLE))


def _exact(x: Any) -> Any:
    if not isinstance(x, ir.Value):
        return op.Constant(value=ir.tensor(float(x), _DOUBLE))
    return x.meta[_EXACT] if _EXACT in x.meta else op.Cast(x, to=_DOUBLE)


def as_number(exact: Any) -> Any:
    """A Python float, from its value in float64."""
    narrow = op.Cast(exact, to=_FLOAT)
    narrow.meta[_EXACT] = exact
    return narrow


def _as_tensor(x: Any, dtype: int = _FLOAT, **options: Any) -> Any:
    return _exact(x) if dtype == _DOUBLE else ops.core.aten_scalar_tensor(x, dtype, **options)


def _in_float64(name: str) -> Callable[..., Any]:
    return lambda *operands: as_number(getattr(op, name)(*map(_exact, operands)))


def _like_its_operands(name: str, *, compares: bool = False) -> Callable[..., Any]:
    def translation(*operands: Any) -> Any:
        if not any(map(_is_float, operands)):
            return getattr(op, name)(*operands)
        result = getattr(op, name)(*map(_exact, operands))
        return result if compares else as_number(result)

    return translation


def _whole(rounded: Callable[[Any], Any]) -> Callable[..., Any]:
    def translation(x: Any, digits: int | None = None) -> Any:
        if digits is not None:
            raise Untranslatable("ONNX cannot round to decimal digits")
        return op.Cast(rounded(_exact(x)), to=_INT64)

    return translation


def _unequal(a: Any, b: Any) -> Any:
    return op.Not(TRANSLATIONS[operator.eq](a, b))


def _sum(*terms: Any) -> Any:
    return functools.reduce(op.Add, pytree.tree_leaves(terms))


@formula(operator.floordiv)
def floor_divide(a: Any, b: Any) -> Any:
    """An exact division is the same in either direction."""
    if _is_float(a) or _is_float(b):
        raise Untranslatable("ONNX has no floor division of floats")
    return NotImplemented if statically_known_true(a >= 0) and statically_known_true(b > 0) else (a - a % b) // b


@formula(operator.mod)
def remainder(a: Any, b: Any) -> Any:
    if _is_float(a) or _is_float(b):
        raise Untranslatable("ONNX's remainder of floats has the sign of the dividend")
    return NotImplemented


_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Pow": operator.pow}
_OTHERS = {"Neg": operator.neg, "Abs": operator.abs, "Max": torch.sym_max, "Min": torch.sym_min}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **{target: _like_its_operands(name) for name, target in (_ARITHMETIC | _OTHERS).items()},
    **{target: _like_its_operands(name, compares=True) for name, target in _COMPARISONS.items()},
    operator.ne: _unequal,
    torch.ops.aten.scalar_tensor.default: _as_tensor,
    torch.ops.aten.sym_numel.default: lambda x: op.Size(x),
    operator.truediv: _in_float64("Div"),
    torch.sym_float: _in_float64("Identity"),
    torch.sym_sqrt: _in_float64("Sqrt"),
    torch.sym_sum: _sum,
    math.floor: _whole(op.Floor),
    math.ceil: _whole(op.Ceil),
    math.trunc: _whole(lambda x: x),
    round: _whole(op.Round),
}
