"""Reads a TOML file of options."""

import codecs
import os
import tomllib
from pathlib import Path
from typing import Any

from ortclip import validate
from ortclip.cli.flags import Given, flags_of, with_given
from ortclip.errors import Error, first_line
from ortclip.files import existing_file
from ortclip.options import declared, refuse_unknown
from ortclip.transforms.settings import OPTION_NAMES, Settings


def read_config(path: Path | None, *kinds: type) -> dict[str, Any]:
    """Its keys are the options of the first class. Those of the others are in its table `run`."""
    if path is None:
        return {}
    try:
        data = existing_file(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes files
        options = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"{path}: is not valid TOML in UTF-8: {first_line(error)}.") from error
    for kind in kinds:
        _resolve_paths(options if kind is kinds[0] else options.get("run"), kind, path.parent)
    return options


def _resolve_paths(table: Any, kind: type, folder: Path) -> None:
    for name, (details, _) in declared(kind).items() if isinstance(table, dict) else ():
        if details.path and isinstance(table.get(name), str):
            table[name] = os.path.join(folder, table[name])  # which keeps a last slash
        for inner in details.kinds.values():
            _resolve_paths(table.get(name), inner, folder)


def transform_options(config: Path | None, flags: Given) -> dict[str, Any]:
    """A file for `train` serves the other commands too."""
    options = {name: value for name, value in read_config(config, Settings).items() if name != "run"}
    return with_given(options, flags)


def train_options(config: Path | None, flags: Given) -> dict[str, Any]:
    from ortclip.run import ALIASES, RUN_OPTIONS

    options = read_config(config, Settings, *RUN_OPTIONS)
    validate.instance("run", run := options.pop("run", {}), dict)
    refuse_unknown("transform", options, OPTION_NAMES)
    refuse_unknown("The table run", run, [name for kind in RUN_OPTIONS for name in declared(kind)])
    if (output := options.pop("output", None)) is not None:  # the run has an option of that name too
        flags = [(next(flag for flag in flags_of(Settings) if flag.name == "loss_output"), output), *flags]
    aliases = {name: alias for alias, name in ALIASES.items()}
    return with_given({aliases.get(name, name): value for name, value in options.items()} | run, flags)
