"""One kernel for the convolutions whose weights change: forward, input gradient and weight gradient.

The runtime is only fast on weights that it can repack once, and it works through a batch one image at a time.
"""

from ortclip.fusion.canonical.intrinsics import CONV_WEIGHT_GRAD
from ortclip.fusion.canonical.trace import operand
from ortclip.fusion.patterns.nodes import is_float32, operands_of
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.tensor import Call

_AXES = 3
_UNLIMITED = 2**62


class Convolution(Region):
    pass


def convolution(call: Call) -> Convolution:
    x, w, given = operand(call.outputs[0]), operand(call.outputs[0], 1), call.attributes
    if not (is_float32(x.value) and is_float32(w.value) and 0 < (rank := w.rank - 2) <= _AXES):
        raise Declined(f"its operands are not float32 images with at most {_AXES} spatial axes")
    if given.get("auto_pad", "").startswith("SAME") or "output_shape" in given:
        raise Declined("its padding is not explicit")
    if w.value.is_initializer():
        raise Declined("its weight is frozen, and the runtime packs that once")
    is_transposed, is_gradient = call.operator == "ConvTranspose", call.operator == CONV_WEIGHT_GRAD
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = given.get("pads", [0] * 2 * rank)
    extra = given.get("output_padding", [0 if is_transposed else _UNLIMITED] * rank)
    if is_gradient:
        strides, dilations, extra = dilations, strides, given["kernel"]
    axes = [(1, 1, 0, 0, int(not is_transposed))] * (_AXES - rank)
    axes += zip(strides, dilations, pads[:rank], pads[rank:], extra, strict=True)
    geometry = [is_transposed, given.get("group", 1), is_gradient, *(n for axis in axes for n in axis)]
    return Convolution(nodes=[call.node], inputs=operands_of(call.node), outputs=call.node.outputs, settings=geometry)
