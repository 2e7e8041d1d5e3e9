"""Connectionist temporal classification: the likelihood of a transcript, summed over all its alignments.

A row's states are its labels with a blank around each. A loop carries the log-likelihood of being in each state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.frontends.feeding import note_feeding
from ortclip.graph import loops, shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, symbol
from ortclip.graph.tensor import INT64, Tensor
from ortclip.losses.attached import LossContext, LossOperands
from ortclip.losses.base import OverClasses
from ortclip.losses.labels import labels_input
from ortclip.losses.terms import Total
from ortclip.options import option

# The logarithm of 0. With a true infinity, the gradient would be NaN in the states that cannot be reached yet.
_NEVER = -1e30


@dataclass(frozen=True, kw_only=True)
class Ctc(OverClasses, name="ctc"):
    blank: int = option(0, "The class of the blank, which may count from the end.")
    lengths: str | None = option(None, "The input or output that counts each row's frames.")
    label_lengths: str | None = option(None, "The one that counts each row's labels.")
    zero_infinity: bool = option(False, "A row with too few frames has a loss of 0.")

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        op, order = model.op, self._rows_frames_classes(model, output)
        output = self.logits(model, name, output, order[2])
        logits = shapes.transpose(op, output, order)
        logits = op.Squeeze(logits, list(range(3, output.rank))) if output.rank > 3 else logits
        rows, classes, blank = logits.dims[0], logits.dims[2], self.blank
        if not (-classes <= blank < classes if isinstance(classes, int) else blank >= 0):
            raise Error(f"blank is {blank}, but the loss reads {output}.")
        blank += classes if isinstance(classes, int) and blank < 0 else 0
        rows = rows if model.rows is None or model.members is not None else model.rows
        given = labels_input(model, self.labels, INT64, (rows, symbol(f"{self.labels}_length")))
        if given.rank != 2:
            raise Error(
                f"ctc needs a row of labels for each example, but the input {given} is none. Give it other labels."
            )
        model.classes[self.labels] = classes if isinstance(classes, int) else None
        # Reshaping fails on a wrong number of rows, where one would broadcast in silence.
        labels = shapes.reshape(op, op.cast(given, INT64), shapes.size(op, logits, 0), shapes.size(op, given, 1))
        if self.label_lengths is None:
            note_feeding(given.value, padding=IGNORED_LABEL, blank=blank)
        else:
            counts, width = _lengths(model, self.label_lengths, rows, logits), shapes.size(op, labels, 1)
            labels = op.Where(shapes.positions(op, width) < counts, labels, IGNORED_LABEL)
            labels = op.Where((counts < 0) | (counts > width), blank, labels)  # which no label may be
        lengths = None if self.lengths is None else _lengths(model, self.lengths, rows, logits)
        self.note(model, name, f", with frames along axis {order[1]}, classes along {order[2]}, and the blank {blank}")
        model.compared.append(LossOperands(self, logits, labels, 2, lengths))
        return _ctc(op, logits, labels, lengths, blank, zero_infinity=self.zero_infinity)

    def _rows_frames_classes(self, model: LossContext, output: Tensor) -> list[int]:
        """The axes of rows, frames and classes, and then any others, which have the size 1."""
        axis = model.semantics.channel_axis(output) if self.class_axis is None else self.given_axis(output)
        classes = axis or output.rank - 1
        others = [other for other in range(output.rank) if other != classes]
        ones = [other for other in others[:0:-1] if output.dims[other] == 1][: max(output.rank - 3, 0)]
        if output.rank - len(ones) != 3 or axis == 0:
            raise Error(f"ctc needs an output of rows, frames and classes, and cannot read {output}.")
        first, second = (other for other in others if other not in ones)
        if output.dims[first] != model.rows and output.dims[second] == model.rows:
            first, second = second, first
        return [first, second, classes, *ones]


def _lengths(model: LossContext, name: str, rows: Dim, logits: Tensor) -> Tensor:
    """A column, from a tensor that the model computes, or else from an input."""
    computed = {**model.inner, **model.outputs}
    given = computed[name] if name in computed else labels_input(model, name, INT64, (rows,))
    return shapes.reshape(model.op, model.op.cast(given, INT64), shapes.size(model.op, logits, 0), 1)


def _ctc(
    op: Builder, logits: Tensor, labels: Tensor, lengths: Tensor | None, blank: int, *, zero_infinity: bool
) -> Total:
    """`logits` are [rows, frames, classes], `labels` [rows, longest], and `lengths` counts each row's frames."""
    frames, classes = (op.Squeeze(shapes.size(op, logits, axis)) for axis in (1, 2))
    labels = shapes.pad(op, labels, [0, 1], [1], IGNORED_LABEL)  # so that even empty rows have states to shift
    is_label = (labels >= 0) & (labels < classes) & ~op.Equal(labels, blank)
    counts = op.ReduceSum(op.cast(is_label, INT64), [1])
    states = _with_blanks(op, op.Where(is_label, labels, blank), blank)
    wanted = op.Expand(op.Unsqueeze(states, [1]), shapes.vector(op, shapes.shape(op, logits, 0, 2), 1))
    emitted = op.Max(op.GatherElements(op.LogSoftmax(logits, axis=2), wanted, axis=2), _NEVER)
    final = _last_frame(op, op.Transpose(emitted, perm=[1, 0, 2]), states, lengths, blank)

    places = shapes.positions(op, shapes.size(op, states, 1))
    is_end = op.Equal(places, 2 * counts) | op.Equal(places, 2 * counts - 1)
    likelihood = op.ReduceLogSumExp(op.Where(is_end, final, _NEVER), [1])
    losses = -likelihood / op.cast(op.Max(counts, 1), logits.dtype)
    losses = op.Where(likelihood < _NEVER / 2, 0 if zero_infinity else math.inf, losses)

    # NaN makes a host that checks nothing skip the step.
    is_padding = shapes.positions(op, shapes.size(op, labels, 1)) >= counts
    is_stray = op.Xor(is_padding, op.Equal(labels, IGNORED_LABEL))
    is_wrong = op.ReduceSum(op.cast(is_stray, INT64), [1]) > 0
    if lengths is not None:
        is_wrong |= (lengths < 0) | (lengths > frames)
    total = op.ReduceSum(op.Where(is_wrong, math.nan, losses), keepdims=0)
    return Total(total, shapes.element_count(op, logits, [0], logits.dtype))


def _with_blanks(op: Builder, labels: Tensor, blank: int) -> Tensor:
    pairs = shapes.pad(op, op.Unsqueeze(labels, [2]), [1, 0], [2], blank)
    return shapes.pad(op, op.Flatten(pairs, axis=1), [0, 1], [1], blank)


def _shifted(op: Builder, x: Tensor, places: int, filler: float) -> Tensor:
    return shapes.pad(op, x, [places, -places], [1], filler)


def _last_frame(op: Builder, emitted: Tensor, states: Tensor, lengths: Tensor | None, blank: int) -> Tensor:
    """The log-likelihood of each state, after all of a row's frames. `emitted` is [frames, rows, states]."""
    zeros = op.assume(shapes.full(op, shapes.shape(op, emitted, 1), 0, emitted.dtype), emitted.dims[1:])
    # The blank between two labels may be left out if they differ.
    skipping = op.assume(op.Where(op.Equal(states, _shifted(op, states, 2, blank)), _NEVER, zeros), zeros.dims)
    is_first = op.Equal(shapes.positions(op, shapes.size(op, states, 1)), 0)

    def advance(body: Builder, frame: Tensor, carried: Sequence[Tensor]) -> list[Tensor]:
        [before] = carried
        ways = before, _shifted(body, before, 1, _NEVER), _shifted(body, before, 2, _NEVER) + skipping
        reached = body.ReduceLogSumExp(body.Concat(*(body.Unsqueeze(x, [0]) for x in ways), axis=0), [0], keepdims=0)
        after = reached + body.Gather(emitted, frame)
        return [after if lengths is None else body.assume(body.Where(frame < lengths, after, before), before.dims)]

    start = op.assume(op.Where(is_first, zeros, _NEVER), zeros.dims)
    return loops.counted(op, op.Squeeze(shapes.size(op, emitted, 0)), [start], advance)[0]
