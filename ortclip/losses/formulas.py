"""The built-in losses. Each returns a sum, and the count that PyTorch divides it by."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.idioms import softplus
from ortclip.graph.tensor import Tensor
from ortclip.losses.loss import Loss


class Total(NamedTuple):
    sum: Tensor
    divisor: Tensor


def class_axis(output: Tensor, loss: Loss) -> int:
    axis = (-1 if output.rank <= 3 or loss.name == "causal_lm" else 1) if loss.class_axis is None else loss.class_axis
    if not -output.rank <= axis < output.rank:
        raise Error(f"class_axis is {axis}, but the loss reads {output}.")
    return axis % output.rank


def beside_classes(op: Builder, labels: Tensor, logits: Tensor, axis: int) -> Tensor:
    """The labels in the shape of the logits, with 1 in place of the classes."""
    # The reshape fails on a wrong count, where broadcasting would hide it. Were its sizes a Concat, the runtime would
    # put -1 in place of the rows.
    is_class_axis = op.constant(np.arange(logits.rank) == axis)
    labels = op.Reshape(labels, op.Where(is_class_axis, 1, shapes.shape(op, logits)))
    return op.assume(labels, [1 if other == axis else dim for other, dim in enumerate(logits.dims)])


def cross_entropy(op: Builder, logits: Tensor, labels: Tensor, loss: Loss) -> Total:
    axis = class_axis(logits, loss)
    labels = beside_classes(op, labels, logits, axis)
    counted = (labels >= 0) & (labels < shapes.size(op, logits, axis))
    safe = op.Where(counted, labels, 0)
    log_p = op.LogSoftmax(logits, axis=axis)
    terms, weights = -op.GatherElements(log_p, safe, axis=axis), op.cast(counted, logits.dtype)
    if loss.class_weights is not None:
        table = _per_class(op, logits, axis, "class_weights", loss.class_weights)
        weights *= op.Gather(table, safe)
        terms, log_p = terms * weights, log_p * op.Reshape(table, [-1] + [1] * (logits.rank - axis - 1))
    if smoothing := loss.label_smoothing:
        terms = (1 - smoothing) * terms - smoothing * op.ReduceMean(log_p, [axis])
    # Gathering would wrap a negative label round. NaN makes a host that checks nothing skip the step.
    otherwise = op.Where(op.Equal(labels, IGNORED_LABEL), op.constant(0, logits.dtype), math.nan)
    return Total(op.ReduceSum(op.Where(counted, terms, otherwise), keepdims=0), op.ReduceSum(weights, keepdims=0))


def causal_lm(op: Builder, logits: Tensor, labels: Tensor, loss: Loss) -> Total:
    """Position i predicts label i + 1. Shifting the labels spares a copy of the logits."""
    following = op.Slice(labels, [1], [2**63 - 1], [-1])
    return cross_entropy(op, logits, shapes.pad(op, following, [0, 1], [-1], IGNORED_LABEL), loss)


def mse(op: Builder, output: Tensor, labels: Tensor, loss: Loss) -> Total:
    error = output - labels
    return _over_elements(op, error * error)


def l1(op: Builder, output: Tensor, labels: Tensor, loss: Loss) -> Total:
    return _over_elements(op, op.Abs(output - labels))


def huber(op: Builder, output: Tensor, labels: Tensor, loss: Loss) -> Total:
    error = op.Abs(output - labels)
    return _over_elements(
        op, op.Where(error < loss.delta, 0.5 * error * error, loss.delta * (error - 0.5 * loss.delta))
    )


def bce_with_logits(op: Builder, logits: Tensor, labels: Tensor, loss: Loss) -> Total:
    positive = labels
    if loss.pos_weight is not None:
        shared = len(loss.pos_weight) == 1
        positive *= loss.pos_weight[0] if shared else _per_class(op, logits, -1, "pos_weight", loss.pos_weight)
    return _over_elements(op, positive * softplus(op, -logits) + (1 - labels) * softplus(op, logits))


def kl_div(op: Builder, logits: Tensor, probabilities: Tensor, loss: Loss) -> Total:
    return _divergence(op, logits, probabilities, op.Log(probabilities), loss)


def distillation(op: Builder, logits: Tensor, teacher: Tensor, loss: Loss) -> Total:
    temperature = loss.temperature or 1.0
    log_target = op.LogSoftmax(teacher / temperature, axis=class_axis(logits, loss))
    total, count = _divergence(op, logits / temperature, op.Exp(log_target), log_target, loss)
    return Total(total * temperature**2, count)


def _divergence(op: Builder, logits: Tensor, target: Tensor, log_target: Tensor, loss: Loss) -> Total:
    """Averaged over the first axis, as PyTorch's "batchmean" is."""
    surprise = log_target - op.LogSoftmax(logits, axis=class_axis(logits, loss))
    terms = op.Where(op.Equal(target, 0), 0, target * surprise)
    return Total(op.ReduceSum(terms, keepdims=0), shapes.element_count(op, logits, [0], logits.dtype))


def _over_elements(op: Builder, terms: Tensor) -> Total:
    return Total(op.ReduceSum(terms, keepdims=0), shapes.element_count(op, terms, range(terms.rank), terms.dtype))


def _per_class(op: Builder, logits: Tensor, axis: int, setting: str, values: object) -> Tensor:
    table = op.constant(values, logits.dtype)
    if isinstance(logits.dims[axis], int) and table.dims != (logits.dims[axis],):
        raise Error(f"{setting} has {table.dims[0]} values, but the model has {logits.dims[axis]} classes.")
    return table


FORMULAS: dict[str, Callable[[Builder, Tensor, Tensor, Loss], Total]] = {
    formula.__name__: formula
    for formula in (cross_entropy, causal_lm, mse, l1, huber, bce_with_logits, kl_div, distillation)
}
