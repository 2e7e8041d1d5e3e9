"""Puts one kernel in place of the convolutions whose weights change: forward, input gradient and weight gradient.

The runtime is only fast on weights that it can repack once, and it works through a batch one image at a time.
"""

import onnx_ir as ir

from ortclip.backends.cpu.rewriting import (
    constant_of,
    dims_of,
    is_float32,
    made_by,
    only_reader,
    replace,
    swaps_first_axes,
)

_AXES = 3
_UNLIMITED = 2**62


def fuse_convolutions(graph: ir.Graph) -> None:
    for node in list(graph):
        if not node.domain and node.op_type in ("Conv", "ConvTranspose") and _suits(node):
            _fuse(node)


def _suits(node: ir.Node) -> bool:
    x, w, *_ = node.inputs
    explicit = (
        not node.attributes.get_string("auto_pad", "").startswith("SAME") and "output_shape" not in node.attributes
    )
    if not (explicit and is_float32(x) and is_float32(w)) or w is None or w.is_initializer():
        return False
    return 2 < len(dims_of(w) or ()) <= 2 + _AXES


def _fuse(node: ir.Node) -> None:
    rank, transposed = len(dims_of(node.inputs[1]) or ()) - 2, node.op_type == "ConvTranspose"
    operands, swapped = [value for value in node.inputs if value is not None], []
    for index in (0, 1):
        source = operands[index].producer()
        swapped.append(swaps_first_axes(source))
        if source is not None and swapped[-1] and source.inputs[0] is not None:
            operands[index] = source.inputs[0]
    last, extra = node, node.attributes.get_ints("output_padding", [0 if transposed else _UNLIMITED] * rank)
    if not transposed and (crop := only_reader(last)) and (ends := _cropped_to(crop, rank)):
        last, extra = crop, ends
    swapped.append(swaps_first_axes(reader := only_reader(last)))
    last = reader if reader is not None and swapped[-1] else last

    strides, dilations = (node.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attributes.get_ints("pads", [0] * 2 * rank)
    axes = [(1, 1, 0, 0, int(not transposed))] * (_AXES - rank)
    axes += zip(strides, dilations, pads[:rank], pads[rank:], extra, strict=True)
    geometry = [transposed, node.attributes.get_int("group", 1), *swapped, *(n for axis in axes for n in axis)]
    replace(last, "Convolution", geometry, operands)


def _cropped_to(node: ir.Node, rank: int) -> list[int] | None:
    """The ends of a Slice that keeps the start of each spatial axis."""
    bounds = [constant_of(value) for value in node.inputs[1:]] if made_by(node.outputs[0], "Slice") else []
    match [None if bound is None else bound.tolist() for bound in bounds]:
        case [starts, list(ends), axes] if starts == [0] * rank and axes == list(range(2, 2 + rank)) and min(ends) > 0:
            return ends
    return None
