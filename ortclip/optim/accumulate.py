"""Gradient accumulation: a wrapper that makes several micro-batches look like one batch to the update."""

from dataclasses import replace

import numpy as np

from ortclip.format.signature import PREFIX, slot_key
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import DOUBLE, Tensor
from ortclip.host_memory import untouched_zeros
from ortclip.optim.state import State
from ortclip.optim.wrapping import Gradients, OtherTerm, Outcome, Update

POSITION = PREFIX + "window/position"
GRADIENT_SUMS = PREFIX + "gradient_sum"


def sum_key(term: int, parameter: str) -> str:
    return f"{GRADIENT_SUMS}{term or ''}/{parameter}"


def accumulating(op: Builder, state: State, inner: Update, length: int) -> Update:
    """Each micro-batch weighs as much as its count of labels. An inf or NaN stays in a sum, so it skips them all."""
    sums: dict[str, Tensor] = {}

    def add(key: str, term: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
        sums[key] = state.read(key, untouched_zeros(shape, term.dtype.numpy())) + term
        return sums[key]

    def at_least_some(count: Tensor) -> Tensor:
        """What a mean was divided by. Smoothed labels whose class weighs 0 have a gradient, but no count."""
        return op.Where(count > 0, count, 1)

    def add_gradients(term: Gradients | OtherTerm, number: int) -> dict[str, Tensor]:
        weight = at_least_some(term.count)
        return {
            name: add(sum_key(number, name), gradient * weight, state.initial[name].shape)
            for name, gradient in term.scaled.items()
        }

    def update(batch: Gradients, divisor: Tensor) -> Outcome:
        with op.scope("accumulate"):
            ends = op.named("ends", add(POSITION, op.constant(1)) >= length)
            scaled = add_gradients(batch, 0)
            loss, count = add(PREFIX + "window/loss", batch.loss), add(PREFIX + "window/count", batch.count)
            all_labels = count
            for number, other in enumerate(batch.others, 1):
                own_count = add(f"{PREFIX}window/count{number}", other.count)
                all_labels, ratio = all_labels + own_count, at_least_some(count) / at_least_some(own_count)
                for name, summed in add_gradients(other, number).items():
                    scaled[name] += summed * ratio
        with op.scope("unscale"):
            divisor *= op.Cast(at_least_some(count), to=DOUBLE)
        with state.only_if(state.when(ends)):
            outcome = inner(Gradients(scaled, loss, all_labels, batch.statistics), divisor)
        with op.scope("statistics"):
            for key, value in batch.statistics.items():
                state.write(slot_key("pending", key), op.Where(outcome.updated | outcome.skipped, 0, value))
        with op.scope("accumulate"):
            finished = outcome.updated | outcome.skipped
            for key, running in sums.items():
                state.write(key, op.Where(finished, 0, running))
        with op.scope("report"):
            reports = {name: op.Where(ends, value, 0) for name, value in outcome.reports.items()}
            return replace(outcome, grad_norm=op.Where(ends, outcome.grad_norm, 0), reports=reports)

    return update


def running_statistic(op: Builder, state: State, key: str, length: int) -> Tensor:
    """What the forward pass reads. Inside a window it is a pending copy, which a skip throws away."""
    if length == 1:
        return state[key]
    pending = state.zeros(slot_key("pending", key), like=key)
    return op.Where(state.read(POSITION, np.int64(0)) > 0, pending, state[key])
