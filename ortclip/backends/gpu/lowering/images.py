"""Recognises a step's convolutions and MaxPools, with their gradients, and hands them to convolution.py.

A method returns None for a node that stays with the runtime.
"""

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ortclip.autodiff.gradient_types import widened
from ortclip.autodiff.rules.convolution import Window
from ortclip.backends.gpu.lowering import convolution
from ortclip.backends.gpu.lowering.channels_last import ChannelsLast, to_last
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.trace import operand, operator_of, unwidened
from ortclip.fusion.patterns.nodes import is_a, made_by, sizes_of_zeros, source_of
from ortclip.fusion.regions import stage_of
from ortclip.graph import traits
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor


class ImageLowering:
    def __init__(self, op: GpuTrace, bound: Mapping[ir.Value, Tensor]) -> None:
        self._op, self._bound, self.layout = op, bound, ChannelsLast(op)

    def convolved(self, node: ir.Node, y: Tensor) -> Tensor | None:
        """`y` is the runtime's Conv or ConvTranspose. The result lacks its bias."""
        x, w, settings = operand(y), operand(y, 1), _settings_of(node)
        if not all(map(_is_fixed_image, (x, w, y))) or w.static_dims is None or settings is None:
            return None
        group, is_transposed = settings.get("group", 1), node.op_type == "ConvTranspose"
        if x.dims[1] != (w.dims[0] if is_transposed else group * w.static_dims[1]) or w.static_dims[0] % group:
            return None
        x, w = self._narrowed(node, x.dtype, self._image(x), unwidened(w))
        function = convolution.transposed_convolution if is_transposed else convolution.convolution
        return self.layout.view(function(self._op, x, w, Window.of(w.dims[2:], **settings), group, y.dims[2:]))

    def weight_gradient(self, node: ir.Node, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
        x, dy = self._narrowed(node, x.dtype, self._image(x), self._image(dy))
        return convolution.weight_gradient(self._op, x, dy, window, group)

    def max_pooled(self, node: ir.Node, y: Tensor) -> Tensor | None:
        if (window := self._pooling_window(node, y)) is None:
            return None
        return self.layout.view(convolution.max_pool(self._op, self._image(operand(y)), window, y.dims[2:]))

    def max_pool_gradient(self, last: ir.Node) -> Tensor | None:
        """A step spells it as a scatter to the flat positions of the winners, which ends in this Reshape."""
        scatter = made_by(_before_cast(last.inputs[0]), "ScatterElements")
        if scatter is None or sizes_of_zeros(scatter) is None or stage_of(last) != "backward":
            return None
        places, shares = source_of(scatter, "Reshape", 1), made_by(_before_cast(scatter.inputs[2]), "Reshape")
        pool = places and source_of(places, "MaxPool")
        if not (pool and places and shares and shares.inputs[0] and places.inputs[0] in pool.outputs[1:]):
            return None
        op, y, dy = self._op, self._bound[pool.outputs[0]], self._bound[shares.inputs[0]]
        window = self._pooling_window(pool, y)
        if window is None or dy.known_dims != y.dims or not _has_shape(last.outputs[0], operand(y)):
            return None
        x, dy = self._image(operand(y)), self._image(dy)
        return self.layout.view(convolution.max_pool_gradient(op, x, dy, window, _rounded_to(last)))

    def relu_mask(self, y: Tensor) -> Tensor | None:
        """Where a Relu is positive, from its input if that follows from one image.

        After a normalisation, the backward pass reads that image anyway.
        """
        if y not in self.layout or operator_of(operand(y)) != "Relu":
            return None
        x = source = operand(operand(y))
        while source.producer is not None and source.producer.operator in traits.ELEMENTWISE:
            if len(images := [z for z in source.producer.inputs if z is not None and z.known_dims == x.dims]) != 1:
                return None
            (source,) = images
        return self.layout.view(widened(self._op, x) > 0)

    def _pooling_window(self, node: ir.Node, y: Tensor) -> Window | None:
        settings = _settings_of(node)
        if operator_of(y) != "MaxPool" or settings is None or settings.get("storage_order"):
            return None
        if not _is_fixed_image(operand(y)) or not _is_fixed_image(y):
            return None
        window = Window.of(settings["kernel_shape"], **settings)
        return window if math.prod(window.kernel) <= convolution.MOST_TAPS else None

    def _image(self, x: Tensor) -> Tensor:
        """The image channels-last, in the narrowest type that it has had."""
        return unwidened(to_last(self._op, unwidened(x)))

    def _narrowed(self, node: ir.Node, written: ir.DataType, *operands: Tensor) -> list[Tensor]:
        """Before opset 22, a bfloat16 convolution is `written` as a float32 one between casts."""
        is_narrow = {x.dtype for x in operands} == {_rounded_to(node)}
        return [x if is_narrow else self._op.cast(x, written) for x in operands]


def _settings_of(node: ir.Node) -> dict[str, Any] | None:
    """The node's attributes, or None unless its padding is explicit."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_explicit = settings.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in settings
    return settings if is_explicit and min(settings.get("pads", [0])) >= 0 else None


def _is_fixed_image(x: Tensor) -> bool:
    """Whether it is a float image of which only the batch may be dynamic."""
    is_fixed = x.known_dims is not None and all(isinstance(size, int) for size in x.dims[1:])
    return is_fixed and 0 not in x.dims and x.dtype in (FLOAT, *HALF_TYPES)


def _has_shape(value: ir.Value, x: Tensor) -> bool:
    return value.shape is not None and len(value.shape) == x.rank and tuple(value.shape[1:]) == x.dims[1:]


def _rounded_to(node: ir.Node) -> ir.DataType:
    """The narrowest type in which the step reads the node's result."""
    readers, own = node.outputs[0].consumers(), node.outputs[0].dtype or FLOAT
    is_only_cast = len(readers) == 1 and is_a(readers[0], "Cast") and not node.outputs[0].is_graph_output()
    wanted = readers[0].outputs[0].dtype if is_only_cast and readers[0].graph is node.graph else None
    return wanted if wanted is not None and wanted in HALF_TYPES and own == FLOAT else own


def _before_cast(value: ir.Value | None) -> ir.Value | None:
    cast = made_by(value, "Cast")
    return value if cast is None else cast.inputs[0]
