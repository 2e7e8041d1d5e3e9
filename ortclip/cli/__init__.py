"""The command line: arguments and printing only. Commands import what they need when they run."""

import sys
import warnings
from typing import Annotated

import typer

import ortclip
from ortclip.cli import check, diff, export, inspect, train, transform
from ortclip.cli.doctor import doctor
from ortclip.cli.output import tell

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(transform.transform)
app.command()(train.train)
app.command()(export.export)
app.command()(diff.diff)
app.command()(inspect.inspect)
app.command()(check.check)
app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ortclip {ortclip.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Rewrite an ONNX model into one training step that runs on stock ONNX Runtime."""


def main() -> None:
    """Exit codes: 0 done, 1 a difference or a failed check, 2 bad usage or input."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(prog_name="ortclip")
        except ortclip.Error as error:
            tell(f"error: {error}")
            sys.exit(2)
