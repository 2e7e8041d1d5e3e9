"""`ortclip inspect`."""

from typing import Annotated

import typer

import ortclip
from ortclip.cli.diff import BatchSize, Data, Everything
from ortclip.cli.export import Checkpoint, StepPath
from ortclip.cli.output import Json, show


def inspect(
    step: StepPath,
    checkpoint: Checkpoint = None,
    data: Data = None,
    batch_size: BatchSize = 32,
    kernels: Annotated[str | None, typer.Option(help="List the kernels of this provider: cpu, cuda or rocm.")] = None,
    ranks: Annotated[int | None, typer.Option(help="Work out the memory of each of so many ranks.")] = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """List a step's parameters, state and memory, and audit its data flow. With --data, find overflow and underflow."""
    from ortclip.inspection.overview.overview_text import overview_text

    found = ortclip.inspect(step, checkpoint=checkpoint, data=data, batch_size=batch_size, kernels=kernels, ranks=ranks)
    report = found.to_json()
    show(report, [overview_text(report, everything=everything)], as_json=as_json)
    raise typer.Exit(int(not report["passed"]))
