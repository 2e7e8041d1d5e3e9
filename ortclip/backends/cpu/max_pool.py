"""A kernel for MaxPool with indices. The runtime is quick only without them."""

from ortclip.fusion.patterns.nodes import is_float32, operands_of
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.tensor import Call

_AXES = 3


class MaxPoolWithIndices(Region):
    pass


def max_pool(call: Call) -> MaxPoolWithIndices | None:
    node, given = call.node, call.attributes
    if len(node.outputs) < 2:
        return None
    rank = len(kernel := given["kernel_shape"])
    if not is_float32(node.inputs[0]) or rank > _AXES:
        raise Declined(f"its operand is not a float32 image with at most {_AXES} spatial axes")
    if (
        given.get("auto_pad", "NOTSET") != "NOTSET"
        or given.get("storage_order")
        or max(given.get("dilations", [1])) > 1
    ):
        raise Declined("it is dilated, pads by itself or counts by columns")
    strides, pads = given.get("strides", [1] * rank), given.get("pads", [0] * 2 * rank)
    axes = [(1, 1, 0, 0)] * (_AXES - rank) + [*zip(kernel, strides, pads[:rank], pads[rank:], strict=True)]
    settings = [given.get("ceil_mode", 0), *(n for axis in axes for n in axis)]
    return MaxPoolWithIndices(nodes=[node], inputs=operands_of(node), outputs=node.outputs, settings=settings)
