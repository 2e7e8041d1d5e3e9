"""`ortclip diff`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

import ortclip
from ortclip.cli.output import Json, show, tell

Data = Annotated[Path | None, typer.Option(help="An .npz or .safetensors file with an array for each input.")]
BatchSize = Annotated[int, typer.Option(min=1, help="How many rows of --data run at a time.")]
Everything = Annotated[bool, typer.Option("--all", help="Shorten no list.")]


def diff(
    a: Annotated[Path, typer.Argument(help="A model, a step or a checkpoint.")],
    b: Annotated[Path, typer.Argument(help="Another.")],
    stage: Annotated[str | None, typer.Option(help="Show one stage of a step as formulas, such as clip.")] = None,
    param: Annotated[str | None, typer.Option(help="Show one parameter's gradient and update as formulas.")] = None,
    data: Data = None,
    batch_size: BatchSize = 32,
    tolerance: Annotated[float, typer.Option(help="The relative change that --data takes for rounding.")] = 1e-5,
    html: Annotated[
        Path | None, typer.Option(help="Also write a page that draws the graphs and works offline.")
    ] = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Compare two models, steps or checkpoints by structure. Exits with 0 if they are equal and 1 if they differ."""
    from ortclip.files import check_writable
    from ortclip.inspection.diff.diff_text import diff_text
    from ortclip.inspection.diff.formula import part_lines
    from ortclip.inspection.wording import joined

    if html is not None:
        check_writable(html, a, b, *([data] if data else []))
    gc.set_threshold(100_000)  # graphs are millions of objects that stay alive, and scanning them again is futile
    result = ortclip.diff(a, b, data=data, batch_size=batch_size, tolerance=tolerance)
    part = None if stage is None and param is None else part_lines(result.steps(), stage, param)
    if html is not None:
        result.save_html(html, stage=stage, param=param)
        tell(f"Wrote {html}.")
    text = "" if as_json else diff_text(result, everything=everything) if part is None else joined(part)
    show(result.to_json() | {"formulas": part} if as_json else {}, [text], as_json=as_json)
    raise typer.Exit(int(bool(result)))
