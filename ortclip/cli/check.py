"""`ortclip check`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ortclip.cli.output import Json, show
from ortclip.cli.transform import ModelFile, describe_frozen
from ortclip.errors import listing

if TYPE_CHECKING:
    from ortclip.cli.flags import Given
    from ortclip.inspection.check.obstacles import Findings


def check(
    model: Annotated[str, typer.Argument(help="A model or a training graph, its folder, or its name on the hub.")],
    data: Annotated[
        Path | None, typer.Option(help="Arrays as `ortclip train` takes them. Tries the step on one batch.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows in that batch. Default: 8.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of transform's options. Flags win over it.")] = None,
    as_json: Json = False,
    model_file: ModelFile = None,
    *,
    flags: "Given",
) -> None:
    """Say whether a model can train, what would train, and every obstacle. It takes the options of transform."""
    from ortclip.cli.config import transform_options
    from ortclip.data.model_files import find_model
    from ortclip.inspection.check import obstacles as checking

    options = transform_options(config, flags)
    findings = checking.check(find_model(model, model_file), data, batch_size=batch_size, progress=_progress, **options)
    result = {"passed": findings.passed, "can_train": not findings.obstacles} | asdict(findings)
    show(result, _describe(model, findings), as_json=as_json)
    raise typer.Exit(0 if findings.passed else 1)


def _progress(names: Sequence[str]) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(names, "Comparing gradients", console=console, transient=True, disable=not console.is_terminal)


def _describe(model: str, findings: "Findings") -> Iterator[str]:
    yield from findings.notes
    if parameters := findings.parameters:
        yield f"Would train {sum(parameters.values()):,} values in {len(parameters)} tensors: {listing(parameters, 6)}."
    yield from describe_frozen(findings.frozen)
    if findings.blocked:
        yield f"Behind an obstacle: {listing(findings.blocked)}."
    for obstacle in findings.obstacles:
        where = f"{obstacle.operator}: {obstacle.reason}. Nodes: {listing(obstacle.nodes)}. {obstacle.remedy}"
        yield f"Obstacle: {where if obstacle.operator else obstacle.reason}"
    yield from _describe_gradients(findings)
    yield from (f"Fault: {fault}" for fault in findings.faults)
    if findings.obstacles:
        yield f"{model} cannot train."
    elif findings.faults:
        yield f"{model} would train wrongly."
    else:
        yield f"{model} can train." if findings.passed else f"{model} would train with wrong gradients."


def _describe_gradients(findings: "Findings") -> Iterator[str]:
    counts = Counter(comparison.verdict for comparison in findings.gradients)
    if errors := [c.error for c in findings.gradients if c.verdict == "agrees" and c.error is not None]:
        yield f"Finite differences agree for {counts['agrees']} of {counts.total()} tensors, within {max(errors):.1e}."
    if unresolved := [c.parameter for c in findings.gradients if c.verdict == "unresolved"]:
        yield f"Not compared, as rounding or kinks hide the slope on this batch: {listing(unresolved)}."
    for comparison in findings.gradients:
        if comparison.verdict == "differs":
            yield f"The gradient of {comparison.parameter!r} differs from finite differences by {comparison.error:.1%}."
