"""`ortclip export`."""

from pathlib import Path
from typing import Annotated

import typer

import ortclip
from ortclip.cli.output import Json, show

StepPath = Annotated[Path, typer.Argument(help="A step that `ortclip transform` wrote.")]


def tuned_path(step: Path) -> Path:
    """model.train.onnx gives model.tuned.onnx."""
    return step.parent / f"{step.stem.removesuffix('.train')}.tuned.onnx"


def export(
    step: StepPath,
    checkpoint: Annotated[
        Path | None, typer.Option("--checkpoint", "--state", help="Default: the state file beside the step.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.tuned.onnx.")] = None,
    as_json: Json = False,
) -> None:
    """Write the original model with the weights of a checkpoint. It needs no runtime."""
    from ortclip.files import MODEL, Claim
    from ortclip.transforms.step import write_export

    claim = Claim(MODEL, named=output is not None, remedy="Give -o with a new name, or with this one to replace it.")
    output, loaded = output or tuned_path(step), ortclip.Step.load(step, checkpoint)
    write_export(loaded, loaded.state, output, claim)
    show({"model": str(output)}, [f"Wrote {output}."], as_json=as_json)
