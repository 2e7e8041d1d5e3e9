"""A convolution's weight gradient, which a step spells as a convolution with batch and channels swapped."""

from typing import NamedTuple

import onnx_ir as ir

from ortclip.autodiff.rules.convolution import Window
from ortclip.fusion.patterns.nodes import dims_of, integers_of, order_of, source_of
from ortclip.fusion.regions import stage_of


class ConvWeightGrad(NamedTuple):
    x: ir.Value
    dy: ir.Value
    window: Window
    group: int


def conv_weight_grad_ending_in(last: ir.Node) -> ConvWeightGrad | None:
    """The exact inverse of `conv_weight_grad` in autodiff."""
    crop = _source(last, "Slice") if _swaps_first_axis(last) and stage_of(last) == "backward" else None
    conv = crop and _source(crop, "Conv")
    if not (crop and conv and len(conv.inputs) == 2 and "auto_pad" not in conv.attributes):
        return None
    turned, first = _source(conv, "Transpose", 1), _source(conv, "Transpose")
    if (group := conv.attributes.get_int("group", 1)) > 1:
        merged = _source(conv, "Reshape")
        middle = merged and _source(merged, "Transpose")
        first = _source(middle, "Reshape") if middle and _swaps_first_axis(middle, 2) else None
    elif not _swaps_first_axis(first):
        return None
    x, dy = (node.inputs[0] if node else None for node in (first, turned))
    dims, by_channel = dims_of(x) or (), dims_of(conv.inputs[0]) or (None,)
    if x is None or dy is None or len(dims) < 3 or not _swaps_first_axis(turned):
        return None
    if dims[1] is None or by_channel[0] != dims[1] // group:
        return None
    match [integers_of(value) for value in crop.inputs[1:]]:
        case [starts, list(kernel), axes] if starts == [0] * (len(dims) - 2) and axes == list(range(2, len(dims))):
            window = Window.of(kernel, *map(conv.attributes.get_ints, ("dilations", "strides", "pads")))
            return ConvWeightGrad(x, dy, window, group) if min(kernel) > 0 else None
    return None


def _source(node: ir.Node, op_type: str, index: int = 0) -> ir.Node | None:
    """Where 16 bits are imitated, each node's result is cast there and back. The last one's is all that matters."""
    widening = source_of(node, "Cast", index)
    narrowing = widening and source_of(widening, "Cast")
    return source_of(narrowing, op_type) if narrowing else source_of(node, op_type, index)


def _swaps_first_axis(node: ir.Node | None, other: int = 1) -> bool:
    """Whether the node exchanges the first axis with this one, and moves no more."""
    order = order_of(node)
    return order == [other, *range(1, other), 0, *range(other + 1, len(order))]
