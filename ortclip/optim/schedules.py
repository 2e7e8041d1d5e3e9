"""Learning-rate schedules."""

import math
from dataclasses import dataclass

from ortclip import validate
from ortclip.errors import Error
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor

DECAYS = ("constant", "linear", "cosine", "polynomial")


@dataclass(frozen=True)
class Schedule:
    """A factor on every learning rate. It rises from 0 to 1 over `warmup` updates, then falls to `end` at `total`.

    It counts applied updates, so a skipped step does not advance it.
    """

    decay: str = "constant"
    warmup: int = 0
    total: int | None = None
    end: float = 0.0
    power: float = 1.0

    def __post_init__(self) -> None:
        validate.choice("schedule decay", self.decay, DECAYS)
        validate.integer("schedule warmup", self.warmup, least=0)
        validate.number("schedule end", self.end, least=0, most=1)
        validate.number("schedule power", self.power, above=0)
        if self.total is not None:
            validate.integer("schedule total", self.total, least=self.warmup + 1)
        elif self.decay != "constant":
            raise Error(f"A {self.decay} schedule needs total, the number of updates at which it ends.")
        if self.power != 1 and self.decay != "polynomial":
            raise Error(f"schedule power belongs to polynomial decay, not to {self.decay}.")


def lr_factor(op: Builder, schedule: Schedule, done: Tensor) -> Tensor:
    """The factor after `done` updates."""
    factor = op.constant(1, done.dtype)
    if schedule.decay != "constant" and schedule.total is not None:
        left = op.Clip((schedule.total - done) / (schedule.total - schedule.warmup), 0, 1)
        if schedule.decay == "cosine":
            half_wave = op.Sin(left * (math.pi / 2))  # its square is (1 + cos(pi * progress)) / 2, exact near 0
            left = half_wave * half_wave
        elif schedule.decay == "polynomial":
            left = op.Pow(left, op.constant(schedule.power, done.dtype))
        factor = schedule.end + (1 - schedule.end) * left
    return op.Where(done < schedule.warmup, done / schedule.warmup, factor) if schedule.warmup else factor
