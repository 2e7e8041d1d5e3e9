"""Types and elementwise operators, as Triton spells them. 16-bit numbers are computed in float32 and rounded."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortclip.backends.gpu.schedule.loops import Expr
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, HALF_TYPES, INT64

_T = ir.DataType
# In source code, and in a kernel's signature. A truth value is a byte in memory.
TYPES = {
    FLOAT: ("tl.float32", "fp32"),
    DOUBLE: ("tl.float64", "fp64"),
    _T.FLOAT16: ("tl.float16", "fp16"),
    _T.BFLOAT16: ("tl.bfloat16", "bf16"),
    INT64: ("tl.int64", "i64"),
    _T.INT32: ("tl.int32", "i32"),
    _T.INT8: ("tl.int8", "i8"),
    _T.UINT8: ("tl.uint8", "u8"),
    BOOL: ("tl.int8", "i8"),
}

_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "And": "&", "Or": "|", "Xor": "^", "Equal": "=="}
_SIGNS |= {"Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{name: f"tl.{name.lower()}({{0}})" for name in ("Abs", "Exp", "Log", "Erf", "Floor", "Ceil")},
    **{name: f"device.{name.lower()}({{0}})" for name in ("Sqrt", "Tanh", "Softplus")},
    "Neg": "-{0}",
    "Not": "{0} == 0",
    "Where": "tl.where({0}, {1}, {2})",
    "Min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "Max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "Mod": "device.modulo({0}, {1})",
    "Pow": "device.power({0}, {1})",
    "Sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "Div": "device.divide({0}, {1})",
    "Reciprocal": "device.divide(tl.full((), 1, {0}.dtype), {0})",
    "IsNaN": "{0} != {0}",
    "Sigmoid": "1 / (1 + tl.exp(-{0}))",
    "Relu": "tl.where({0} < 0, 0, {0})",
    "LeakyRelu": "tl.where({0} < 0, {alpha} * {0}, {0})",
    "Elu": "tl.where({0} < 0, {alpha} * device.expm1({0}), {0})",
    "HardSigmoid": "tl.clamp({alpha} * {0} + {beta}, 0.0, 1.0, propagate_nan=tl.PropagateNan.ALL)",
}
_DEFAULTS = {"LeakyRelu": {"alpha": 0.01}, "Elu": {"alpha": 1.0}, "HardSigmoid": {"alpha": 0.2, "beta": 0.5}}
_INTERNAL = {"quotient": "{0} // {1}", "remainder": "{0} % {1}", "uniform": "device.uniform({0}, {1}, {2}, {3})"}
_INTERNAL |= {"exp2": "tl.exp2({0})", "fma": "device.fma({0}, {1}, {2})"}
_INTERNAL |= {"survives": "device.survives({0}, {1}, {2}, {3}, {4})"}
# The operators that the planner may put into a kernel.
ARITHMETIC = frozenset({*_FORMULAS, "Cast", "Clip"})


def literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def formula(x: Expr, names: Sequence[str]) -> str:
    """`names` hold its arguments."""
    if x.op == "constant":
        if x.dtype in HALF_TYPES:
            return narrowed(f"tl.full((), {literal(x.detail)}, tl.float32)", x.dtype)
        return f"tl.full((), {literal(x.detail)}, {'tl.int1' if x.dtype == BOOL else TYPES[x.dtype][0]})"
    if x.op == "Where":
        return _FORMULAS[x.op].format(*names)
    operands = [widened(name, arg.dtype) for name, arg in zip(names, x.args, strict=True)]
    if x.op == "Cast":
        wide = FLOAT if x.dtype in HALF_TYPES else x.dtype
        is_there = wide == (FLOAT if x.args[0].dtype in HALF_TYPES else x.args[0].dtype)
        text = operands[0] + ("" if is_there else " != 0" if wide == BOOL else f".to({TYPES[wide][0]})")
    else:
        template = None
        if x.op == "Div" and not x.dtype.is_floating_point():
            template = _INTERNAL["quotient"]
        elif x.op == "Div" and x.args[0].op == "Exp":  # a softmax is inexact already, and this is far quicker
            template = "{0} / {1}"
        settings = _DEFAULTS.get(x.op, {}) | dict(x.detail or ())
        text = (template or _INTERNAL.get(x.op) or _FORMULAS[x.op]).format(*operands, **settings)
    return narrowed(text, x.dtype)


def widened(text: str, dtype: ir.DataType) -> str:
    return {_T.FLOAT16: f"{text}.to(tl.float32)", _T.BFLOAT16: f"device.from_bfloat16({text})"}.get(dtype, text)


def narrowed(text: str, dtype: ir.DataType) -> str:
    simple = text if text.isidentifier() else f"({text})"
    return {_T.FLOAT16: f"{simple}.to(tl.float16)", _T.BFLOAT16: f"device.to_bfloat16({text})"}.get(dtype, text)
