"""Tells a run that can change no weight, or that changed none, from one that trains."""

from ortclip.errors import Error
from ortclip.fit.learning_rates import schedule_of
from ortclip.fit.trainer import Trainer
from ortclip.format.position import Position
from ortclip.format.signature import UPDATES


def check_rates(trainer: Trainer, *, interrupted: bool, steered: bool) -> None:
    """An `interrupted` run may always finish, since it has a result to write. A `steered` one may get another rate."""
    if interrupted:
        return
    scalars, schedule = trainer.live.scalars(), schedule_of(trainer)
    done = scalars[UPDATES].item() if UPDATES in scalars else 0
    if schedule.decay != "constant" and not schedule.end and done >= (schedule.total or 0):
        raise Error(
            f"The schedule ended at update {schedule.total:,}, and {done:,} are done, so the learning rate is 0 and "
            "this run could change nothing. Give the schedule a larger total, or start a new run with --state."
        )
    rates = [value for key, value in scalars.items() if key.endswith("/lr")]
    if rates and not any(rates) and not steered and not trainer.live.step.signature.statistics:
        raise Error("The learning rate is 0, so this run could change nothing. Give one with --lr.")


def why_untrained(trainer: Trainer, at: Position) -> str | None:
    """For a finished run that left the weights as they were."""
    if at.skipped and not at.updated:
        return (
            f"Every update of this run was skipped ({at.skipped:,}), so the weights are as they were. "
            "Check the data for batches without labels; or train longer, or start from a lower loss scale."
        )
    if schedule_of(trainer).warmup and trainer.live.scalars().get(UPDATES) == 1:
        return "This run's only update was the first of the warm-up, whose learning rate is 0. Train longer."
    return None
