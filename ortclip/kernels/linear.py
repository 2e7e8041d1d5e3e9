"""Puts one kernel in place of a linear layer's products, with their transposes and their bias.

The runtime is only fast on weights that it can pack once, and slower still with a transposed left operand.
"""

import math

import onnx_ir as ir

from ortclip.kernels.rewriting import dims_of, is_float32, made_by, only_reader, replace, swaps_first_axes

# A smaller weight stays in the cache as it is, and packing it would cost more than it saves.
FEWEST_WEIGHTS = 2**15


def fuse_linear_layers(graph: ir.Graph, threads: int) -> None:
    for node in list(graph):
        if not node.domain and node.op_type in ("MatMul", "Gemm") and _suits(node):
            _fuse(node, threads)


def _rank(value: ir.Value | None) -> int:
    return len(dims_of(value) or ())


def _suits(node: ir.Node) -> bool:
    a, b, *rest = node.inputs
    unscaled = node.attributes.get_float("alpha", 1.0) == node.attributes.get_float("beta", 1.0) == 1
    if not (unscaled and is_float32(a) and is_float32(b) and _rank(a) >= 2 and _rank(b) == 2) or b is None:
        return False
    if any(_is_small(matrix) for matrix in (b, node.outputs[0])):  # a weight, or its gradient
        return False
    return not _untransposed(b)[0].is_initializer() and all(c is None or _is_bias(c, node.outputs[0]) for c in rest)


def _is_small(matrix: ir.Value) -> bool:
    dims = dims_of(matrix) or ()
    return None not in dims and math.prod(size or 0 for size in dims) < FEWEST_WEIGHTS


def _is_bias(value: ir.Value | None, of: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and None not in dims and dims == (dims_of(of) or (None,))[-1:]


def _untransposed(value: ir.Value) -> tuple[ir.Value, bool]:
    node = value.producer()
    source = node.inputs[0] if node is not None and _rank(value) == 2 and swaps_first_axes(node) else None
    return (value, False) if source is None else (source, True)


def _fuse(node: ir.Node, threads: int) -> None:
    left, right, *bias = (value for value in node.inputs if value is not None)
    (a, a_flipped), (b, b_flipped) = _untransposed(left), _untransposed(right)
    a_flipped ^= bool(node.attributes.get_int("transA"))
    b_flipped ^= bool(node.attributes.get_int("transB"))
    last, result = node, node.outputs[0]
    if not bias and (reader := only_reader(node)) is not None:
        others = [value for value in reader.inputs if value is not None and value is not result]
        if _rank(result) == 2 and swaps_first_axes(reader):  # the transpose of a b is that of b times that of a
            last, a, b, a_flipped, b_flipped = reader, b, a, not b_flipped, not a_flipped
        elif made_by(reader.outputs[0], "Add") and others and _is_bias(others[0], result):
            last, bias = reader, others
    replace(last, "Linear", [a_flipped, b_flipped, threads], [a, b, *bias])
