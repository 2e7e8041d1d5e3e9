"""The forward operators that only onnxruntime-training has, in standard ones."""

import math
from functools import partial
from typing import Any

import onnx_ir as ir

from ortclip.errors import Error, first_line, listing
from ortclip.format.signature import IGNORED_LABEL
from ortclip.frontends.ort_training.aten import Rule, aten, fixed
from ortclip.graph.dataflow import is_read
from ortclip.graph.editor import Editor, replace
from ortclip.graph.extract import keep_only
from ortclip.graph.opset import modernized
from ortclip.graph.replay import describe, label
from ortclip.graph.tensor import Unsupported

MICROSOFT = "com.microsoft"
# BatchNormalization has a training mode from here on.
_OLDEST_OPSET = 14
# What the runtime's loss kernels ignore when the node does not say.
RUNTIME_IGNORED_LABEL = -1


def standardized(model: ir.Model) -> ir.Model:
    """Takes a forward pass, and may edit it. The fused operators that stock onnxruntime has can stay."""
    _refuse_python(model)
    op = Editor(model := at_usable_opset(model))
    for node in list(model.graph.all_nodes()):
        if rule := _RULES.get((node.domain, node.op_type)):
            rewrite(op, node, rule)
        else:
            tidy(node)
    keep_only(model, model.graph.outputs)
    return model


def rewrite(op: Editor, node: ir.Node, rule: Rule) -> None:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        with op.before(node):
            results = rule(op, *node.inputs, **attributes)
        new = [results] if isinstance(results, ir.Value) else list(results)
        if any(map(is_read, node.outputs[len(new) :])):
            raise Unsupported("the model reads an output of it that the standard operators lack")
    except (Unsupported, TypeError, ValueError, IndexError) as error:  # the last three: inputs of another form
        raise Error(
            f"{describe(node)} cannot be written in standard operators: {first_line(error)}. "
            "Export the model with torch.onnx.export, and transform that."
        ) from error
    if (last := new[0].producer()) is not None:
        last.name = label(node)
    replace(node, new)


def at_usable_opset(model: ir.Model) -> ir.Model:
    return modernized(model) if model.opset_imports.get("", 0) < _OLDEST_OPSET else model


def tidy(node: ir.Node) -> None:
    """Removes what the runtime added to standard operators for its own backward pass."""
    if node.op_type in ("LayerNormalization", "LayerNormalizationGrad"):
        for name in ("operator", "overload_name"):
            node.attributes.pop(name, None)
    if node.op_type in ("LayerNormalization", "MaxPool") and not any(map(is_read, node.outputs[1:])):
        node.resize_outputs(1)


def ignore_labels(model: ir.Model) -> None:
    """Makes a cross-entropy that names no ignored label ignore the runtime's -1, and ortclip's -100 as well.

    By the standard, -1 would silently mean the last class.
    """
    op = Editor(model)
    for node in list(model.graph.all_nodes()):
        index = {"SoftmaxCrossEntropyLoss": 1, "SoftmaxCrossEntropyLossGrad": 2}.get(node.op_type)
        if index is not None and "ignore_index" not in node.attributes and len(node.inputs) > index:
            with op.before(node):
                labels = op.Cast(node.inputs[index], to=int(ir.DataType.INT64))
                labels = op.Where(op.Equal(labels, RUNTIME_IGNORED_LABEL), IGNORED_LABEL, labels)
            node.replace_input_with(index, labels)
            node.attributes["ignore_index"] = ir.AttrInt64("ignore_index", IGNORED_LABEL)


def _refuse_python(model: ir.Model) -> None:
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "PythonOp"]
    functions = [next((n.attributes[a].value for a in ("func_name", "name") if a in n.attributes), "?") for n in nodes]
    if nodes:
        raise Error(
            f"The graph calls back into Python: PythonOp {listing(map(label, nodes))} runs "
            f"{listing(dict.fromkeys(functions))}. Write that torch.autograd.Function in ordinary PyTorch operations, "
            "or give it a symbolic method, and export the model again."
        )


def batch_norm(op: Editor, *inputs: ir.Value, training_mode: int = 1, **attributes: Any) -> list[ir.Value]:
    """The last two outputs are what the runtime's gradient operator reads."""
    if not training_mode:
        return [op.BatchNormalization(*inputs, **attributes)]
    results = list(op.emit("BatchNormalization", inputs, {**attributes, "training_mode": 1}, outputs=3))
    if any(map(is_read, op.anchor.outputs[3:])):
        channels = op.Reshape(op.Transpose(op.Reshape(inputs[0], [0, 0, -1]), perm=[1, 0, 2]), [0, -1])
        mean = _row_mean(op, channels)
        centred = op.Sub(channels, op.Unsqueeze(mean, [1]))
        variance = op.Add(_row_mean(op, op.Mul(centred, centred)), op.like(attributes.get("epsilon", 1e-5), inputs[0]))
        results += [mean, op.Reciprocal(op.Sqrt(variance))]
    return results


def _row_mean(op: Editor, x: ir.Value) -> ir.Value:
    return op.along("ReduceMean", x, [1], keepdims=0)


def _renamed(op_type: str, outputs: int, op: Editor, *inputs: ir.Value | None, **attributes: Any) -> list[ir.Value]:
    return list(op.emit(op_type, inputs, attributes, outputs))


def _split(op: Editor, x: ir.Value, sizes: ir.Value, *, axis: int = 0) -> list[ir.Value]:
    return list(op.emit("Split", [x, sizes], {"axis": axis}, len(op.anchor.outputs)))


def _fake_quant(
    op: Editor, x: ir.Value, scale: ir.Value, zero: ir.Value, *, quant_min: int = 0, quant_max: int = 255
) -> ir.Value:
    """The pair of operators that the runtime fused."""
    kinds = {(0, 255): ir.DataType.UINT8, (-128, 127): ir.DataType.INT8}
    if (quant_min, quant_max) not in kinds:
        raise Unsupported(f"it quantizes to the range from {quant_min} to {quant_max}")
    zero = op.Cast(zero, to=int(kinds[quant_min, quant_max]))
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero), scale, zero)


def _scale(op: Editor, x: ir.Value, factor: ir.Value, *, scale_down: int = 0) -> ir.Value:
    return (op.Div if scale_down else op.Mul)(x, op.like(op.Reshape(factor, []), x))


def _gelu(op: Editor, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """GELU as exporters write it, so that the exported model is no less portable than the one the user had."""
    x = x if bias is None else op.Add(x, bias)
    gate = op.Add(op.Erf(op.Div(x, op.like(math.sqrt(2), x))), op.like(1, x))
    return op.Mul(op.Mul(x, gate), op.like(0.5, x))


def _dropout(op: Editor, *inputs: ir.Value | None, seed: int | None = None) -> ir.Value:
    return op.Dropout(*inputs)


def _bias_dropout(
    op: Editor, x: ir.Value, bias: ir.Value, skip: ir.Value | None = None, *rest: ir.Value, seed: int | None = None
) -> ir.Value:
    y = op.Dropout(op.Add(x, bias), *rest)
    return y if skip is None else op.Add(y, skip)


def _loss(
    op_type: str,
    op: Editor,
    scores: ir.Value,
    labels: ir.Value,
    weights: ir.Value | None = None,
    ignored: ir.Value | None = None,
    *,
    reduction: str = "mean",
    output_type: int | None = None,
) -> list[ir.Value]:
    scores = scores if output_type is None else op.Cast(scores, to=output_type)
    index = RUNTIME_IGNORED_LABEL if ignored is None else fixed(ignored)
    outputs = 1 + any(map(is_read, op.anchor.outputs[1:]))
    return list(op.emit(op_type, [scores, labels, weights], {"reduction": reduction, "ignore_index": index}, outputs))


_RULES: dict[tuple[str, str], Rule] = {
    ("org.pytorch.aten", "ATen"): aten,
    ("", "MemcpyFromHost"): partial(_renamed, "Identity", 1),
    ("", "MemcpyToHost"): partial(_renamed, "Identity", 1),
    (MICROSOFT, "BatchNormInternal"): batch_norm,
    (MICROSOFT, "ConcatTraining"): partial(_renamed, "Concat", 1),
    (MICROSOFT, "SplitTraining"): _split,
    (MICROSOFT, "ShrunkenGather"): partial(_renamed, "Gather", 1),
    (MICROSOFT, "LSTMTraining"): partial(_renamed, "LSTM", 3),
    (MICROSOFT, "GRUTraining"): partial(_renamed, "GRU", 2),
    (MICROSOFT, "FakeQuant"): _fake_quant,
    (MICROSOFT, "Scale"): _scale,
    (MICROSOFT, "Gelu"): _gelu,
    (MICROSOFT, "BiasGelu"): _gelu,
    (MICROSOFT, "BitmaskDropout"): _dropout,
    (MICROSOFT, "BiasDropout"): _bias_dropout,
    (MICROSOFT, "BitmaskBiasDropout"): _bias_dropout,
    (MICROSOFT, "SoftmaxCrossEntropyLossInternal"): partial(_loss, "SoftmaxCrossEntropyLoss"),
    (MICROSOFT, "NegativeLogLikelihoodLossInternal"): partial(_loss, "NegativeLogLikelihoodLoss"),
    (MICROSOFT, "NegativeLogLikelihoodLossInternal2"): partial(_loss, "NegativeLogLikelihoodLoss"),
}
