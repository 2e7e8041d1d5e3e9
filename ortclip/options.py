"""The tree of options. Each is declared once, as a field of the dataclass that it configures.

Its check, its keyword, its key in TOML and its flag all follow from that declaration.
"""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from types import NoneType, UnionType
from typing import Any, ClassVar, TypeVar, Union, get_args, get_origin

import numpy as np

from ortclip import validate
from ortclip.errors import Error, suggestion

_T = TypeVar("_T")
Table = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Option:
    help: str
    # The flag, where that is not the option's name.
    flag: str | None = None
    # Its name in `train`, where an option of the run has the usual one.
    alias: str | None = None
    # The heading in `--help`, for it and the options after it.
    section: str = ""
    # Whether it names a file, which in a TOML file is relative to that file.
    path: bool = False
    choices: Collection[str] | None = None
    # As `validate.number` takes them.
    limits: Mapping[str, Any] = field(default_factory=dict)
    # For an option that is a table of further options: their classes by name, the key that a bare value sets, and
    # what comes before their flags.
    kinds: Mapping[str, type] = field(default_factory=dict)
    main: str | None = None
    prefix: str = ""


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field. `details` are those of `Option`, and the limits `above`, `least`, `below`, `most`."""
    limits = {key: details.pop(key) for key in details.keys() - Option.__annotations__}
    metadata = {Option: Option(help=help, limits=limits, **details)}
    return (
        field(default_factory=default, metadata=metadata)
        if callable(default)
        else field(default=default, metadata=metadata)
    )


@functools.cache
def declared(kind: type) -> dict[str, tuple[Option, tuple[Any, ...]]]:
    """Each option of a class, with the types that it may have."""
    return {
        own.name: (
            own.metadata[Option],
            get_args(own.type) if get_origin(own.type) in (Union, UnionType) else (own.type,),
        )
        for own in fields(kind)
        if Option in own.metadata
    }


class Options:
    """A base for dataclasses, which checks each option against its type, limits and choices."""

    # Comes before an option's name in messages.
    _subject: ClassVar[str] = ""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, (details, types) in declared(kind).items():
            if (value := getattr(self, name)) is not None or NoneType not in types:
                object.__setattr__(self, name, checked(f"{self._subject} {name}".lstrip(), value, details, types))


def checked(name: str, value: Any, details: Option, types: Sequence[Any]) -> Any:
    """The value in its plain form. One of any other type is for its class to check."""
    kind, *others = (kind for kind in types if kind is not NoneType)
    if details.choices is not None:
        validate.choice(name, value, details.choices)
    elif Sequence[str] in types:
        return validate.strings(name, value)
    elif details.path and os.PathLike[str] in types and len(others) == 1:
        validate.instance(name, value, str, os.PathLike)
    elif others:
        return value
    elif kind is bool:
        validate.flag(name, value)
    elif kind is str:
        validate.instance(name, value, str)
    elif kind in (int, float):
        return (validate.integer if kind is int else validate.number)(name, value, **details.limits)
    elif kind == Sequence[float]:
        return tuple(validate.number(name, x, **details.limits) for x in np.array(value, object, ndmin=1).tolist())
    elif kind == Mapping[str, str]:
        validate.instance(name, value, Mapping)
        validate.strings(name, [*value, *value.values()])
    return value


def refuse_unknown(owner: str, given: Collection[str], known: Collection[str]) -> None:
    for name in (name for name in given if name not in known):
        raise Error(f"{owner} has no option {name!r}. {suggestion(name, known)}")


def taken(options: dict[str, Any], kind: type) -> dict[str, Any]:
    """Takes out the options of a class. None stands for the default."""
    return {name: value for name in declared(kind) if (value := options.pop(name, None)) is not None}


def built(owner: str, kind: type[_T], given: Any) -> _T:
    """From an object of that class, or a table of its options."""
    if isinstance(given, kind):
        return given
    if not isinstance(given, Mapping):
        raise Error(f"{owner} must be an ortclip.{kind.__name__} or a table of its settings, not {given!r}.")
    refuse_unknown(owner, given, [own.name for own in fields(kind)])  # type: ignore[arg-type]
    return kind(**given)


def as_table(details: Option, value: Any) -> Any:
    """A table for a bare value, or for a list of one table. Anything else stays as it is."""
    if isinstance(value, list | tuple) and len(value) == 1 and details.main == "name":
        value = value[0]
    is_bare = isinstance(value, str) if details.main == "name" else isinstance(value, str | Integral | list | tuple)
    return {details.main: value} if details.main and is_bare and value != "none" else value


def layered(kind: type, below: Table, above: Table) -> dict[str, Any]:
    """The options `above` win. A table keeps the other's remaining keys, unless it names another kind."""
    options = {**below, **above}
    for name, details in ((name, details) for name, (details, _) in declared(kind).items() if details.kinds):
        old, new = (as_table(details, table.get(name)) for table in (below, above))
        if isinstance(old, list) and isinstance(new, Mapping) and "name" not in new:
            raise Error(f"{name}: there are {len(old)}, so settings without a name could be for any. Give them all.")
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            kinds = {str(table["name"]).lower() for table in (old, new) if table.get("name")}
            options[name] = {**old, **new} if len(kinds) < 2 else new
    return options
