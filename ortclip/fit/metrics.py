"""Accuracy, F1 and perplexity, from counts that batches and ranks can add up."""

import math
from collections.abc import Sequence

import numpy as np

from ortclip.files import Array
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor
from ortclip.losses.attached import LossOperands
from ortclip.losses.built_in import CausalLm, NllLoss

# exp overflows a little above this.
_LARGEST_EXPONENT = 700


class Metrics:
    """Of the first loss, if it has classes. `tensors` are the predictions and the labels that `counts` takes."""

    def __init__(self, op: Builder, compared: Sequence[LossOperands], terms: int) -> None:
        self.tensors: tuple[Tensor, ...] = ()
        # How many have an F1. For a binary loss, each output is one.
        self._classes, self._is_binary, self._is_likelihood = 0, False, False
        if not compared:
            return
        loss, logits, labels, axis = compared[0]
        if loss.name == "bce_with_logits":
            self._is_binary, width = True, logits.dims[-1] if logits.rank == 2 else 1
            self._classes = width if isinstance(width, int) else 1
            self.tensors = op.cast(logits > 0, INT64), op.Where(labels >= 0, op.cast(labels > 0.5, INT64), -1)
        elif isinstance(loss, NllLoss) and axis is not None:
            predicted = op.ArgMax(logits, axis=axis, keepdims=0)
            labels = op.Reshape(labels, op.Shape(predicted))
            if isinstance(loss, CausalLm):
                predicted, labels = op.Slice(predicted, [0], [-1], [-1]), op.Slice(labels, [1], [2**63 - 1], [-1])
                self._is_likelihood = (terms, loss.weight, loss.label_smoothing, loss.class_weights) == (1, 1, 0, None)
            elif isinstance(width := logits.dims[axis], int):
                self._classes = width
            self.tensors = predicted, labels

    def __len__(self) -> int:
        return 2 + 2 * self._classes

    def counts(self, results: Sequence[Array]) -> Array:
        """Right and judged labels; then, for each class, its hits, and how often it is predicted or meant."""
        if not results:
            return np.zeros(len(self))
        predicted, labels = (x.reshape(-1, self._classes if self._is_binary else 1) for x in results)
        judged = labels >= 0
        right = predicted == labels
        if self._is_binary:
            by_class = [(right & (labels == 1)).sum(axis=0), ((predicted + labels) * judged).sum(axis=0)]
        else:
            mentioned = labels[right], np.concatenate([predicted[judged], labels[judged]])
            by_class = [np.bincount(x, minlength=self._classes) for x in mentioned] if self._classes else []
        return np.concatenate([[right.sum(), judged.sum()], *by_class])

    def accuracy(self, counts: Sequence[float]) -> float | None:
        return counts[0] / counts[1] if counts[1] else None

    def f1(self, counts: Sequence[float]) -> float | None:
        """The mean over the classes that occur, as scikit-learn's macro average."""
        hits, mentions = np.reshape(counts[2:], (2, -1))
        return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0])) if mentions.any() else None

    def perplexity(self, loss: float) -> float | None:
        if not self._is_likelihood:
            return None
        return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
