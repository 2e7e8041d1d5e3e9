"""A loss as a sum of means. Batches add up to one larger batch only if each mean is weighed by its own count."""

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortclip.graph.builder import Builder
from ortclip.graph.dims import Symbol, product
from ortclip.graph.replay import origin
from ortclip.graph.semantics import operand, source_of
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.graph.traits import COPIES, RANDOM
from ortclip.iterables import grouped

_LABEL_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
# Counts are made from labels in a few steps. Two that differ only further back are taken to differ.
_DEEPEST = 12


class Total(NamedTuple):
    """A sum, and the count that PyTorch divides it by."""

    sum: Tensor
    divisor: Tensor


@dataclass(frozen=True)
class LossTerm:
    """A mean and its count, as float32 scalars. A mean of nothing is 0. A term that is no known mean counts as 1."""

    mean: Tensor
    count: Tensor

    @property
    def is_counted(self) -> bool:
        return bool(self.count.constant != 1)


def as_term(op: Builder, total: Total, weight: float) -> LossTerm:
    summed, count = total
    mean = summed if count.constant == 1 else summed / op.Where(count > 0, count, 1)
    return LossTerm(op.cast(mean if weight == 1 else mean * weight, FLOAT), op.cast(count, FLOAT))


def totals_in(op: Builder, loss: Tensor) -> list[Total]:
    """Takes apart a scalar that a model or a function computes, as far as it is a weighted sum of means over labels."""
    if (mean := _mean_over_labels(op, loss)) is not None:
        return [mean]
    parts = _summands(op, loss)
    if any(part.divisor.constant != 1 for part in parts):
        return parts
    return [Total(loss if loss.known_dims == () else op.Reshape(loss, []), op.constant(1, loss.dtype))]


def _summands(op: Builder, loss: Tensor) -> list[Total]:
    call = source_of(loss, COPIES).producer
    if call is None or call.operator not in ("Add", "Sub", "Mul", "Div"):
        return []
    a, b = call.inputs
    if a is None or b is None or a.known_dims != () or b.known_dims != ():
        return []
    if call.operator in ("Add", "Sub"):
        first, second = totals_in(op, a), totals_in(op, b)
        return first + [Total(-x, count) if call.operator == "Sub" else Total(x, count) for x, count in second]
    if call.operator == "Mul" and a.constant is not None:
        a, b = b, a
    if b.constant is None or not a.is_float:
        return []
    return [
        Total(op.emit(call.operator, [op.cast(x, b.dtype), b])[0], op.cast(n, b.dtype)) for x, n in totals_in(op, a)
    ]


def _mean_over_labels(op: Builder, loss: Tensor) -> Total | None:
    """The sum and the count of one of ONNX's own losses, as `autodiff` lowers their mean, or of a mean under a mask."""
    call = source_of(loss, COPIES).producer
    if call is None or not call.inputs or (first := call.inputs[0]) is None:
        return None
    is_label_loss = origin(call.node)[0] in _LABEL_LOSSES
    if call.operator == "ReduceMean" and is_label_loss:
        return Total(op.ReduceSum(first, keepdims=0), op.cast(op.Size(first), first.dtype))
    if call.operator != "Div" or (divisor := call.inputs[1]) is None:
        return None
    return Total(first, divisor) if is_label_loss or _is_masked_mean(first, divisor) else None


def _is_masked_mean(total: Tensor, count: Tensor) -> bool:
    """sum(...) / sum(mask), where the mask is made of flags."""
    mask = operand(source_of(count, COPIES), "ReduceSum")
    is_flags = mask is not None and not source_of(mask, COPIES).is_float
    return is_flags and total.known_dims == count.known_dims == () and operand(total, "ReduceSum") is not None


def joined(terms: Sequence[LossTerm], rows: Tensor) -> list[LossTerm]:
    """Adds up the terms whose counts are in proportion in every batch. If several are left, each has a count."""
    groups = grouped(terms, lambda term: _unit(term.count if term.is_counted else rows))
    counts = (group[0].count if group[0].is_counted or len(groups) == 1 else rows for group in groups.values())
    return [LossTerm(total(term.mean for term in group), n) for group, n in zip(groups.values(), counts, strict=True)]


def total(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, tensors)


def _unit(count: Tensor) -> Hashable:
    """What a count is a fixed multiple of."""
    count = source_of(count, COPIES)
    if (sizes := operand(count, "ReduceProd")) is not None and sizes.contents is not None:
        dims = sizes.contents.tolist()
    elif (whole := operand(count, "Size")) is not None and whole.known_dims is not None:
        dims = list(whole.dims)
    else:
        return None if count.constant is not None else _formula(count, _DEEPEST)
    if None in dims:
        return count
    return size.powers if isinstance(size := product(dims), Symbol) else None


def _formula(x: Tensor | None, depth: int) -> Hashable:
    """Equal for two tensors only if their elements are."""
    if x is not None and x.contents is not None and None not in (elements := tuple(x.contents.ravel().tolist())):
        return x.dtype, x.contents.shape, elements
    if x is None or (call := x.producer) is None or not depth:
        return x
    if call.operator in RANDOM or call.captures or len(call.outputs) > 1:
        return x
    return call.operator, repr(call.attributes), tuple(_formula(read, depth - 1) for read in call.inputs)
