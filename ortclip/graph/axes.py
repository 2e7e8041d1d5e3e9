"""Along which axes an operator treats its positions apart and alike, so that rows can be laid end to end there."""

from collections.abc import Iterable

from ortclip.graph import shapes
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import BROADCASTING, ELEMENTWISE, QUANTIZED_MATMULS, RECURRENT, REDUCTIONS, STOP

_OF_EACH_ELEMENT = {STOP, "Expand", "Dropout", "Bernoulli", "RandomUniformLike", "RandomNormalLike"}
_OF_EACH_IMAGE = {
    *("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool", "GlobalMaxPool", "GlobalLpPool"),
    *("DepthToSpace", "SpaceToDepth"),
}


def broadcasts(call: Call, index: int) -> bool:
    """Whether this input may keep the size 1 where the result has more."""
    is_added = index > 0 and call.operator in ("Gemm", "PRelu", "LayerNormalization")
    return is_added or call.operator in BROADCASTING or call.operator == "MatMul"


def inputs_along(call: Call, axis: int) -> dict[int, int]:
    """The inputs that run along an axis of the first result, each with its own axis. None do if the call mixes it."""
    inputs, y = {i: x for i, x in enumerate(call.inputs) if x is not None}, call.outputs[0]
    if not inputs or any(x.known_dims is None for x in inputs.values()):
        return {}
    x, attributes, first = inputs[0], call.attributes, {0: axis}

    def unless(mixed: Iterable[int] | None) -> dict[int, int]:
        return {} if mixed is None or axis in [other % y.rank for other in mixed] else first

    match call.operator:
        case operator if operator in ELEMENTWISE or operator == "PRelu":
            return _aligned(inputs, y, axis)
        case operator if operator in _OF_EACH_ELEMENT:
            return _aligned({0: x}, y, axis)
        case operator if operator in _OF_EACH_IMAGE:  # MaxPool's indices count through the whole batch
            return first if axis == 0 and len(call.outputs) == 1 else {}
        case operator if operator in RECURRENT:
            is_batch = axis == 2 and not attributes.get("layout")
            return {i: own for i, own in {0: 1, 4: 0, 5: 1, 6: 1}.items() if i in inputs and is_batch}
        case operator if operator in REDUCTIONS:
            return _reduced(x, y, axis, _constant(inputs.get(1)))
        case operator if operator in QUANTIZED_MATMULS:
            return unless([-1])
        case "ArgMax" | "ArgMin":
            return _reduced(x, y, axis, [attributes.get("axis", 0)])
        case "BatchNormalization":  # which is meant to see the whole batch
            return first if axis == 0 else {}
        case "Transpose":
            return {0: attributes.get("perm", range(y.rank)[::-1])[axis]}
        case "MatMul":
            return _product(x, inputs[1], y, axis)
        case "Gemm":
            factor = {axis: axis ^ bool(attributes.get(("transA", "transB")[axis]))}
            return factor | _aligned({i: added for i, added in inputs.items() if i == 2}, y, axis)
        case "LayerNormalization":
            return _aligned(inputs, y, axis) if axis < attributes.get("axis", -1) % y.rank else {}
        case "Softmax" | "LogSoftmax" | "Hardmax" | "TopK":
            return unless([attributes.get("axis", -1)])
        case "Split":
            return unless([attributes.get("axis", 0)])
        case "Concat" | "GatherElements":
            return dict.fromkeys(inputs, axis) if unless([attributes.get("axis", 0)]) else {}
        case "QuantizeLinear" | "DequantizeLinear":
            return unless([attributes.get("axis", 1)] * inputs[1].rank) if inputs[1].rank < 2 else {}
        case "CumSum":
            return unless(_constant(inputs[1]))
        case "Trilu":
            return unless([-2, -1])
        case "Slice":
            return unless(_constant(inputs[3]) if 3 in inputs else range((inputs[1].static_dims or [x.rank])[0]))
        case "Tile":
            return first if _elements(inputs[1])[axis : axis + 1] == [1] else {}
        case "Pad":
            return first if 3 not in inputs and _elements(inputs[1])[axis :: x.rank] == [0, 0] else {}
        case "Resize":
            return first if axis == 0 and _keeps_first_axis(call, inputs.get(2)) else {}
        case "Gather":
            start, rank = attributes.get("axis", 0) % x.rank, inputs[1].rank
            return first if axis < start else {1: axis - start} if axis < start + rank else {0: axis - rank + 1}
    return {}


def _aligned(inputs: dict[int, Tensor], y: Tensor, axis: int) -> dict[int, int]:
    return {i: own for i, x in inputs.items() if (own := axis - y.rank + x.rank) >= 0}


def _constant(x: Tensor | None) -> list[int] | None:
    return None if x is None or x.constant is None else x.integers()


def _elements(x: Tensor) -> list[object]:
    return [] if x.contents is None else list(x.contents.ravel().tolist())


def _reduced(x: Tensor, y: Tensor, axis: int, axes: list[int] | None) -> dict[int, int]:
    kept = [own for own in range(x.rank) if axes and own not in [other % x.rank for other in axes]]
    if x.rank == y.rank:
        return {0: axis} if axis in kept else {}
    return {0: kept[axis]} if kept else {}


def _product(a: Tensor, b: Tensor, y: Tensor, axis: int) -> dict[int, int]:
    if b.rank == 1:
        return {0: axis}
    if a.rank == 1:
        return {}
    if axis < y.rank - 2:
        return _aligned({0: a, 1: b}, y, axis)
    return {0: a.rank - 2} if axis == y.rank - 2 else {1: b.rank - 1}


def _keeps_first_axis(call: Call, scales: Tensor | None) -> bool:
    """Given sizes instead of scales, the caller compares those."""
    attributes = call.attributes
    crops = attributes.get("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn")
    if crops or attributes.get("axes") or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    return scales is None or shapes.is_empty(scales) or _elements(scales)[:1] == [1]
