"""The labels of a loss, which become inputs of the step."""

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dims, symbol
from ortclip.graph.tensor import FLOAT, INT64, Tensor
from ortclip.losses.attached import LossContext


def beside_classes(op: Builder, labels: Tensor, logits: Tensor, axis: int) -> Tensor:
    """The labels in the shape of the logits, with 1 in place of the classes."""
    # The reshape fails on a wrong count, where broadcasting would hide it. Were its sizes a Concat, the runtime would
    # put -1 in place of the rows.
    is_class_axis = op.constant(np.arange(logits.rank) == axis)
    labels = op.Reshape(labels, op.Where(is_class_axis, 1, shapes.shape(op, logits)))
    return op.assume(labels, [1 if other == axis else dim for other, dim in enumerate(logits.dims)])


def class_labels(model: LossContext, name: str, output: Tensor, axis: int, ignored: int = IGNORED_LABEL) -> Tensor:
    op, classes = model.op, output.dims[axis]
    given = labels_input(model, name, INT64, output.dims[:axis] + output.dims[axis + 1 :])
    model.classes[name] = classes if isinstance(classes, int) else None
    labels = _fitting(op, op.cast(given, INT64), output, axis)
    if ignored == IGNORED_LABEL:
        return labels
    return op.Where(op.Equal(labels, ignored), IGNORED_LABEL, labels)


def float_labels(model: LossContext, name: str, output: Tensor) -> Tensor:
    op = model.op
    labels = _fitting(op, op.cast(labels_input(model, name, FLOAT, output.dims), output.dtype), output)
    # Reshaping fails on a wrong count, where [N] against [N, 1] would broadcast in silence.
    return op.assume(op.Reshape(labels, shapes.shape(op, output)), output.dims)


def labels_input(model: LossContext, name: str, dtype: ir.DataType, dims: Dims) -> Tensor:
    if name not in model.inputs:
        # Sizes that the model computes are checked when the step runs, not promised here.
        declared = [dim if isinstance(dim, int) or dim.name else symbol() for dim in dims]
        model.inputs[name] = model.op.input(name, dtype, declared)
    labels = model.inputs[name]
    if dtype == INT64 and labels.is_float:
        raise Error(f"Class labels are integers, but the input {labels} is not. Give the loss other labels.")
    return labels


def _fitting(op: Builder, labels: Tensor, output: Tensor, without: int | None = None) -> Tensor:
    """Fails if an axis of the labels is longer than the output's. With the right count, none is then shorter."""
    axes = [axis for axis in range(output.rank) if axis != without]
    if labels.known_dims is None or labels.rank != len(axes):
        return labels
    pairs = [(own, output.dims[axis]) for own, axis in zip(labels.dims, axes, strict=True)]
    if any(isinstance(own, int) and isinstance(wanted, int) and own != wanted for own, wanted in pairs):
        raise Error(f"The labels {labels} do not fit {output}. Give the loss other labels.")
    # Equal names are checked with the batch: for the rows, and for every axis of class labels.
    checked = (isinstance(own, int) or not axis or without is not None for axis, (own, _) in enumerate(pairs))
    if sum(own != wanted or not sure for (own, wanted), sure in zip(pairs, checked, strict=True)) < 2:
        return labels
    sizes = op.Min(op.Shape(labels), op.Gather(op.Shape(output), axes))
    return op.assume(op.named("labels_in_the_shape_of_the_output", op.Reshape(labels, sizes)), labels.dims)
