"""Each task's own measures. A batch gives a tally, which does not depend on how batches and ranks share the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortclip.data.options import data_extra
from ortclip.files import Array
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor
from ortclip.losses.attached import LossOperands
from ortclip.losses.built_in import CausalLm, NllLoss

# Cosines that differ by less are a tie: the same text, in another batch.
_ROUNDING = 1e-5
_COSINES_AT_ONCE = 2**24


class Metric(ABC):
    """`tally` takes the values of `tensors` on a batch, and gives a vector."""

    tensors: tuple[Tensor, ...] = ()
    # Whether tallies are counts, which are added. If not, they are joined end to end.
    adds_up = True

    @abstractmethod
    def tally(self, *values: Array) -> Array: ...

    @abstractmethod
    def scores(self, tally: Array) -> dict[str, float | None]: ...


def metrics_for(op: Builder, compared: LossOperands, classes: Sequence[str], *, writes_text: bool) -> list[Metric]:
    """Those that suit what a loss has compared. `classes` are the names of the model's outputs."""
    loss, output, labels, axis, *_ = compared
    if loss.name == "contrastive":
        return [Recall(output, labels)]
    if loss.name == "bce_with_logits":
        width = output.dims[-1] if output.rank == 2 else 1
        decided = op.cast(output > 0, INT64), op.Where(labels >= 0, op.cast(labels > 0.5, INT64), -1)
        return [BinaryF1(*decided, width if isinstance(width, int) else 1)]
    if isinstance(loss, NllLoss) and axis is not None:
        predicted = op.ArgMax(output, axis=axis, keepdims=0)
        labels, width = op.Reshape(labels, op.Shape(predicted)), output.dims[axis]
        if isinstance(loss, CausalLm):
            predicted, labels = op.Slice(predicted, [0], [-1], [-1]), op.Slice(labels, [1], [2**63 - 1], [-1])
        has_entities = predicted.rank == 2 and any(name.startswith(("B-", "I-")) for name in classes)
        counted = ClassF1(predicted, labels, width if isinstance(width, int) and not writes_text else 0)
        return [counted, EntityF1(predicted, labels, classes)] if has_entities else [counted]
    if axis is None and all(dim == 1 for dim in output.dims[1:]):
        return [RankCorrelation(output, labels)]
    return []


class ClassF1(Metric):
    """Accuracy, and the mean F1 of the classes that occur, as scikit-learn's macro average."""

    def __init__(self, predicted: Tensor, labels: Tensor, classes: int) -> None:
        self.tensors, self._classes = (predicted, labels), classes

    def tally(self, *values: Array) -> Array:
        """Right and judged labels; then, for each class, its hits, and how often it is predicted or meant."""
        predicted, labels = values
        judged, right = labels >= 0, predicted == labels
        mentioned = labels[right], np.concatenate([predicted[judged], labels[judged]])
        by_class = [np.bincount(x, minlength=self._classes) for x in mentioned] if self._classes else []
        return np.concatenate([[right.sum(), judged.sum()], *by_class])

    def scores(self, tally: Array) -> dict[str, float | None]:
        hits, mentions = tally[2:].reshape(2, -1)
        each = 2 * hits[mentions > 0] / mentions[mentions > 0]
        return {"accuracy": _ratio(*tally[:2]), "f1": _ratio(each.sum(), len(each))}


class BinaryF1(ClassF1):
    """Each output is a class of its own. With several, the micro average counts all their labels together."""

    def tally(self, *values: Array) -> Array:
        predicted, labels = (x.reshape(-1, self._classes) for x in values)
        judged, right = labels >= 0, predicted == labels
        by_class = (right & (labels == 1)).sum(axis=0), ((predicted + labels) * judged).sum(axis=0)
        return np.concatenate([[right.sum(), judged.sum()], *by_class])

    def scores(self, tally: Array) -> dict[str, float | None]:
        hits, mentions = tally[2:].reshape(2, -1).sum(axis=1)
        return super().scores(tally) | {"micro_f1": _ratio(2 * hits, mentions) if self._classes > 1 else None}


class EntityF1(Metric):
    """An entity is found if its type, its first word and its last are all right, as in CoNLL's evaluation."""

    def __init__(self, predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> None:
        self.tensors, self._tags = (predicted, labels), np.array(classes)

    def tally(self, *values: Array) -> Array:
        counts = np.zeros(2)
        for predicted, labels in zip(*values, strict=True):
            found, meant = (entities(self._tags[x[labels >= 0]].tolist()) for x in (predicted, labels))
            counts += 2 * len(found & meant), len(found) + len(meant)
        return counts

    def scores(self, tally: Array) -> dict[str, float | None]:
        return {"entity_f1": _ratio(*tally)}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, the start and the end of each, from tags in IOB1, IOB2, IOBES or BILOU."""
    found, start, open_type = set(), 0, None
    for place, tag in enumerate([*tags, "O"]):
        role, _, kind = tag.partition("-")
        if open_type is not None and (role not in ("I", "E", "L") or kind != open_type):
            found.add((open_type, start, place))
            open_type = None
        if open_type is None and tag != "O":
            start, open_type = place, kind or role
        if open_type is not None and role in ("E", "S", "L", "U"):
            found.add((open_type, start, place + 1))
            open_type = None
    return found


class RankCorrelation(Metric):
    """Spearman's, between one number for each row and its label."""

    adds_up = False

    def __init__(self, output: Tensor, labels: Tensor) -> None:
        self.tensors = output, labels

    def tally(self, *values: Array) -> Array:
        return np.stack([x.ravel() for x in values], axis=1).ravel()

    def scores(self, tally: Array) -> dict[str, float | None]:
        first, second = (_centred_ranks(x) for x in tally.reshape(-1, 2).T)
        spread = math.sqrt((first @ first) * (second @ second))
        return {"spearman": _ratio(first @ second, spread) if np.isfinite(tally).all() else None}


def _centred_ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (counts.cumsum() - counts / 2)[places]
    return ranks - len(values) / 2


class Recall(Metric):
    """At 1: how often an anchor's nearest text, among the matches and negatives of all rows, is a match of its own."""

    adds_up = False

    def __init__(self, anchors: Tensor, candidates: Tensor) -> None:
        self.tensors = anchors, candidates

    def tally(self, *values: Array) -> Array:
        """For each embedding: its size, its role (0 an anchor, 1 a match, 2 a negative), and its direction."""
        embeddings = np.concatenate(values)
        roles = np.minimum(np.arange(len(embeddings)) // len(values[0]), 2)
        directions = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        return np.column_stack([np.full(len(roles), embeddings.shape[1]), roles, directions]).astype(np.float32).ravel()

    def scores(self, tally: Array) -> dict[str, float | None]:
        table = tally.reshape(-1, int(tally[0]) + 2)
        anchors, matches, negatives = (table[table[:, 1] == role, 2:] for role in range(3))
        candidates, hits = np.concatenate([matches, negatives]), 0
        for some in np.array_split(anchors, 1 + len(anchors) * len(candidates) // _COSINES_AT_ONCE):
            cosines = some @ candidates.T
            is_nearest = cosines >= cosines.max(axis=1, keepdims=True) - _ROUNDING
            is_nearest[is_nearest.all(axis=1)] = False  # a model that embeds all texts alike finds none
            is_own = some @ anchors.T >= 1 - _ROUNDING  # an anchor may stand in several rows, with several matches
            hits += (is_nearest[:, : len(matches)] & is_own).any(axis=1).sum()
        return {"recall": _ratio(hits, len(anchors))}


class WordErrorRate(Metric):
    """The fewest words to substitute, delete and insert, over the words that were meant. Its values are texts."""

    def tally(self, *values: Array) -> Array:
        with data_extra():
            from rapidfuzz.distance import Levenshtein
        pairs = [(found.split(), meant.split()) for found, meant in zip(*values, strict=True)]
        return np.array([sum(Levenshtein.distance(*pair) for pair in pairs), sum(len(meant) for _, meant in pairs)])

    def scores(self, tally: Array) -> dict[str, float | None]:
        return {"wer": _ratio(*tally)}


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
