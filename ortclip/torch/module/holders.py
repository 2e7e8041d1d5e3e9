"""The containers and objects that hold a program's values, each read and written as if it were a dict."""

import collections
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

# Their globals are no switches of the user's, and walking them would reach half the interpreter.
_LIBRARIES = {"torch", "transformers", "accelerate", "ortclip", "numpy", *sys.stdlib_module_names}


class Absent:
    """Stands for an entry that does not exist."""


class Holder:
    """A dict or a list; or with `keys`, a few entries of a dict or attributes of an object."""

    def __init__(self, target: Any, keys: Sequence[str] | None = None) -> None:
        self.target, self.keys = target, keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self.contents().values())

    def is_empty(self) -> bool:
        return self.keys is None and type(self.target) in (dict, collections.OrderedDict, list) and not self.target

    def live_values(self) -> Iterable[Any]:
        return self if self.keys is not None else self.target.values() if isinstance(self.target, dict) else self.target

    def contents(self) -> dict[Any, Any]:
        if self.keys is None:
            return dict(self.target.items() if isinstance(self.target, dict) else enumerate(self.target))
        source = self.target if isinstance(self.target, dict) else attributes_of(self.target)
        return {key: source[key] for key in self.keys if key in source}

    def assign(self, changes: Mapping[Any, Any]) -> None:
        for key, value in changes.items():
            if isinstance(self.target, list):
                self.target[key : None if value is Absent else key + 1] = [] if value is Absent else [value]
            elif not isinstance(self.target, dict):
                delattr(self.target, key) if value is Absent else setattr(self.target, key, value)
            elif value is Absent:
                del self.target[key]
            else:
                self.target[key] = value


def differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: new.get(key, Absent) for key in {**old, **new} if new.get(key, Absent) is not old.get(key, Absent)}


def attributes_of(target: Any) -> Mapping[str, Any]:
    if not isinstance(target, types.CellType):
        slots = {name: getattr(target, name) for name in slots_in(target) if hasattr(target, name)}
        return {**getattr(target, "__dict__", {}), **slots}
    try:
        return {"cell_contents": target.cell_contents}
    except ValueError:  # not yet assigned
        return {}


def is_users(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def slots_in(value: object) -> list[str]:
    return _slots_of(type(value))  # type: ignore[arg-type]


@functools.cache
def _slots_of(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if is_users(base.__module__))
    return [name for base in bases for name, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)]
