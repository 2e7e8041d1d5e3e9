"""Skipping: a wrapper that leaves all state as it is, unless the batch has labels and every number is finite."""

import math
from collections.abc import Callable, Mapping

from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim.grad_norm import GlobalNorm, squared_norm, total
from ortclip.optim.state import State
from ortclip.optim.wrapping import Gradients, Outcome, Update


def skipping(
    op: Builder,
    state: State,
    measure: Callable[[Gradients, Tensor], GlobalNorm],
    descend: Callable[[Gradients, GlobalNorm], Mapping[str, Tensor]],
) -> Update:
    """`descend` changes the state, and returns its reports. The norm, which it needs anyway, shows what is finite."""

    def update(batch: Gradients, divisor: Tensor) -> Outcome:
        measured = measure(batch, divisor)
        with op.scope("skip"):
            finite = op.named("finite", _all_finite(op, measured.reported, batch))
            usable = finite & (batch.count > 0)
            updated, skipped, overflowed = map(state.when, (usable, ~usable, ~finite))
        with state.only_if(updated):
            return Outcome(updated, skipped, overflowed, measured.reported, descend(batch, measured))

    return update


def _all_finite(op: Builder, grad_norm: Tensor, batch: Gradients) -> Tensor:
    """NaN fails every comparison. IsNaN and IsInf would send some providers back to the host."""
    finite = (grad_norm < math.inf) & (op.Abs(batch.loss) < math.inf)
    if batch.statistics:
        finite &= total(op, [squared_norm(op, x) for x in batch.statistics.values()]) < math.inf
    return finite
