"""Keeps a training model's own gradient operators, which only onnxruntime-training can run."""

from collections.abc import Mapping

import onnx_ir as ir

from ortclip.frontends.ort_training import operators
from ortclip.graph.editor import Editor
from ortclip.graph.extract import keep_only
from ortclip.graph.inference import find_schema
from ortclip.graph.tensor import FLOAT_TYPES, INT64, qualified_name
from ortclip.graph.traits import SHAPE_READERS

# The outputs of the runtime's operators that hold sizes or axes, from this position on.
_INTEGERS_FROM = {"BroadcastGradientArgs": 0, "ConcatTraining": 1}


def with_gradients_as_outputs(model: ir.Model, gradients: Mapping[str, ir.Value]) -> ir.Model:
    """Takes the accumulators' place, and may edit the model. Its first output stays the loss."""
    _declare_types(model)
    keep_only(model, [model.graph.outputs[0], *gradients.values()])
    model = operators.at_usable_opset(model)
    operators.ignore_labels(model)
    op = Editor(model)
    for node in list(model.graph):
        if (node.domain, node.op_type) == (operators.MICROSOFT, "BatchNormInternal"):
            # It overwrites the running statistics even in a step that is then skipped.
            operators.rewrite(op, node, operators.batch_norm)
        else:
            operators.tidy(node)
    return model


def _declare_types(model: ir.Model) -> None:
    """ONNX cannot infer the outputs of the runtime's operators, and the file leaves out those of the backward pass."""
    values = ir.convenience.create_value_mapping(model.graph)
    floats = model.graph.outputs[0].dtype
    for node in model.graph:
        if node.op_type in SHAPE_READERS or find_schema(qualified_name(node), model.opset_imports[""]) is not None:
            continue
        for index, value in enumerate(node.outputs):
            primal = values.get((value.name or "").rpartition("_grad")[0])
            if value.type is None and index >= _INTEGERS_FROM.get(node.op_type, len(node.outputs)):
                value.dtype = INT64
            elif value.type is None and floats is not None:
                value.dtype = primal.dtype if primal is not None and primal.dtype in FLOAT_TYPES else floats
