"""`ortclip export`."""

from pathlib import Path
from typing import Annotated

import typer

import ortclip
from ortclip.cli.output import Json, show

StepPath = Annotated[Path, typer.Argument(help="A step that `ortclip transform` wrote.")]
Checkpoint = Annotated[Path | None, typer.Option("--checkpoint", "--state", help="Default: the step's own state file.")]
Output = Annotated[str | None, typer.Option("--output", "-o", help="A file, or FOLDER/. Default: MODEL.tuned.onnx.")]
Original = Annotated[
    str | None, typer.Option(help="For FOLDER/: the step's model, its folder or hub name. Default: beside the step.")
]
Adapter = Annotated[
    Path | None,
    typer.Option(help="Write the adapters alone, unless -o is given: as a PEFT folder, or as NAME.onnx_adapter."),
]


def export(
    step: StepPath,
    checkpoint: Checkpoint = None,
    output: Output = None,
    adapter: Adapter = None,
    model: Original = None,
    as_json: Json = False,
) -> None:
    """Write the original model with the weights of a checkpoint. It needs no runtime."""
    from ortclip.data.model_files import find_model, is_hub_name, tuned_path
    from ortclip.files import MODEL, Claim
    from ortclip.transforms.adapter_export import check_adapter_path, write_adapter
    from ortclip.transforms.export import write_export

    claim = Claim(MODEL, named=output is not None, remedy="Give -o with a new name, or with this one to replace it.")
    loaded, written = ortclip.Step.load(step, checkpoint), {}
    if adapter is not None:
        check_adapter_path(loaded, adapter)
    if output is not None or adapter is None:
        written["model"] = Path(output or tuned_path(step))
        original = None if model is None else find_model(model) if is_hub_name(model) else Path(model)
        write_export(loaded, loaded.state, output or written["model"], claim, original)
    if adapter is not None:
        written |= dict(zip(("adapter", "base"), write_adapter(loaded, loaded.state, adapter), strict=False))
    lines = [f"Wrote {path}." for path in written.values()]
    show({kind: str(path) for kind, path in written.items()}, lines, as_json=as_json)
