"""One kernel for the convolutions whose weights change: forward, input gradient and weight gradient.

The runtime is only fast on weights that it can repack once, and it works through a batch one image at a time.
"""

from ortclip.backends.cpu.matmul import View, rounded_result
from ortclip.fusion.canonical.intrinsics import CONV_WEIGHT_GRAD
from ortclip.fusion.canonical.trace import operand
from ortclip.fusion.patterns.nodes import is_float32, operands_of
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.tensor import Call, Tensor

_AXES = 3
_UNLIMITED = 2**62


class Convolution(Region):
    pass


def convolution(plan: Plan, call: Call) -> Convolution:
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
    image, weight, y = _operand(plan, x), _operand(plan, w), rounded_result(plan, call.outputs[0])
    roundings = image.read_as, weight.read_as, y.rounding or 0
    stored = [view.stored.value for view in (image, weight, y)]
    return Convolution(
        nodes=list(dict.fromkeys((*image.nodes, *weight.nodes, call.node, *y.nodes))),
        inputs=[*stored[:2], *operands_of(call.node)[2:]],
        outputs=stored[2:],
        settings=[is_transposed, given.get("group", 1), is_gradient, *roundings, *(n for axis in axes for n in axis)],
        narrowable=stored,
    )


def _operand(plan: Plan, x: Tensor) -> View:
    view = View.of_operand(plan, x, scales=False)
    return view if len(view.links) == 1 and view.rounding else View.of(x)
