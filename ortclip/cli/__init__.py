"""The command line: arguments and printing only. Commands import what they need when they run."""

import io
import sys
import warnings
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import ortclip
from ortclip.cli import check, diff, export, inspect, train, transform, use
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


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ortclip {ortclip.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Rewrite an ONNX model into one training step that runs on stock ONNX Runtime."""


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Deriving the flags imports all that they configure, so only the command that runs gets its own."""
    if "flags" not in signature(command).parameters:
        return command
    if command.__name__ not in sys.argv[1:2]:
        return lambda: None
    from ortclip.cli.flags import flags_of, with_flags
    from ortclip.transforms.settings import Settings

    if command in (use.predict, use.evaluate):
        from ortclip.use import EVALUATE_OPTIONS, PREDICT_OPTIONS

        own = PREDICT_OPTIONS if command is use.predict else EVALUATE_OPTIONS
        return with_flags(command, (flag for kind in own for flag in flags_of(kind) if flag.option in own[kind]))
    if command is not train.train:
        return with_flags(command, flags_of(Settings))
    from ortclip.run import RUN_OPTIONS

    return with_flags(command, (flag for kind in (*RUN_OPTIONS, Settings) for flag in flags_of(kind, aliased=True)))


def main() -> None:
    """Exit codes: 0 done, 1 a difference or a failed check, 2 bad usage or input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows, a pipe has a code page, which lacks most letters
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    on_data = train.train, use.predict, use.evaluate
    for command in (*on_data, transform.transform, export.export, diff.diff, inspect.inspect, check.check, doctor):
        app.command(command.__name__, cls=_Command, help=command.__doc__)(_with_options(command))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(prog_name="ortclip")
        except ortclip.Error as error:
            tell(f"error: {error}")
            sys.exit(2)
