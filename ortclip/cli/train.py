"""`ortclip train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ortclip
from ortclip.cli.output import Json

if TYPE_CHECKING:
    from ortclip.cli.flags import Given

Model = Annotated[
    str, typer.Argument(help="A model, its folder, or its name on the Hugging Face hub; to train, a step too.")
]
DataPath = Annotated[
    Path,
    typer.Option(
        help="CSV, TSV, JSON Lines, Parquet or CoNLL; a folder of images or clips; .npz, safetensors or .npy."
    ),
]


def train(
    model: Model,
    data: DataPath,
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
