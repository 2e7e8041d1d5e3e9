"""Finds, once for each mask, where attention may skip scores and where it need not look at the mask at all.

The results are ordinary tensors, so all heads, layers and passes that share a mask share them too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.trace import maker_of, operand, operator_of, volume
from ortclip.fusion.patterns.attention import Scores
from ortclip.fusion.regions import place_of, stage_of
from ortclip.graph.dims import Dim, Dims, product
from ortclip.graph.tensor import FLOAT, Call, Tensor

# Below this, a score has a weight of exactly 0 beside any score above it.
_HIDDEN = -1e30
# One tile holds this many keys, so there is nothing to skip.
_FEWEST_KEYS = 64


class Spans(NamedTuple):
    """Positions along the keys for each query, or the other way round."""

    # Outside these, every weight is 0.
    first: Tensor
    stop: Tensor
    # Between these, the masks change no score.
    first_unmasked: Tensor
    stop_unmasked: Tensor


@dataclass
class Masking:
    """What a softmax's kernels may know beyond its formula."""

    peak: Tensor
    # The scores after the last mask.
    masked: Tensor
    # For each mask, and the scores to which it is applied: the value with which it does nothing.
    neutral: dict[tuple[Tensor, Tensor], float] = field(default_factory=dict)
    # By whether they run along the keys.
    spans: dict[bool, Spans] = field(default_factory=dict)
    weights: Tensor | None = None
    log_sum_exp: Tensor | None = None

    def hints(self) -> Iterator[Tensor]:
        yield from (x for spans in self.spans.values() for x in spans)
        yield from [] if self.log_sum_exp is None else [self.log_sum_exp]

    def hints_for(self, result: Tensor, *, along_keys: bool) -> list[Tensor]:
        """The log-sum-exp is only for a later pass, since the softmax's own kernel makes it."""
        is_later = stage_of(maker_of(result).node) != stage_of(maker_of(self.peak).node)
        log_sum_exp = [self.log_sum_exp] if self.log_sum_exp is not None and is_later else []
        return [*self.spans.get(along_keys, ()), *log_sum_exp]


def add_hints(op: GpuTrace, attentions: Iterable[Scores]) -> dict[Scores, Masking]:
    """Scores that may be hidden in some way which is not understood get none."""
    old = list(op.calls)
    maskings = {scores: masking for scores in attentions if (masking := _masking_of(op, scores)) is not None}
    due: dict[Call | None, list[Tensor]] = defaultdict(list)
    for masking in maskings.values():
        due[masking.peak.producer] += (x for spans in masking.spans.values() for x in spans)
        if masking.weights is not None and masking.log_sum_exp is not None:
            due[masking.weights.producer].append(masking.log_sum_exp)
    if due:
        op.reorder(made for call in old for made in (*(x.producer for x in due.get(call, ())), call) if made)
    return maskings


def _masking_of(op: GpuTrace, scores: Scores) -> Masking | None:
    peaks = [y for y in scores.results if operator_of(y) == "ReduceMax"]
    steps = list(_masking_steps(scores, operand(peaks[0]))) if len(peaks) == 1 else []
    if len(peaks) != 1 or not _is_plain_matmul(scores, steps[-1][1] if steps else operand(peaks[0])):
        return None
    (peak,), keys = peaks, scores.dims[-1]
    while steps and _scales(*steps[-1]):  # before any mask
        steps.pop()
    if steps and isinstance(keys, int) and keys <= _FEWEST_KEYS:
        return None
    masking = Masking(peak, steps[0][0] if steps else operand(peak))
    with op.scope(place_of(maker_of(peak).node)):
        if steps:
            _add_spans(op, masking, steps[::-1], {scores.runs_along_keys(y) for y in scores.results})
        _add_log_sum_exp(op, scores, masking)
    return masking


def _masking_steps(scores: Scores, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """From the softmax backwards: the scores after and before each addition, selection or scaling."""
    while y.producer is not None and not scores.tiles[y]:
        inner = [x for x in y.producer.inputs if x is not None and x in scores.tiles]
        if len(inner) != 1 or not (x := inner[0]).is_float:
            return
        if operator_of(y) in ("Add", "Where") or (operator_of(y) == "Sub" and operand(y) is x) or _scales(y, x):
            yield y, x
        elif operator_of(y) not in ("Cast", "Reshape"):
            return
        y = x


def _scales(y: Tensor, x: Tensor) -> bool:
    """Whether `y` is `x` times a single number, or divided by one."""
    is_linear = operator_of(y) == "Mul" or (operator_of(y) == "Div" and operand(y) is x)
    return is_linear and volume(operand(y, int(operand(y) is x))) == 1


def _is_plain_matmul(scores: Scores, y: Tensor) -> bool:
    """Whether nothing but single numbers, such as a scale or a cap, has met the matmul."""
    if operator_of(y) == "MatMul":
        return True
    inputs = [x for x in maker_of(y).inputs[: 1 if operator_of(y) == "Reshape" else None] if x is not None]
    return all(_is_plain_matmul(scores, x) if x in scores.tiles else volume(x) == 1 for x in inputs)


def _add_spans(op: GpuTrace, masking: Masking, steps: Sequence[tuple[Tensor, Tensor]], directions: set[bool]) -> None:
    bias, unmasked, heads = op.constant(0.0), op.constant(True), steps[0][0].dims[:-2]
    for y, x in steps:
        bias, unmasked = (_regrouped(op, z, heads, y.dims[:-2]) for z in (bias, unmasked))
        heads = y.dims[:-2]
        if operator_of(y) == "Where":
            mask, is_first = operand(y), operand(y, 1) is x
            masking.neutral[mask, y], fill = is_first, op.cast(operand(y, 1 + is_first), FLOAT)
            keeps = mask if is_first else ~mask
            bias, unmasked = op.Where(keeps, bias, fill), unmasked & keeps
            continue
        other = operand(y, int(operand(y) is x))
        bias = op.arithmetic(operator_of(y), bias, wide := op.cast(other, FLOAT))
        if not _scales(y, x):
            masking.neutral[other, y], unmasked = 0, unmasked & op.Equal(wide, 0)
    dims = (1, 1, *bias.dims)[-max(bias.rank, 2) :]
    visible = ~(op.reshaped(bias, dims) < _HIDDEN)  # NaN is
    # The softmax of a query that sees nothing is spread over all keys.
    matters = visible | op.Equal(op.ReduceMax(op.cast(visible, FLOAT), [-1]), 0)
    for along_keys in sorted(directions):
        axis = -1 if along_keys else -2
        masking.spans[along_keys] = _spans(op, matters, unmasked, axis, masking.masked.dims[axis])


def _regrouped(op: GpuTrace, x: Tensor, before: Dims, after: Dims) -> Tensor:
    """What is broadcast against the scores, once their leading axes have been reshaped."""
    if before == after:
        return x
    if product(x.dims[:-2]) == 1:
        return op.reshaped(x, x.dims[-2:])
    return op.reshaped(op.expanded(x, (*before, *x.dims[-2:])), (*after, *x.dims[-2:]))


def _spans(op: GpuTrace, matters: Tensor, unmasked: Tensor, axis: int, length: Dim) -> Spans:
    end = op.number(length)
    places = op.cast(op.assume(op.Range(0, end, 1), [length]), FLOAT)
    places, end = op.reshaped(places, [1, length] if axis == -1 else [length, 1]), op.cast(end, FLOAT)

    def first(where: Tensor) -> Tensor:
        return op.ReduceMin(op.Where(where, places, end), [axis])

    start, stop = first(matters), op.ReduceMax(op.Where(matters, places + 1, 0), [axis])
    return Spans(start, stop, first(unmasked), first(~unmasked & (places > first(unmasked))))


def _add_log_sum_exp(op: GpuTrace, scores: Scores, masking: Masking) -> None:
    if len({stage_of(y.producer.node) for y in scores.results if y.producer is not None}) == 1:
        return
    for weights in (y for y in scores.tiles if operator_of(y) == "Div" and operator_of(operand(y)) == "Exp"):
        exponentials, total = operand(weights), operand(weights, 1)
        shifted = operand(exponentials).producer
        if shifted is None or shifted.operator != "Sub" or shifted.inputs != (operand(masking.peak), masking.peak):
            continue
        if operator_of(total) == "ReduceSum" and operand(total) is exponentials and total.dims == masking.peak.dims:
            masking.weights, masking.log_sum_exp = weights, masking.peak + op.Log(total)
