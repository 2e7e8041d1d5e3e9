"""Loss scaling, which lifts small gradients into the range of float16."""

from dataclasses import dataclass

import numpy as np

from ortclip.errors import Error
from ortclip.format.signature import LOSS_SCALE
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim.state import State
from ortclip.options import Options, option

SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class DynamicLossScale(Options):
    """A scale that backs off on overflow, and grows after `growth_interval` clean updates in a row.

    The defaults of `floor` and `ceiling` widen to hold `init`.
    """

    _subject = "loss_scale"
    init: float = option(65536.0, "The first scale.", flag="scale_init", least=SMALLEST_SCALE)
    growth_interval: int = option(2000, "Clean updates in a row before the scale grows.", least=1)
    growth_factor: float = option(2.0, "By which it grows.", least=1)
    backoff_factor: float = option(0.5, "By which it shrinks on overflow.", above=0, below=1)
    hysteresis: int = option(1, "The overflow since the last growth that first shrinks it.", least=1)
    floor: float | None = option(None, "The lowest scale. Default: 1.", flag="scale_floor", least=SMALLEST_SCALE)
    ceiling: float | None = option(None, "The highest. Default: 2^24.", flag="scale_ceiling", least=SMALLEST_SCALE)

    def __post_init__(self) -> None:
        super().__post_init__()
        floor = min(1.0, self.init) if self.floor is None else self.floor
        ceiling = max(2.0**24, self.init) if self.ceiling is None else self.ceiling
        if not floor <= self.init <= ceiling:
            raise Error(f"loss_scale needs floor <= init <= ceiling, not {floor}, {self.init} and {ceiling}.")
        object.__setattr__(self, "floor", floor)
        object.__setattr__(self, "ceiling", ceiling)


LossScale = DynamicLossScale | float | None


def current_scale(state: State, policy: LossScale) -> Tensor:
    """Always float32: 65536 does not fit float16."""
    if policy is None:
        return state.op.constant(1.0)
    return state.read(LOSS_SCALE, np.float32(policy.init if isinstance(policy, DynamicLossScale) else policy))


def adjust_scale(op: Builder, state: State, policy: DynamicLossScale, updated: Tensor, overflowed: Tensor) -> None:
    scale = state[LOSS_SCALE]
    clean_key, overflows_key = f"{LOSS_SCALE}/clean_updates", f"{LOSS_SCALE}/overflows"
    clean = state.read(clean_key, np.int64(0))
    clean = op.Where(updated, clean + 1, clean)
    grow = op.named("grow", updated & (clean >= policy.growth_interval))
    shrink = overflowed
    if policy.hysteresis > 1:
        overflows = state.read(overflows_key, np.int64(0))
        overflows = op.Where(overflowed, overflows + 1, overflows)
        shrink = op.named("shrink", overflowed & (overflows >= policy.hysteresis))
        state.write(overflows_key, op.Where(grow, 0, overflows))
    state.write(clean_key, op.Where(grow | overflowed, 0, clean))
    grown = op.Min(scale * policy.growth_factor, policy.ceiling)
    shrunk = op.Max(scale * policy.backoff_factor, policy.floor)
    state.write_if(grow | shrink, LOSS_SCALE, op.Where(grow, grown, shrunk))
