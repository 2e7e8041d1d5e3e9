"""Connectionist temporal classification: the likelihood of a transcript, summed over all its alignments.

A row's states are its labels with a blank around each. A loop carries the log-likelihood of being in each state.
"""

import math
from collections.abc import Sequence

from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import loops, shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor
from ortclip.losses.formulas import Total

# The logarithm of 0. With a true infinity, the gradient would be NaN in the states that cannot be reached yet.
_NEVER = -1e30


def ctc(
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
