"""The one table of how an axis passes through an operator."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ortclip.graph import shapes
from ortclip.graph.dims import Dim, product, quotient
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import ELEMENTWISE, QUANTIZED_MATMULS, RECURRENT, REDUCTIONS, RESHAPES, STOP

_OF_EACH_ELEMENT = {STOP, "Expand", "Dropout", "Bernoulli", "RandomUniformLike", "RandomNormalLike", "HardSwish"}
_POOLS = {"AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"}
KEEPING_AXES = _POOLS | {"Resize", "Pad", "Slice", "Split", "Concat", "Dropout", "PRelu", "HardSwish"}


class Passage(NamedTuple):
    """Where one axis of a call's first result comes from."""

    # The inputs that run along it, each with its own axis. Their sizes there may differ from the result's.
    inputs: Mapping[int, int]
    # Whether a position of the result may depend on other positions, or on which position it is.
    mixes: bool = False


_NEW = Passage({}, True)


def inputs_along(call: Call, axis: int) -> Mapping[int, int]:
    """The inputs that run along an axis of the result. Empty unless the call treats its positions apart and alike."""
    found = passage(call, axis)
    return {} if found.mixes else found.inputs


def axes_after(call: Call, index: int, axis: int) -> list[int]:
    """The axes of the result that an input's axis becomes, mixed or not."""
    rank = len(call.outputs[0].known_dims or ())
    return [own for own in range(rank) if passage(call, own).inputs.get(index) == axis]


def passage(call: Call, axis: int) -> Passage:
    inputs, y = {i: x for i, x in enumerate(call.inputs) if x is not None}, call.outputs[0]
    known = {i: x for i, x in inputs.items() if x.known_dims is not None}
    if y.known_dims is None or not known:
        return _NEW
    if 0 not in known or (len(known) < len(inputs) and call.operator not in RESHAPES):
        keeps_axes = call.operator in ELEMENTWISE | KEEPING_AXES or call.operator.endswith("Normalization")
        return Passage(_aligned(known, y, axis), True) if keeps_axes else _NEW
    x, attributes = inputs[0], call.attributes

    def unless(mixed: Iterable[int] | None, along: Iterable[int] = (0,)) -> Passage:
        return Passage(dict.fromkeys(along, axis), mixed is None or axis in [other % y.rank for other in mixed])

    match call.operator:
        case operator if operator in ELEMENTWISE or operator == "PRelu":
            return Passage(_aligned(inputs, y, axis))
        case operator if operator in _OF_EACH_ELEMENT:
            return Passage(_aligned({0: x}, y, axis))
        case operator if operator in RESHAPES:
            return _reshaped(x, y, axis)
        case operator if operator in _POOLS:  # MaxPool's indices count through the whole batch
            return Passage({0: axis}, axis > 0 or len(call.outputs) > 1)
        case "Conv" | "ConvTranspose" | "DepthToSpace" | "SpaceToDepth":
            return _NEW if axis == 1 else Passage({0: axis}, axis > 0)
        case operator if operator in RECURRENT and axis == 2 and not attributes.get("layout"):
            return Passage({i: own for i, own in {0: 1, 4: 0, 5: 1, 6: 1}.items() if i in inputs})
        case operator if operator in REDUCTIONS or operator in ("ArgMax", "ArgMin"):
            reduced = reduced_axes(call)
            own = axis if x.rank == y.rank else [own for own in range(x.rank) if own not in reduced][axis]
            return Passage({0: own}) if reduced and own not in reduced else _NEW
        case operator if operator in QUANTIZED_MATMULS:
            return _NEW if axis == y.rank - 1 else Passage({0: axis})
        case "Transpose":
            return Passage({0: attributes.get("perm", range(y.rank)[::-1])[axis]})
        case "MatMul":
            return Passage(_of_matmul(x, inputs[1], y, axis))
        case "Gemm":
            factor = {axis: axis ^ bool(attributes.get(("transA", "transB")[axis]))}
            return Passage(factor | _aligned({i: added for i, added in inputs.items() if i == 2}, y, axis))
        case "LayerNormalization":
            return Passage(_aligned(inputs, y, axis), axis >= attributes.get("axis", -1) % y.rank)
        case operator if operator.endswith("Normalization"):
            return unless(None)
        case "Softmax" | "LogSoftmax" | "Hardmax" | "TopK":
            return unless([attributes.get("axis", -1)])
        case "Split":
            return unless([attributes.get("axis", 0)])
        case "Concat" | "GatherElements" | "ScatterElements":
            return unless([attributes.get("axis", 0)], inputs)
        case "QuantizeLinear" | "DequantizeLinear":
            return unless([attributes.get("axis", 1)] * inputs[1].rank if inputs[1].rank < 2 else None)
        case "CumSum":
            return unless(_constant(inputs[1]))
        case "Trilu":
            return unless([-2, -1])
        case "Slice":
            return unless(_constant(inputs[3]) if 3 in inputs else range((inputs[1].static_dims or [x.rank])[0]))
        case "Tile":
            return Passage({0: axis}, _elements(inputs[1])[axis : axis + 1] != [1])
        case "Pad":
            return Passage({0: axis}, 3 in inputs or _elements(inputs[1])[axis :: x.rank] != [0, 0])
        case "Resize":
            return Passage({0: axis}, axis > 0 or not _keeps_first_axis(call, inputs.get(2)))
        case "Gather":
            start, rank = attributes.get("axis", 0) % x.rank, inputs[1].rank
            is_looked_up = start <= axis < start + rank
            return Passage({1: axis - start} if is_looked_up else {0: axis if axis < start else axis - rank + 1})
    return _NEW


def reduced_axes(call: Call) -> list[int]:
    """The axes that a reduction takes away, in order. Empty if they are not known before the graph runs."""
    x, given = (*call.inputs, None)[:2]
    if x is None or not x.known_dims or (given is not None and given.constant is None):
        return []
    if call.operator in ("ArgMax", "ArgMin"):
        return [call.attributes.get("axis", 0) % x.rank]
    axes = call.attributes.get("axes") or _constant(given) or ()
    return sorted(
        {axis % x.rank for axis in axes or range(0 if call.attributes.get("noop_with_empty_axes") else x.rank)}
    )


def axis_holding(x: Tensor, y: Tensor, axis: int, length: Dim) -> int | None:
    """The axis of `x` in which the last `length` positions of an axis of its reshape `y` lie innermost."""
    for own in reversed(range(x.rank)):
        whole_multiple = own == 0 or quotient(x.dims[own], length) is not None
        if whole_multiple and product(x.dims[own + 1 :]) == product(y.dims[axis + 1 :]):
            return own
    return None


def _reshaped(x: Tensor, y: Tensor, axis: int) -> Passage:
    for own, size in enumerate(x.dims):
        same_before = product(y.dims[:axis]) == product(x.dims[:own])
        if size == y.dims[axis] and (same_before or product(y.dims[axis + 1 :]) == product(x.dims[own + 1 :])):
            return Passage({0: own})
    return _NEW


def _aligned(inputs: Mapping[int, Tensor], y: Tensor, axis: int) -> dict[int, int]:
    return {i: own for i, x in inputs.items() if (own := axis - y.rank + x.rank) >= 0}


def _constant(x: Tensor | None) -> list[int] | None:
    return None if x is None or x.constant is None else x.integers()


def _elements(x: Tensor) -> list[object]:
    return [] if x.contents is None else list(x.contents.ravel().tolist())


def _of_matmul(a: Tensor, b: Tensor, y: Tensor, axis: int) -> dict[int, int]:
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
