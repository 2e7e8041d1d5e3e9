"""Recognises the matmul of an activation and a weight, whether the weight holds floats or is quantized."""

from dataclasses import dataclass

import onnx_ir as ir

from ortclip.graph.tensor import FLOAT, FLOAT_TYPES, qualified_name
from ortclip.graph.traits import COPIES

_OF_FLOATS = ("MatMul", "Gemm", "com.microsoft::FusedMatMul")
# What may lie between a weight and its matmul.
KEEPING_A_MATRIX = COPIES | {"Transpose"}
_QUANTIZING = frozenset(
    f"{domain}{verb}Linear" for domain in ("", "com.microsoft::") for verb in ("Quantize", "Dequantize")
)
TRANSPOSES = ("transA", "transB")


@dataclass(frozen=True)
class WeightMatMul:
    # The node whose first output is the matmul, in floats.
    node: ir.Node
    # The activation, in floats.
    x: ir.Value
    weight: ir.Value
    # The numbers of inputs and outputs.
    sizes: tuple[int, int]
    dtype: ir.DataType
    # Nothing can be added to a quantized weight without rounding it away.
    is_quantized: bool = True
    # On which side the weight stands, and through which nodes it gets there.
    side: int = 1
    views: tuple[ir.Node, ...] = ()
    # Whether the weight is stored as [outputs, inputs], as PyTorch's Linear stores it.
    outputs_first: bool = False


def as_matmul(node: ir.Node) -> WeightMatMul | None:
    if len(node.inputs) < 2 or (x := node.inputs[0]) is None or (weight := node.inputs[1]) is None:
        return None
    match qualified_name(node):
        case operator if operator in _OF_FLOATS:
            return _of_floats(node, x, weight, 1) or _of_floats(node, weight, x, 0)
        case "com.microsoft::MatMulNBits" | "com.microsoft::MatMulBnb4" if weight.is_initializer():
            sizes = node.attributes.get_int("K", 0), node.attributes.get_int("N", 0)
            return WeightMatMul(node, x, weight, sizes, _type_of_scale(node, 2))
        case "com.microsoft::DynamicQuantizeMatMul":
            return _of_integers(node, x, weight)
        case "com.microsoft::MatMulIntegerToFloat":
            return _of_integers(node, _before(x, "DynamicQuantizeLinear"), weight)
        case "Mul":  # the scales, after dynamic quantization
            for integers in (_before(x, "Cast"), _before(weight, "Cast")):
                if (levels := _before(integers, "MatMulInteger")) is not None:
                    return _of_integers(
                        node, _before(levels, "DynamicQuantizeLinear"), _before(integers, "MatMulInteger", 1)
                    )
    return None


def _before(value: ir.Value | None, operator: str, index: int = 0) -> ir.Value | None:
    node = None if value is None else value.producer()
    return node.inputs[index] if node is not None and qualified_name(node) == operator and node.inputs[index:] else None


def _matrix(weight: ir.Value | None) -> tuple[int, int] | None:
    if weight is None or not weight.is_initializer() or weight.shape is None or len(weight.shape) != 2:
        return None
    rows, columns = weight.shape.numpy()
    return rows, columns


def _type_of_scale(node: ir.Node, index: int) -> ir.DataType:
    scale = node.inputs[index] if node.inputs[index:] else None
    return (scale and scale.dtype) or FLOAT


def _of_integers(node: ir.Node, x: ir.Value | None, weight: ir.Value | None) -> WeightMatMul | None:
    sizes = _matrix(weight)
    return None if x is None or weight is None or sizes is None else WeightMatMul(node, x, weight, sizes, FLOAT)


def _of_floats(node: ir.Node, x: ir.Value, weight: ir.Value, side: int) -> WeightMatMul | None:
    unknown_rank = (TRANSPOSES[1 - side], "transBatchA", "transBatchB")
    if node.domain and any(node.attributes.get_int(name) for name in unknown_rank):
        return None
    views: list[ir.Node] = []
    while (view := weight.producer()) and qualified_name(view) in KEEPING_A_MATRIX | _QUANTIZING:
        if not view.inputs or view.inputs[0] is None:
            return None
        weight, views = view.inputs[0], [view, *views]
    if (sizes := _matrix(weight)) is None:
        return None
    types = [weight.dtype]
    for view in views:
        if view.op_type == "DequantizeLinear":
            types = [_type_of_scale(view, 1)]
        elif view.op_type == "Cast":
            types.append(ir.DataType(view.attributes.get_int("to", 0)))
    if not all(dtype in FLOAT_TYPES for dtype in types):
        return None
    flips = sum(v.op_type == "Transpose" and list(v.attributes.get_ints("perm", [1, 0])) == [1, 0] for v in views)
    outputs_first = (flips + bool(node.attributes.get_int(TRANSPOSES[side])) + (side == 0)) % 2 == 1
    is_quantized = any(qualified_name(view) in _QUANTIZING for view in views)
    sizes = sizes[::-1] if outputs_first else sizes
    return WeightMatMul(node, x, weight, sizes, types[-1] or FLOAT, is_quantized, side, tuple(views), outputs_first)
