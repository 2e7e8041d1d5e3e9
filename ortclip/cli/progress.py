"""Shows a run on stderr, as a bar in a terminal and a line now and then in a file, and its result on stdout."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ortclip.cli.output import describe_scores, show, tell
from ortclip.cli.transform import describe_stages, describe_step
from ortclip.fit.loop import Observer, Run, TrainingLoop
from ortclip.format.signature import UPDATES
from ortclip.run import Caller, is_under_torchrun
from ortclip.transforms.step import Step

_SECONDS_IN_TERMINAL, _SECONDS_IN_FILE = 0.1, 30.0


class Terminal(Caller):
    """Only the first rank speaks."""

    names_outputs = joins_ranks = True

    def __init__(self, config: Path | None) -> None:
        super().__init__()
        self.reads = (config,) if config else ()
        self._notes: list[str] = []
        self._speaks = not is_under_torchrun() or os.environ["RANK"] == "0"

    def prepared(self, notes: list[str], step: Step | None) -> None:
        self._notes += notes
        self._say(*notes, *(describe_step(step) if step else ()))

    @contextmanager
    def running(self, loop: TrainingLoop) -> Iterator[Observer]:
        self._loop, live, at = loop, loop.trainer.live, loop.position
        in_force = live.scalars()
        if loop.plan.state is not None and not at.step:
            moments = "and moments" if in_force.get(UPDATES) else "alone, with new moments,"
            self._say(f"A new run starts from the weights {moments} of {loop.plan.state}.")
        ranks = f" in {live.ranks.size} processes" if is_under_torchrun() else ""
        resumed = f", from step {at.step:,}" if at.step else ""
        self._say(
            describe_stages(live.step.signature.settings, in_force),
            f"Training on {loop.trainer.provider}{ranks}{resumed}.",
        )
        with _progress(loop.total, at.step, at.skipped, silent=not self._speaks) as observer:
            yield observer

    def stopped(self, loop: TrainingLoop, number: int) -> None:
        if not loop.position.finished:
            self._say(
                f"Stopped after step {loop.position.step:,} and saved {loop.plan.checkpoint}. Add --resume to continue."
            )
            raise typer.Exit(128 + number)

    def finished(self, run: Run, *, as_json: bool) -> None:
        plan, early = self._loop.plan, " Stopped early: the validation loss no longer fell." * run.stopped_early
        written = {"model": plan.output, "adapter": plan.adapter, "checkpoint": plan.checkpoint}
        *others, last = (files := {kind: str(path) for kind, path in written.items() if path}).values()
        lines = [f"{run.steps:,} steps, {run.skipped:,} skipped, loss {run.loss:.4g} over the last epoch.{early}"]
        if run.validation is not None:
            lines.append(f"Validation on {run.validation.rows:,} rows: {describe_scores(run.validation.measures())}.")
        if run.untuned is not None:
            lines.append(f"Untuned, before training: {describe_scores(run.untuned.measures())}.")
        if self._speaks:
            summary = files | {"provider": self._loop.trainer.provider, **asdict(run), "notes": self._notes}
            show(summary, [*lines, f"Wrote {', '.join(others)} and {last}."], as_json=as_json)

    def _say(self, *lines: str) -> None:
        for line in lines if self._speaks else ():
            tell(line)


@contextmanager
def _progress(total: int | None, done: int, skips: int, *, silent: bool) -> Iterator[Observer]:
    """Yields the function that takes each record of the log."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console, disable=silent or not console.is_terminal)
    task, shown = bar.add_task("", total=total, completed=done), time.monotonic()

    def observe(record: dict[str, Any]) -> None:
        nonlocal skips, shown
        if "validation_loss" in record:
            scores = {name.removeprefix("validation_"): value for name, value in record.items()}
            if untuned := {name.removeprefix("untuned_"): x for name, x in record.items() if "untuned_" in name}:
                tell(f"Untuned: validation {describe_scores(untuned)}.")
            tell(f"Step {record['step']:,}: validation {describe_scores(scores)}.")
            return
        skips += record["skipped"]
        wait = _SECONDS_IN_FILE if bar.disable else _SECONDS_IN_TERMINAL
        if time.monotonic() - shown > wait or record["step"] == total:
            status = "loss {loss:.4g}  norm {grad_norm:.3g}  scale {loss_scale:g}  skips {}".format(skips, **record)
            bar.update(task, completed=record["step"], description=status)
            shown = time.monotonic()
            if bar.disable:
                tell(f"Step {record['step']:,}: {status}")

    if bar.disable:
        yield (lambda _: None) if silent else observe
    else:
        with bar:
            yield observe
