"""Takes the loss that `generate_artifacts` appended off the model again.

The model then exports and predicts without labels, and the user may choose another loss.
"""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.format.signature import IGNORED_LABEL
from ortclip.frontends.ort_training.operators import RUNTIME_IGNORED_LABEL, ignore_labels
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.extract import keep_only, part
from ortclip.graph.io import to_proto
from ortclip.graph.traits import scalar_of

# How onnxblock names the values that it adds.
_APPENDED = re.compile(r"onnx::.+::\d+")

# An operator with the patterns of its inputs, a name for any value, or a constant.
_Pattern: TypeAlias = "tuple[Any, ...] | str | int"
_ERROR, _SIGMOID = ("Sub", "output", "labels"), ("Sigmoid", "output")
_LIKELIHOOD = (
    "Add",
    ("Mul", ("Log", _SIGMOID), "labels"),
    ("Mul", ("Log", ("Sub", 1, _SIGMOID)), ("Sub", 1, "labels")),
)
_BUILT_IN: dict[str, _Pattern] = {
    "cross_entropy": ("SoftmaxCrossEntropyLoss", "output", "labels"),
    "mse": ("ReduceMean", ("Pow", _ERROR, 2)),
    "l1": ("ReduceMean", ("Abs", _ERROR)),
    "bce_with_logits": ("ReduceMean", ("Neg", _LIKELIHOOD)),
}


@dataclass(frozen=True)
class _CustomLoss:
    """A custom loss, in the form in which the transform takes an onnxscript function."""

    model: ir.Model
    name: str = "loss_block"

    def to_model_proto(self) -> onnx.ModelProto:
        return to_proto(self.model)


def detach_loss(model: ir.Model, parameters: set[str]) -> Any:
    """Edits a forward pass whose first output is its loss. Returns the option `loss` that stands for that."""
    loss, *others = model.graph.outputs
    nodes = ancestors([loss], stop=lambda node: not _APPENDED.fullmatch(node.outputs[0].name or ""))
    operands = dict.fromkeys(x for node in model.graph if node in nodes for x in reads(node))
    arguments = [x for x in operands if x.producer() not in nodes and not x.is_initializer()]
    outputs = [x for x in arguments if x.producer() is not None]
    _declare(model, outputs)
    if not outputs or ancestors(others) & nodes or any(x.name in parameters for x in operands):
        # The model computes its own loss, or the loss is more than a function of the model's outputs.
        ignore_labels(model)
        keep_only(model, [loss, *outputs, *others])
        return loss.name
    option = _built_in(loss) or _block(model, loss, arguments)
    keep_only(model, [*outputs, *others])
    return option


def _declare(model: ir.Model, outputs: list[ir.Value]) -> None:
    """The file forgets the types of what were the model's outputs."""
    if any(value.type is None or value.shape is None for value in outputs):
        inferred = passes.ShapeInferencePass(strict_mode=False, data_prop=True)(model.clone()).model
        values = ir.convenience.create_value_mapping(inferred.graph)
        for value in outputs:
            found = values[value.name or ""]
            value.type = found.type or model.graph.outputs[0].type
            value.shape = _shape_of_reader(value) if found.shape is None else found.shape


def _shape_of_reader(value: ir.Value) -> ir.Shape | None:
    """Where inference gives up, the loss still shows the shape: in its log-probabilities, or in its target."""
    for node in value.consumers():
        if _APPENDED.fullmatch(node.outputs[0].name or ""):
            like = node.outputs[1:] if node.op_type == "SoftmaxCrossEntropyLoss" else (*node.outputs, *node.inputs)
            return next((x.shape for x in like if x is not None and x.shape), None)
    return None


def _built_in(loss: ir.Value) -> dict[str, Any] | None:
    for name, pattern in _BUILT_IN.items():
        found: dict[str, ir.Value] = {}
        if not _matches(loss, pattern, found) or (node := loss.producer()) is None:
            continue
        output, labels, attributes = found["output"], found["labels"], node.attributes
        if not labels.is_graph_input() or output.is_graph_input() or _APPENDED.fullmatch(output.name or ""):
            continue
        table = {"name": name, "output": output.name, "labels": labels.name}
        if name in ("cross_entropy", "bce_with_logits"):
            table["reads"] = "logits"  # the file's loss does, whatever the model ends in
        if name == "cross_entropy":
            ignored = attributes.get_int("ignore_index", RUNTIME_IGNORED_LABEL)
            if attributes.get_string("reduction", "mean") == "mean":
                return table | {"class_axis": 1} | ({} if ignored == IGNORED_LABEL else {"ignore_index": ignored})
        elif "axes" not in attributes and output.shape is not None and _same_sizes(output.shape, labels.shape):
            return table
    return None


def _same_sizes(first: ir.Shape, second: ir.Shape | None) -> bool:
    """The block broadcasts, and the built-in losses do not."""
    return second is not None and [dim == 1 for dim in first] == [dim == 1 for dim in second]


def _matches(value: ir.Value | None, pattern: _Pattern, found: dict[str, ir.Value]) -> bool:
    """Not `onnxscript.rewriter`, for which 2.00001 is 2, and a vector of one element is no literal."""
    if value is None:
        return False
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) is value
    if isinstance(pattern, int):
        return scalar_of(value) == pattern
    node, (op_type, *operands) = value.producer(), pattern
    if node is None or node.op_type != op_type or len(node.inputs) != len(operands):
        return False
    return all(_matches(x, operand, found) for x, operand in zip(node.inputs, operands, strict=True))


def _block(model: ir.Model, loss: ir.Value, arguments: list[ir.Value]) -> _CustomLoss:
    block = part(model, inputs=[x.name or "" for x in arguments], outputs=[loss.name or ""])
    ignore_labels(block)
    return _CustomLoss(block)
