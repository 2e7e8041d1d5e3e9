"""Learning-rate schedules."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

from ortclip import validate
from ortclip.errors import Error
from ortclip.format.signature import PREFIX
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim.state import State
from ortclip.options import Options, option

# The hyperparameter that holds the length of a schedule that was given none. It is 0 until a run sets it.
TOTAL = "schedule_total"
# 0.07 * 100 is a little more than 7.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Schedule(Options):
    """A factor on every learning rate. It rises from 0 to 1 over `warmup` updates, then falls to `end` at `total`.

    A `warmup` below 1 is a share of `total`, and that defaults to the run's length.
    It counts applied updates, so a skipped step does not advance it.
    """

    _subject = "schedule"
    decay: str = option("constant", "", choices=("constant", "linear", "cosine", "polynomial"))
    warmup: int | float = option(0, "Updates over which the rate rises from 0, or a share of all: 0.1.")
    total: int | None = option(None, "The update at which the decay ends. Default: the run's last.")
    end: float = option(0.0, "The final rate, as a share of lr.", flag="lr_end", least=0, most=1)
    power: float = option(1.0, "For polynomial decay.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.warmup, Integral) or not 0 < validate.number("schedule warmup", self.warmup, least=0) < 1:
            whole = int(self.warmup) if isinstance(self.warmup, float) and self.warmup.is_integer() else self.warmup
            object.__setattr__(self, "warmup", validate.integer("schedule warmup", whole, least=0))
        if self.total is not None:
            validate.integer("schedule total", self.total, least=int(self.warmup) + 1)
        if self.power != 1 and self.decay != "polynomial":
            raise Error(f"schedule power belongs to polynomial decay, not to {self.decay}.")

    @property
    def needs_length(self) -> bool:
        return self.total is None and (self.decay != "constant" or 0 < self.warmup < 1)

    def fitted(self, length: int) -> Self:
        """The schedule in whole updates, for a run of this length. The last is never one of the warm-up."""
        total = length if self.needs_length else self.total
        if total is None:
            return self
        warmup = math.ceil(self.warmup * total - _ROUNDING) if self.warmup < 1 else self.warmup
        return replace(self, total=total, warmup=min(warmup, total - 1))

    def factor(self, done: int) -> float:
        """The factor of a fitted schedule, for the log. `lr_factor` is what the step computes."""
        if done < self.warmup:
            return done / self.warmup
        if self.decay == "constant" or self.total is None:
            return 1.0
        left = max(self.total - done, 0) / (self.total - self.warmup)
        left = math.sin(left * math.pi / 2) ** 2 if self.decay == "cosine" else left**self.power
        return self.end + (1 - self.end) * left


def lr_factor(op: Builder, state: State, schedule: Schedule, done: Tensor) -> Tensor:
    """The factor after `done` updates."""
    total: Tensor | int
    warmup: Tensor | float
    if schedule.needs_length:
        total = op.Max(state.hyperparameter(TOTAL, 0), 1)
        asked = op.Ceil(schedule.warmup * total - _ROUNDING) if 0 < schedule.warmup < 1 else schedule.warmup
        warmup = op.Min(total - 1, asked)
    else:
        fitted = schedule.fitted(0)
        total, warmup = fitted.total or 0, fitted.warmup
    factor = op.constant(1, done.dtype)
    if schedule.decay != "constant":
        left = op.Clip((total - done) / (total - warmup), 0, 1)
        if schedule.decay == "cosine":
            half_wave = op.Sin(left * (math.pi / 2))  # its square is (1 + cos(pi * progress)) / 2, exact near 0
            left = half_wave * half_wave
        elif schedule.decay == "polynomial":
            left = op.Pow(left, op.constant(schedule.power, done.dtype))
        factor = schedule.end + (1 - schedule.end) * left
    rises = schedule.warmup if isinstance(warmup, Tensor) else warmup
    factor = op.Where(done < warmup, done / warmup, factor) if rises else factor
    # A host that sets no length must not have its rate fall to 0 after one update.
    return op.Where(state[PREFIX + TOTAL] > 0, factor, op.constant(1, done.dtype)) if schedule.needs_length else factor
