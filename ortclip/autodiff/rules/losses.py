"""The losses that a model may hold itself."""

from typing import Any

from ortclip.autodiff.registry import lowering
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor


@lowering("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    op: Builder,
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> Tensor:
    labels, counted = op.cast(labels, INT64), None
    if ignore_index is not None:
        counted = ~op.Equal(labels, ignore_index)
        labels = op.Where(counted, labels, 0)
    losses = -op.Squeeze(op.GatherElements(log_probabilities, op.Unsqueeze(labels, [1]), axis=1), [1])
    weights = None if class_weights is None else op.Gather(class_weights, labels)
    if counted is not None:
        losses = op.Where(counted, losses, 0)
        weights = op.cast(counted, losses.dtype) if weights is None else op.Where(counted, weights, 0)
    if weights is not None and class_weights is not None:
        losses *= weights
    if reduction == "none":
        return losses
    if reduction == "sum":
        return op.ReduceSum(losses, keepdims=0)
    if weights is None:
        return op.ReduceMean(losses, keepdims=0)
    return op.ReduceSum(losses, keepdims=0) / op.ReduceSum(weights, keepdims=0)


@lowering("SoftmaxCrossEntropyLoss")
def cross_entropy(op: Builder, scores: Tensor, *rest: Tensor | None, **attributes: Any) -> tuple[Tensor, ...]:
    log_probabilities = op.LogSoftmax(scores, axis=1)
    return op.NegativeLogLikelihoodLoss(log_probabilities, *rest, **attributes), log_probabilities
