"""The command line: arguments and printing only. Commands import what they need when they run."""

import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import ortclip
from ortclip.cli import check, diff, export, inspect, train, transform
from ortclip.cli.doctor import doctor
from ortclip.cli.output import tell


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """A flag takes no value, so the help shows no type after it."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (transform.transform, train.train, export.export, diff.diff, inspect.inspect, check.check, doctor):
    app.command(cls=_Command)(_command)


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
