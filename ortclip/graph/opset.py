"""Brings a model to one flat graph at an opset that the builder writes."""

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.errors import Error, first_line
from ortclip.graph.builder import OPSET
from ortclip.graph.constant_propagation import MOST_ELEMENTS
from ortclip.graph.inference import find_schema
from ortclip.graph.io import to_proto
from ortclip.graph.maps import without_maps
from ortclip.graph.traits import constant_of

OLDEST_OPSET = 7
_UNKNOWN_DOMAIN = "ortclip.unknown"


def modernized(model: ir.Model) -> ir.Model:
    """A copy with its functions inlined, at opset 20 or its own if that is newer. Values keep their names."""
    model = model.clone()
    opset = model.opset_imports.setdefault("", OPSET)
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise Error(
            f"The model has opset {opset}; ortclip reads {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}. "
            "Export it with one of those, or upgrade the onnx package."
        )
    if opset == 8 and any(node.op_type == "Scan" for node in model.graph.all_nodes()):
        # The converter would drop its batch axis, from the model's inputs too.
        raise Error("The model has the first form of Scan, of opset 8. Export it with opset 9 or later.")
    try:
        if model.functions:
            for function in model.functions.values():
                function.opset_imports[""] = opset  # the standard makes a function's operators mean the same there
            passes.InlinePass()(model)
        return _converted(model, opset) if opset < OPSET else model
    except Exception as error:  # the converter reports through assertions of every kind
        raise Error(f"The model cannot be brought from opset {opset} to {OPSET}: {first_line(error)}") from error


def _converted(model: ir.Model, opset: int) -> ir.Model:
    # The converter copies the model, so the weights stay behind.
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > MOST_ELEMENTS:
            weights[name], value.const_value = value.const_value, None
            del model.graph.initializers[name]
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    for node in model.graph.all_nodes():
        if not node.domain and find_schema(node.op_type, opset) is None:
            node.domain = _UNKNOWN_DOMAIN  # the converter refuses these, and they have nothing to convert
            model.opset_imports[_UNKNOWN_DOMAIN] = 1
        if node.op_type == "Resize" and not node.domain:
            _replace_withdrawn_rounding(node)
        for value in node.outputs:
            if not value.is_graph_output() and not node.domain:
                value.shape = None  # a stale one would stop the converter, or mislead it
    for value in model.graph.outputs:
        if value.shape is not None and value.producer() is not None:
            value.shape = ir.Shape([None] * len(value.shape))
    model.ir_version = max(model.ir_version, 4)  # from here on, initializers need not be inputs
    converted = ir.serde.deserialize_model(without_maps(onnx.version_converter.convert_version(to_proto(model), OPSET)))
    converted.opset_imports.pop(_UNKNOWN_DOMAIN, None)
    for node in converted.graph.all_nodes():
        if node.domain == _UNKNOWN_DOMAIN:
            node.domain = ""
        elif node.op_type == "Resize" and not node.domain and opset == 10:
            _round_up_when_shrinking(node)
    for value in list(converted.graph.inputs):
        if value.name in weights:
            converted.graph.inputs.remove(value)
            value.const_value = weights[value.name]
            converted.graph.register_initializer(value)
    return converted


def _replace_withdrawn_rounding(node: ir.Node) -> None:
    """The converter refuses this mode of Keras's upsampling, although a current one means the same."""
    modes = ("coordinate_transformation_mode", "nearest_mode")
    if [node.attributes.get_string(name) for name in modes] == ["tf_half_pixel_for_nn", "floor"]:
        for name, value in zip(modes, ("half_pixel", "round_prefer_ceil"), strict=True):
            node.attributes[name] = ir.AttrString(name, value)


def _round_up_when_shrinking(node: ir.Node) -> None:
    """Nearest-neighbour resizing did so at opset 10, which the converter overlooks."""
    scales = constant_of(node.inputs[2], defaults=True)
    if node.attributes.get_string("mode", "nearest") == "nearest" and scales is not None and scales.min() < 1:
        if scales.max() > 1:
            raise ValueError(f"Resize node {node.name!r} shrinks one axis and enlarges another; export at opset 11+")
        node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")
