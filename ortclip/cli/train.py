"""`ortclip train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ortclip
from ortclip.cli.output import Json

if TYPE_CHECKING:
    from ortclip.cli.flags import Given


def train(
    model: Annotated[str, typer.Argument(help="A model, its folder, its name on the Hugging Face hub, or a step.")],
    data: Annotated[
        Path, typer.Option(help="CSV, TSV, JSON Lines or Parquet; a folder of images; .npz, safetensors or .npy.")
    ],
    config: Annotated[Path | None, typer.Option(help="A TOML file of options. Flags win over it.")] = None,
    as_json: Json = False,
    *,
    flags: "Given",
) -> None:
    """Train on your data, and write the trained model. Under torchrun, the ranks share each batch."""
    from ortclip.cli.config import train_options
    from ortclip.cli.progress import Terminal

    terminal = Terminal(config)
    terminal.finished(ortclip.train(model, data, caller=terminal, **train_options(config, flags)), as_json=as_json)
