"""The Dice loss: one less the overlap of a predicted mask with the true one."""

import math
from dataclasses import dataclass

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.semantics import PROBABILITIES
from ortclip.graph.tensor import Tensor
from ortclip.losses.attached import LossContext
from ortclip.losses.base import IgnoringLabels, OverClasses
from ortclip.losses.labels import beside_classes, class_labels, float_labels
from ortclip.losses.terms import Total
from ortclip.options import option


@dataclass(frozen=True, kw_only=True)
class Dice(OverClasses, IgnoringLabels, name="dice"):
    exclusive: bool | None = option(None, "Whether a position has only one class. Default: what the graph shows.")
    smooth: float = option(1e-5, "Added to both sides of the ratio.", above=0)

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        if output.rank < 2:
            raise Error(f"dice needs a mask for each row, and cannot read {output}.")
        op, axis = model.op, self._axis_of_masks(model, output)
        has_classes = axis is not None and output.dims[axis] != 1
        is_independent = model.semantics.kind(output) == PROBABILITIES and not model.semantics.are_exclusive(output)
        has_masks = self.labels in model.inputs and model.inputs[self.labels].is_float
        exclusive = has_classes and not (is_independent or has_masks) if self.exclusive is None else self.exclusive
        output = self.logits(model, name, output, axis if exclusive else None)
        if not exclusive:
            if self.ignore_index != IGNORED_LABEL:
                raise Error(f"ignore_index needs labels that are classes, but dice compares {name!r} with masks.")
            total = _dice(op, op.Sigmoid(output), float_labels(model, self.labels, output), axis, self.smooth)
        elif axis is None or not has_classes:
            raise Error(f"dice finds no classes in {output} that could exclude one another. Set class_axis.")
        else:
            labels = beside_classes(op, class_labels(model, self.labels, output, axis, self.ignore_index), output, axis)
            total = _dice_of_classes(op, output, labels, axis, self.smooth)
        kind = f"{'exclusive classes' if exclusive else 'independent masks'} along axis {axis}"
        self.note(model, name, f", with {kind}" if has_classes else "")
        return total

    def _axis_of_masks(self, model: LossContext, output: Tensor) -> int | None:
        """The axis along which a row's masks lie. None if each row is one mask."""
        if self.class_axis is not None:
            return self.given_axis(output)
        if output.rank == 2 or (1 in output.dims[1:] and not model.semantics.are_exclusive(output)):
            return None
        return model.semantics.channel_axis(output) or (1 if output.rank > 3 else None)


def _dice_of_classes(op: Builder, logits: Tensor, labels: Tensor, class_axis: int, smooth: float) -> Total:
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
