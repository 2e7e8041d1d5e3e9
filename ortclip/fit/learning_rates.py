"""A run's learning rates: the length of its schedule, and what the rates are at each step."""

from ortclip.errors import Error
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import PREFIX, UPDATES, typed
from ortclip.optim.schedules import TOTAL, Schedule
from ortclip.runtime.report import Report

LENGTH = PREFIX + TOTAL


def schedule_of(trainer: Trainer) -> Schedule:
    """In whole updates, once a run has given it a length."""
    schedule = typed(trainer.live.step.signature.settings.get("schedule") or {}, Schedule, "The step's schedule")
    return schedule.fitted(max(int(trainer.live.scalars().get(LENGTH, 0)), 1))


def fit_schedule(trainer: Trainer, steps: int | None) -> None:
    """A resumed run may lengthen its schedule. It does not shorten it, as it may stop early only to go on later."""
    if steps is None:
        raise Error("The schedule takes its length from the run, and this data has none. Give steps, or a total.")
    updates = -(-steps // trainer.live.step.signature.settings.get("accumulate", 1))
    trainer.set(**{TOTAL: max(updates, trainer.live.scalars()[LENGTH].item())})


class Rates:
    """The rates of the update that a step applied or worked towards, after the schedule, by hyperparameter."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._schedule = trainer, schedule_of(trainer)
        self._keys = [key for key in trainer.live.step.signature.hyperparameters if key.endswith("/lr")]

    def after(self, report: Report) -> dict[str, float]:
        with self._trainer.live.lock:
            read = self._trainer.live.view
            factor = self._schedule.factor(read(UPDATES).item() - report.updated) if self._keys else 1
            # A float32 has seven digits; more would show 0.001 as 0.0010000000475.
            rates = {key.removeprefix(PREFIX): float(f"{read(key).item() * factor:.7g}") for key in self._keys}
        return {"lr": next(iter(rates.values())), **rates} if rates else {}
