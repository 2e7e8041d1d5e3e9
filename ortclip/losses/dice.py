"""The Dice loss: one less the overlap of a predicted mask with the true one."""

import math

from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.losses.formulas import Total


def dice_of_masks(op: Builder, logits: Tensor, masks: Tensor, class_axis: int | None, smooth: float) -> Total:
    return _dice(op, op.Sigmoid(logits), masks, class_axis, smooth)


def dice_of_classes(op: Builder, logits: Tensor, labels: Tensor, class_axis: int, smooth: float) -> Total:
    """`labels` have an axis of 1 in place of the classes."""
    classes = shapes.size(op, logits, class_axis)
    masks = op.Equal(labels, shapes.along(op, shapes.positions(op, classes), class_axis, logits.rank))
    # NaN makes a host that checks nothing skip the step.
    otherwise = op.Where(op.Equal(labels, IGNORED_LABEL), op.constant(0, logits.dtype), math.nan)
    predicted = op.Softmax(logits, axis=class_axis) * op.Where((labels >= 0) & (labels < classes), 1, otherwise)
    return _dice(op, predicted, op.assume(op.cast(masks, logits.dtype), logits.dims), class_axis, smooth)


def _dice(op: Builder, predicted: Tensor, masks: Tensor, class_axis: int | None, smooth: float) -> Total:
    """Each class of each row counts alike, so batches add up."""
    places = [axis for axis in range(1, predicted.rank) if axis != class_axis]
    shared, both = (shapes.total(op, x, places) for x in (predicted * masks, predicted + masks))
    terms = 1 - (2 * shared + smooth) / (both + smooth)
    return Total(op.ReduceSum(terms, keepdims=0), shapes.element_count(op, terms, range(terms.rank), terms.dtype))
