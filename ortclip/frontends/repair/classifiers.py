"""Lets a loss read the classifiers of scikit-learn's converter. This edits the step's copy, never the export."""

import numpy as np
import onnx_ir as ir

from ortclip.errors import listing
from ortclip.graph.dataflow import ancestors
from ortclip.graph.editor import Editor
from ortclip.graph.traits import constant_of

_ML = "ai.onnx.ml"


def expose_probabilities(model: ir.Model) -> list[str]:
    """Unwraps ZipMap, drops the predicted label, and writes two classes as a Softmax. Returns notes for the user."""
    graph, notes = model.graph, []
    if _ML not in model.opset_imports:
        return []
    for node in list(graph):
        if node.op_type == "ArrayFeatureExtractor" and (classes := _classes(node)) != list(range(len(classes))):
            notes.append(f"Labels are positions, from 0, among the model's classes: {listing(classes)}.")
        elif node.op_type == "ZipMap" and node.domain == _ML:
            node.domain, node.op_type, node.outputs[0].type, node.outputs[0].shape = "", "Identity", None, None
            node.attributes.clear()
        elif node.op_type == "Concat" and (logit := _logit_of_two_classes(node)) is not None:
            _as_softmax(Editor(model), node, logit)
    picks = {node for node in graph.all_nodes() if node.op_type == "ArrayFeatureExtractor" and _classes(node)}
    decisions = [value for value in graph.outputs if picks & ancestors([value])]
    if len(decisions) < len(graph.outputs):
        for value in decisions:
            graph.outputs.remove(value)
        needed = ancestors(graph.outputs)
        graph.remove([node for node in graph if node not in needed], safe=True)
    return notes


def _classes(node: ir.Node) -> list[object]:
    """The class labels that the node picks from. Empty if it selects columns of the data instead."""
    data = node.inputs[0].const_value if node.inputs and node.inputs[0] is not None else None
    found = [] if data is None else np.ravel(data.numpy()).tolist()
    return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in found]


def _logit_of_two_classes(node: ir.Node) -> ir.Value | None:
    """The z of Concat(1 - Sigmoid(z), Sigmoid(z))."""
    producers = [None if value is None else value.producer() for value in node.inputs]
    if [producer and producer.op_type for producer in producers] != ["Sub", "Sigmoid"]:
        return None
    rest, sigmoid = producers
    if rest is None or sigmoid is None or rest.inputs[1] is not node.inputs[1]:
        return None
    one = constant_of(rest.inputs[0], defaults=True)
    bias = next((x for x in (sigmoid.predecessors() or [sigmoid])[0].inputs if x and x.is_initializer()), None)
    is_single = bias is not None and bias.const_value is not None and bias.const_value.size == 1
    return sigmoid.inputs[0] if one is not None and (one == 1).all() and is_single else None


def _as_softmax(editor: Editor, concat: ir.Node, logit: ir.Value) -> None:
    """The same probabilities, in the form whose logits cross-entropy can read."""
    with editor.before(concat, logit.name):
        both = editor.Concat(editor.Sub(logit, logit), logit, axis=-1)
    concat.op_type = "Softmax"
    concat.resize_inputs(1)
    concat.replace_input_with(0, both)
