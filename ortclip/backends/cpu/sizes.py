"""Computes the shapes of values that a kernel will not store, from the shapes of their operands."""

import functools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortclip.fusion.patterns.nodes import dims_of, is_a, operands_of, order_of, rank_of
from ortclip.graph.editor import Editor, replace
from ortclip.graph.traits import ELEMENTWISE, SHAPE_READERS

_KEEPING = ("Softmax", "LogSoftmax", "Trilu")


def spare_shapes(edit: Editor, unstored: Collection[ir.Value]) -> None:
    """Afterwards nothing asks these values for their shapes, if their operators are known here."""

    @functools.cache
    def sizes(x: ir.Value) -> ir.Value:
        if (dims := dims_of(x)) and None not in dims:
            return edit.view("Identity", edit.initializer("fused/sizes", np.array(dims, np.int64)))
        if (node := x.producer()) is None or x not in unstored or not _has_formula(node):
            return edit.view("Shape", x)
        operands = [(sizes(y), rank_of(y)) for y in _shaping(node)]
        with edit.after(node):
            return _formula(edit, node, operands)

    for x in [x for x in unstored if _has_formula(x.producer())]:
        for reader in [node for node in x.consumers() if is_a(node, *SHAPE_READERS)]:
            whole, start, end = sizes(x), reader.attributes.get_int("start", 0), reader.attributes.get_int("end")
            with edit.before(reader):
                if reader.op_type == "Size":
                    replace(reader, [edit.ReduceProd(whole, keepdims=0)])
                else:
                    replace(reader, [edit.Slice(whole, [start], [rank_of(x) if end is None else end])])


def _has_formula(node: ir.Node | None) -> bool:
    if node is None or any(dims_of(x) is None for x in (*_shaping(node), node.outputs[0])):
        return False
    if node.op_type == "MatMul" and min(map(rank_of, node.inputs)) < 2:
        return False
    return is_a(node, *ELEMENTWISE, *_KEEPING, "Transpose", "MatMul", "Gemm", "GatherElements", "Expand")


def _shaping(node: ir.Node) -> list[ir.Value]:
    """The operands whose shapes count."""
    operands = operands_of(node)
    if node.op_type == "GatherElements":
        return operands[1:]
    if node.op_type == "Gemm":
        return operands[:2]
    if node.op_type in (*_KEEPING, "Expand"):
        return operands[:1]
    return [x for x in operands if dims_of(x) != ()] or operands[:1]


def _formula(edit: Editor, node: ir.Node, operands: list[tuple[ir.Value, int]]) -> ir.Value:
    """Each operand is a shape, with its length."""
    rank = rank_of(node.outputs[0])
    if order := order_of(node):
        return edit.Gather(operands[0][0], order)
    if node.op_type == "Gemm":
        axes = node.attributes.get_int("transA", 0), 1 - node.attributes.get_int("transB", 0)
        return edit.Concat(*(edit.Gather(x, [axis]) for (x, _), axis in zip(operands, axes, strict=True)), axis=0)
    shapes = [x if length == rank else edit.Concat([1] * (rank - length), x, axis=0) for x, length in operands]
    if node.op_type == "MatMul":  # the axis that is summed over is the last of one, and the last but one of the other
        shapes = [edit.Where(edit.Equal(list(range(rank)), rank - 1 - side), 1, x) for side, x in enumerate(shapes)]
    if node.op_type == "Expand":
        wanted = operands_of(node)[1]
        shapes.append(edit.Concat(edit.Expand([1], edit.Sub([rank], edit.Shape(wanted))), wanted, axis=0))
    return functools.reduce(lambda a, b: edit.Where(edit.Equal(a, 1), b, a), shapes)
