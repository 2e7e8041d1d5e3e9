"""Shows a run on stderr: a bar in a terminal, and a line now and then in a file."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ortclip.cli.output import tell

_SECONDS_IN_TERMINAL, _SECONDS_IN_FILE = 0.1, 30.0


def describe_scores(scores: Mapping[str, Any]) -> str:
    forms = {"loss": "loss {:.4g}", "accuracy": "accuracy {:.2%}", "f1": "F1 {:.3f}", "perplexity": "perplexity {:.4g}"}
    return ", ".join(form.format(scores[name]) for name, form in forms.items() if scores.get(name) is not None)


@contextmanager
def progress(total: int | None, done: int, skips: int, *, silent: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function that takes each record of the log."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console, disable=silent or not console.is_terminal)
    task, shown = bar.add_task("", total=total, completed=done), time.monotonic()

    def observe(record: dict[str, Any]) -> None:
        nonlocal skips, shown
        if "validation_loss" in record:
            scores = {name.removeprefix("validation_"): value for name, value in record.items()}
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
