"""Gradient accumulation: a wrapper that makes several micro-batches look like one batch to the update."""

import numpy as np

from ortclip.format.signature import PREFIX, slot_key
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim.state import State

POSITION = PREFIX + "window/position"


class Window:
    """Sums over the micro-batches of one update. An inf or NaN stays in a sum, so it skips the whole update."""

    def __init__(self, op: Builder, state: State, length: int) -> None:
        self._op, self._state = op, state
        self._sums: dict[str, Tensor] = {}
        self.ends = op.named("ends", self.add(POSITION, op.constant(1), np.int64(0)) >= length)

    def add(self, key: str, term: Tensor, zero: np.ndarray | np.generic) -> Tensor:
        self._sums[key] = self._state.read(key, zero) + term
        return self._sums[key]

    def close(self, finished: Tensor) -> None:
        for key, running in self._sums.items():
            self._state.write(key, self._op.Where(finished, 0, running))


def running_statistic(op: Builder, state: State, key: str, length: int) -> Tensor:
    """What the forward pass reads. Inside a window it is a pending copy, which a skip throws away."""
    if length == 1:
        return state[key]
    pending = state.zeros(slot_key("pending", key), like=key)
    return op.Where(state.read(POSITION, np.int64(0)) > 0, pending, state[key])
