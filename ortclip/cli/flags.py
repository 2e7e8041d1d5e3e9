"""Derives a command's flags from the tree of options, and turns what was typed back into options."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ortclip.errors import Error
from ortclip.iterables import grouped
from ortclip.options import Option, as_table, declared
from ortclip.transforms.settings import Settings

# torchrun takes --log for an abbreviation of its own options, wherever it stands.
_MORE_NAMES = {"output": ["-o"], "log": ["--log-file"]}


@dataclass(frozen=True)
class Flag:
    name: str
    # The option that it sets, and if that is a table, the key in it.
    option: str
    key: str | None
    details: Option
    types: tuple[Any, ...]

    def parameter(self) -> inspect.Parameter:
        kind, flag = self._syntax()[0], self.name.replace("_", "-")
        opposite = flag.removeprefix("no-") if flag.startswith("no-") else f"no-{flag}"
        names = [f"--{flag}/--{opposite}" if kind is bool else f"--{flag}", *_MORE_NAMES.get(self.name, ())]
        parts = self.details.help, "Repeatable." * (kind == list[str])
        typed = typer.Option(*names, help=" ".join(parts), rich_help_panel=self.details.section, show_default=False)
        return inspect.Parameter(
            f"flag_{self.name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, typed]
        )

    def parsed(self, given: Any) -> Any:
        return self._syntax()[1](given)

    def _syntax(self) -> tuple[Any, Callable[[Any], Any]]:
        """The type that the parser reads, and what makes the option's value of that."""
        kind, *others = (kind for kind in self.types if kind is not type(None))
        if self.name in _OWN_SYNTAX:
            return _OWN_SYNTAX[self.name]
        if kind == Mapping[str, str]:
            return list[str], lambda texts: dict(_assignment(f"--{self.name}", text) for text in texts)
        if Sequence[str] in self.types:
            return list[str], list
        if self.details.path:
            return Path, Path
        if kind is str or (kind in (bool, int) and not others) or self.types == (float,):
            return kind, kind
        return str, _literal


# Each flag that was typed, with its value.
Given = Sequence[tuple[Flag, Any]]


def flags_of(kind: type, *, aliased: bool = False) -> Iterator[Flag]:
    section = ""
    for name, (details, types) in declared(kind).items():
        details = replace(details, section=(section := details.section or section))
        own = details.alias if aliased and details.alias else name
        if details.kinds:
            yield from _flags_of_table(name, details, types)
        else:
            yield Flag(details.flag or own, own, None, _explained(details, {"": _defaults(kind)[name]}), types)


def _flags_of_table(name: str, table: Option, types: tuple[Any, ...]) -> Iterator[Flag]:
    """Classes that have a setting of the same name share its flag."""
    settings = {key: found for kind in table.kinds.values() for key, found in declared(kind).items()}
    defaults: dict[str, dict[str, Any]] = defaultdict(dict)
    for title, kind in table.kinds.items():
        for key, default in _defaults(kind).items():
            defaults[key][title] = default
    main, types = settings.pop(table.main or "", (table, (str,) if table.main else types))
    choices = list(filter(None, table.kinds)) or main.choices
    yield Flag(name, name, table.main, _explained(replace(table, choices=choices), {}), types)
    for key, (details, types) in settings.items():
        only = ", ".join(defaults[key]) if len(defaults[key]) < len(table.kinds) else ""
        details = _explained(replace(details, section=table.section), defaults[key], only)
        yield Flag(details.flag or table.prefix + key, name, key, details, types)


def _defaults(kind: type) -> dict[str, Any]:
    return {own.name: None if own.default is MISSING else own.default for own in fields(kind)}


def _explained(details: Option, defaults: Mapping[str, Any], only: str = "") -> Option:
    """The help gains the choices, the classes that `only` have the option, and the default of each."""
    owners = grouped(defaults, lambda title: _as_typed(defaults[title]))
    shown = [text if len(owners) == 1 else f"{text} for {', '.join(titles)}" for text, titles in owners.items() if text]
    parts = {"Choices:": " | ".join(details.choices or ()), "For": only, "Default:": "; ".join(shown)}
    return replace(details, help=" ".join([details.help, *(f"{lead} {text}." for lead, text in parts.items() if text)]))


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_as_typed, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)


def with_flags(command: Callable[..., None], flags: Iterable[Flag]) -> Callable[..., None]:
    """Adds flags to a command, whose parameter `flags` gets those that were given."""
    added = [(flag.parameter(), flag) for flag in flags]
    own = [x for x in inspect.signature(command).parameters.values() if x.name != "flags"]

    def called(**arguments: Any) -> None:
        values = ((flag, arguments.pop(x.name)) for x, flag in added)
        given = [(flag, flag.parsed(value)) for flag, value in values if value not in (None, [])]
        command(**arguments, flags=given)

    own += (x for x, _ in added)
    called.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    called.__annotations__ = {x.name: x.annotation for x in own}
    return called


def with_given(options: Mapping[str, Any], flags: Given) -> dict[str, Any]:
    """Flags win over the options of a file, key by key."""
    options = dict(options)
    for flag, value in flags:
        earlier = options.get(flag.option)
        if flag.key is None or (value == "none" and flag.key == "decay"):
            if flag.name == "shape" and isinstance(earlier, Mapping):
                value = {**earlier, **value}
            options[flag.option] = earlier if value == "dynamic" and isinstance(earlier, Mapping) else value
            continue
        table = as_table(declared(Settings)[flag.option][0], earlier)
        if not isinstance(table, Mapping):
            if table not in (None, "dynamic") and flag.option != "schedule" and flag.key != "name":
                raise Error(f"{flag.option} is {earlier!r}, so its setting {flag.key!r} does not apply.")
            table = {}
        options[flag.option] = {**table, flag.key: value}
    return options


def _literal(text: str) -> Any:
    if "," in text:
        return [_literal(part.strip()) for part in text.strip("[]()").split(",")]
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text.lower())


def _assignment(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise Error(f"{flag}: expected NAME=VALUE, not {text!r}.")
    return name, value


def _shape(text: str) -> tuple[str, int | list[int]]:
    name, value = _assignment("--shape", text)
    try:
        sizes = [int(size) for size in value.strip("[]()").replace("x", ",").split(",")]
    except ValueError as error:
        raise Error(f"--shape: expected NAME=SIZE or INPUT=SIZE,SIZE,..., not {text!r}.") from error
    return name, sizes if len(sizes) > 1 else sizes[0]


def _group(text: str) -> dict[str, Any]:
    words = text.split()
    settings = dict(_assignment("--group", word) for word in words if "=" in word)
    return {"params": [word for word in words if "=" not in word]} | {
        name.replace("-", "_"): int(value)
        if name.replace("-", "_") == "ns_steps" and value.isdecimal()
        else _literal(value)
        for name, value in settings.items()
    }


def _share_or_path(text: str) -> float | Path:
    return share if isinstance(share := _literal(text), float) and not os.path.exists(text) else Path(text)


_OWN_SYNTAX: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "group": (list[str], lambda texts: list(map(_group, texts))),
    "output": (str, str),  # a Path would drop the slash of FOLDER/
    "shape": (list[str], lambda texts: dict(map(_shape, texts))),
    "validation": (str, _share_or_path),
}
