"""The losses that compare an output with labels: one for each element, or for each set of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.idioms import softplus
from ortclip.graph.tensor import Tensor
from ortclip.losses.attached import LossContext, LossOperands
from ortclip.losses.base import BuiltIn, IgnoringLabels, OnLogits, OverClasses
from ortclip.losses.labels import beside_classes, class_labels, float_labels
from ortclip.losses.terms import Total
from ortclip.options import option


class ElementwiseLoss(BuiltIn):
    """The mean of a term for each element, whose label is a float."""

    def terms(self, op: Builder, output: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        op, output = model.op, self.logits(model, name, output, None) if isinstance(self, OnLogits) else output
        labels = float_labels(model, self.labels, output)
        self.note(model, name)
        model.compared.append(LossOperands(self, output, labels, None))
        terms = self.terms(op, output, labels)
        return Total(op.ReduceSum(terms, keepdims=0), shapes.element_count(op, terms, range(terms.rank), terms.dtype))


class Mse(ElementwiseLoss, name="mse"):
    def terms(self, op: Builder, output: Tensor, labels: Tensor) -> Tensor:
        error = output - labels
        return error * error


class L1(ElementwiseLoss, name="l1"):
    def terms(self, op: Builder, output: Tensor, labels: Tensor) -> Tensor:
        return op.Abs(output - labels)


@dataclass(frozen=True, kw_only=True)
class Huber(ElementwiseLoss, name="huber"):
    delta: float = option(1.0, "The error at which the square gives way to a line.", above=0)

    def terms(self, op: Builder, output: Tensor, labels: Tensor) -> Tensor:
        error = op.Abs(output - labels)
        return op.Where(error < self.delta, 0.5 * error * error, self.delta * (error - 0.5 * self.delta))


@dataclass(frozen=True, kw_only=True)
class BceWithLogits(ElementwiseLoss, OnLogits, name="bce_with_logits"):
    pos_weight: Sequence[float] | None = option(None, "The weight of positive labels, or one for each class.", least=0)

    def terms(self, op: Builder, output: Tensor, labels: Tensor) -> Tensor:
        positive = labels
        if (weights := self.pos_weight) is not None:
            positive *= weights[0] if len(weights) == 1 else _per_class(op, output, -1, "pos_weight", weights)
        return positive * softplus(op, -output) + (1 - labels) * softplus(op, output)


class Softmaxed(OnLogits):
    """A loss of the softmax over an axis of classes."""

    def formula(self, op: Builder, logits: Tensor, labels: Tensor, axis: int) -> Total:
        raise NotImplementedError

    def labels_for(self, model: LossContext, logits: Tensor, axis: int) -> Tensor:
        return float_labels(model, self.labels, logits)

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        axis = self.axis(model, output) if isinstance(self, OverClasses) else output.rank - 1
        if isinstance(self, OverClasses) and axis != self.given_axis(output):
            model.notes.append(f"The classes of {name!r} lie along axis {axis}. If not, set class_axis.")
        logits = self.logits(model, name, output, axis)
        labels = self.labels_for(model, logits, axis)
        self.note(model, name)
        model.compared.append(LossOperands(self, logits, labels, axis))
        return self.formula(model.op, logits, labels, axis)


@dataclass(frozen=True, kw_only=True)
class NllLoss(Softmaxed):
    label_smoothing: float = option(0.0, "The share of each label that is spread over all classes.", least=0, most=1)
    class_weights: Sequence[float] | None = option(None, "One weight for each class: 1,2,0.5.", least=0)

    def labels_for(self, model: LossContext, logits: Tensor, axis: int) -> Tensor:
        if logits.rank < (1 if isinstance(self, OverClasses) else 2) or logits.dims[axis] == 1:
            raise Error(f"{self.name} cannot read {logits}. For one logit per row, use bce_with_logits.")
        return class_labels(model, self.labels, logits, axis, getattr(self, "ignore_index", IGNORED_LABEL))

    def formula(self, op: Builder, logits: Tensor, labels: Tensor, axis: int) -> Total:
        labels = beside_classes(op, labels, logits, axis)
        counted = (labels >= 0) & (labels < shapes.size(op, logits, axis))
        safe = op.Where(counted, labels, 0)
        log_p = op.LogSoftmax(logits, axis=axis)
        terms, weights = -op.GatherElements(log_p, safe, axis=axis), op.cast(counted, logits.dtype)
        if self.class_weights is not None:
            table = _per_class(op, logits, axis, "class_weights", self.class_weights)
            weights *= op.Gather(table, safe)
            terms, log_p = terms * weights, log_p * op.Reshape(table, [-1] + [1] * (logits.rank - axis - 1))
        if smoothing := self.label_smoothing:
            terms = (1 - smoothing) * terms - smoothing * op.ReduceMean(log_p, [axis])
        # Gathering would wrap a negative label round. NaN makes a host that checks nothing skip the step.
        otherwise = op.Where(op.Equal(labels, IGNORED_LABEL), op.constant(0, logits.dtype), math.nan)
        return Total(op.ReduceSum(op.Where(counted, terms, otherwise), keepdims=0), op.ReduceSum(weights, keepdims=0))


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(NllLoss, OverClasses, IgnoringLabels, name="cross_entropy"):
    pass


class CausalLm(NllLoss, name="causal_lm"):
    def formula(self, op: Builder, logits: Tensor, labels: Tensor, axis: int) -> Total:
        """Position i predicts label i + 1. Shifting the labels spares a copy of the logits."""
        following = op.Slice(labels, [1], [2**63 - 1], [-1])
        return super().formula(op, logits, shapes.pad(op, following, [0, 1], [-1], IGNORED_LABEL), axis)


@dataclass(frozen=True, kw_only=True)
class KlDiv(Softmaxed, OverClasses, name="kl_div"):
    def formula(self, op: Builder, logits: Tensor, labels: Tensor, axis: int) -> Total:
        return _divergence(op, logits, labels, op.Log(labels), axis)


@dataclass(frozen=True, kw_only=True)
class Distillation(Softmaxed, OverClasses, name="distillation"):
    temperature: float = option(1.0, "What the scores are divided by.", above=0)

    def formula(self, op: Builder, logits: Tensor, labels: Tensor, axis: int) -> Total:
        log_target = op.LogSoftmax(labels / self.temperature, axis=axis)
        total, count = _divergence(op, logits / self.temperature, op.Exp(log_target), log_target, axis)
        return Total(total * self.temperature**2, count)


def _divergence(op: Builder, logits: Tensor, target: Tensor, log_target: Tensor, axis: int) -> Total:
    """The KL divergence, averaged over the first axis as PyTorch's "batchmean" is."""
    terms = op.Where(op.Equal(target, 0), 0, target * (log_target - op.LogSoftmax(logits, axis=axis)))
    return Total(op.ReduceSum(terms, keepdims=0), shapes.element_count(op, logits, [0], logits.dtype))


def _per_class(op: Builder, logits: Tensor, axis: int, setting: str, values: object) -> Tensor:
    table = op.constant(values, logits.dtype)
    if isinstance(logits.dims[axis], int) and table.dims != (logits.dims[axis],):
        raise Error(f"{setting} has {table.dims[0]} values, but the model has {logits.dims[axis]} classes.")
    return table
