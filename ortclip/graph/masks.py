"""Dropout that a model spells out with a random mask, as Dropout2d and stochastic depth are exported."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortclip.graph.dataflow import remove_unread
from ortclip.graph.editor import Editor, Use
from ortclip.graph.traits import VIEWS, behind, scalar_of

_SPREADS = VIEWS | {"Expand", "Tile"}


class _Mask(NamedTuple):
    value: ir.Value
    # The share of ones in it, and a draw for which it is all ones.
    kept: float
    keeping_draw: float


def keep_everything(edit: Editor, draw: ir.Node) -> None:
    """If the draw only makes a mask of fixed odds that multiplies something, that is neither masked nor rescaled.

    Other randomness, such as a variational autoencoder's noise, belongs to the model and stays.
    """
    if draw.domain or (mask := _mask_of(draw)) is None or not 0 < mask.kept <= 1:
        return
    uses = list(_readers(mask.value))
    scalings = [node for node, _ in uses if _rescaled(node, mask.kept) is not None]
    products = [use for use in uses if use[0] not in scalings] + [u for n in scalings for u in _readers(n.outputs[0])]
    if not products or any(node.op_type != "Mul" for node, _ in products):
        return
    for product, index in products if not scalings else ():
        other = product.inputs[1 - index]
        around = [None if other is None else other.producer(), *product.successors()]
        scalings += [node for node in around if node is not None and _rescaled(node, mask.kept) is not None][:1]
    for node in dict.fromkeys(scalings):
        with edit.after(node):
            _replace(edit, node, edit.Identity(_rescaled(node, mask.kept)))
    with edit.after(draw):
        _replace(edit, draw, _filled(edit, draw, mask.keeping_draw))


def _mask_of(draw: ir.Node) -> _Mask | None:
    if draw.op_type == "Bernoulli":
        odds = _number(draw.inputs[0])
        return None if odds is None else _Mask(draw.outputs[0], odds, 1)
    if draw.op_type not in ("RandomUniform", "RandomUniformLike"):
        return None
    uses = list(_readers(draw.outputs[0]))
    if len(uses) != 1 or (draw.attributes.get_float("low", 0), draw.attributes.get_float("high", 1)) != (0, 1):
        return None
    [(node, index)] = uses
    if len(node.inputs) != 2 or (number := _number(node.inputs[1 - index])) is None:
        return None
    if node.op_type == "Add" and [reader.op_type for reader in node.successors()] == ["Floor"]:
        return _Mask(node.successors()[0].outputs[0], number, 1.5 - number)
    if node.op_type.startswith(("Less", "Greater")):
        keeps_below = node.op_type.startswith("Less") == (index == 0)
        return _Mask(node.outputs[0], number, -1) if keeps_below else _Mask(node.outputs[0], 1 - number, 2)
    return None


def _readers(value: ir.Value) -> Iterator[Use]:
    for node, index in value.uses():
        if node.op_type not in _SPREADS:
            yield node, index
        elif index == 0:
            yield from _readers(node.outputs[0])


def _number(value: ir.Value | None) -> float | None:
    """The one number that fills a constant."""
    if value is None:
        return None
    node = (value := behind(value, _SPREADS)).producer()
    if node is not None and node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return 0 if fill is None else float(fill.numpy().item())
    return scalar_of(value)


def _rescaled(node: ir.Node, kept: float) -> ir.Value | None:
    """The x of x / kept."""
    wanted = {"Div": {1: kept}, "Mul": dict.fromkeys((0, 1), 1 / kept)}.get(node.op_type, {})
    for index, factor in wanted.items():
        if math.isclose(_number(node.inputs[index]) or 0, factor, rel_tol=4e-3):  # it may be in bfloat16
            return node.inputs[1 - index]
    return None


def _filled(edit: Editor, draw: ir.Node, number: float) -> ir.Value:
    """One number, in the shape and the type of the draw."""
    like, dtype = next(iter(draw.inputs), None), draw.attributes.get_int("dtype")
    if like is not None and dtype is None:
        return edit.Expand(edit.like(number, like), edit.Shape(like))
    sizes = list(draw.attributes.get_ints("shape", ())) if like is None else edit.Shape(like)
    return edit.Expand(np.asarray(number, ir.DataType(dtype or ir.DataType.FLOAT).numpy()), sizes)


def _replace(edit: Editor, node: ir.Node, result: ir.Value) -> None:
    edit.substitute(node.outputs[0], result)
    remove_unread(node.outputs[0])
