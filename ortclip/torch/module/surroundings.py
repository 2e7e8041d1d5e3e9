"""All that a forward pass can read or write besides its arguments.

That is the attributes of the module and of what it holds, its hooks, and the globals and closures of the user's code.
Tensors among them become inputs of the graph. All else is baked into it, so an export is kept under a description of
that, and what the trace assigned is assigned again after each run.
"""

import dis
import functools
import itertools
import logging
import operator
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ortclip.torch.module.nesting import PLAIN, Same, Tensors, token

# By the path of a holder, its new values by key.
Assignments = dict[str, dict[Any, Any]]

_MOST_ENTRIES = 10_000
_DEEPEST_OBJECT = 3
# Their globals are no switches of the user's, and walking them would reach half the interpreter.
_LIBRARIES = {"torch", "transformers", "accelerate", "ortclip", "numpy", *sys.stdlib_module_names}
_UNWATCHED = (types.ModuleType, logging.Logger, torch.optim.Optimizer, torch.utils.data.DataLoader)
# Caches that recurrent layers rebuild by themselves, and what only saving and loading read.
_IGNORED = frozenset(
    {
        *("_flat_weights", "_flat_weight_refs", "_non_persistent_buffers_set"),
        *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    }
)
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Absent:
    """Stands for an entry that does not exist."""


class _Holder:
    """A dict or a list; or with `keys`, a few entries of a dict or attributes of an object."""

    def __init__(self, target: Any, keys: Sequence[str] | None = None) -> None:
        self.target, self.keys = target, keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self.contents().values())

    def live_values(self) -> Iterable[Any]:
        return self if self.keys is not None else self.target.values() if isinstance(self.target, dict) else self.target

    def contents(self) -> dict[Any, Any]:
        if self.keys is None:
            return dict(self.target.items() if isinstance(self.target, dict) else enumerate(self.target))
        source = self.target if isinstance(self.target, dict) else _attributes(self.target)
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


class Surroundings:
    """A snapshot. `description` is equal for two of them if one graph serves both."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.description: dict[str, Hashable] = {}
        self._tensors = Tensors()
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._tensors.number(tensor, name)
        # Parameters and buffers come first.
        self.registered = len(self._tensors.found)
        self._holders: dict[str, _Holder] = {}
        self._places: list[tuple[_Holder, Any, int]] = []
        self._views: list[Iterable[Any]] = []
        self._seen: dict[int, str] = {}
        # The user's classes and Python modules, and the names that the code found so far could read from them.
        self._namespaces: dict[Any, set[str]] = {}
        self._mentioned = {"forward", "__call__"}
        self._visit(module, "module", 0)
        while self._enter_namespaces():
            pass
        self._held = list(itertools.chain.from_iterable(self._views))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._tensors.found

    @property
    def names(self) -> list[str]:
        return list(self._tensors.names.values())

    def unchanged(self) -> bool:
        """Runs before every forward pass, so it compares identities and stays out of Python's interpreter loop."""
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def assign(self, assignments: Assignments) -> None:
        for path, changes in assignments.items():
            self._holders[path].assign(changes)

    @contextmanager
    def standing_in(self, tensors: Sequence[torch.Tensor]) -> Iterator[Assignments]:
        """Puts other tensors in the places of ours. On exit it undoes all, and fills in what was assigned meanwhile."""
        original, assigned = self._contents(), Assignments()
        for holder, key, number in self._places:
            holder.assign({key: tensors[number]})
        before = self._contents()
        try:
            yield assigned
        finally:
            for path, now in self._contents().items():
                changes = _differences(before[path], now)
                if changes := {key: value for key, value in changes.items() if key not in _IGNORED}:
                    assigned[path] = changes
                self._holders[path].assign(_differences(now, original[path]))

    def _contents(self) -> dict[str, dict[Any, Any]]:
        return {path: holder.contents() for path, holder in self._holders.items()}

    def _watch(self, holder: _Holder, path: str, depth: int) -> None:
        while path in self._holders:
            path += "'"
        self._holders[path] = holder
        self._views.append(holder.live_values())
        for key, value in holder.contents().items():
            inner = f"{path}.{key}"
            if isinstance(value, torch.Tensor):
                number = self._tensors.number(value, inner)
                self._places.append((holder, key, number))
                self.description[inner] = (torch.Tensor, number)
            elif key not in _IGNORED:
                self._visit(value, inner, depth)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, (*PLAIN, torch.Tensor)):
            self.description[path] = token(value)
        elif isinstance(value, tuple) and len(value) <= _MOST_ENTRIES:
            self.description[path] = type(value)
            for index, item in enumerate(value):
                self._visit(item, f"{path}.{index}", depth)
        elif id(value) in self._seen:
            self.description[path] = self._seen[id(value)]
        else:
            self._seen[id(value)] = path
            self.description[path] = self._enter(value, path, depth) or Same(value)

    def _enter(self, value: Any, path: str, depth: int) -> Any:
        """Returns None for a value that only its identity describes."""
        if isinstance(value, dict | list | set):
            if len(value) > _MOST_ENTRIES:
                return None
            if isinstance(value, set):
                self._views.append(value)
                return frozenset(map(token, value)), set
            self._watch(_Holder(value), path, depth)
            return type(value)
        if isinstance(value, types.MethodType):
            self._visit((value.__self__, value.__func__), path, depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path, depth)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, path, depth)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, path, depth)
        elif isinstance(value, type):
            self._namespaces |= {
                c: set() for c in value.__mro__ if c not in self._namespaces and _is_users(c.__module__)
            }
        elif isinstance(value, types.ModuleType) and _is_users(value.__name__):
            self._namespaces.setdefault(value, set())
        elif isinstance(value, torch.nn.Module) or (depth < _DEEPEST_OBJECT and _is_record(value)):
            self._watch(_Holder(vars(value)), path, 0 if isinstance(value, torch.nn.Module) else depth + 1)
            self._enter(type(value), path, depth)
            return type(value)
        return None

    def _enter_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        if _is_users(function.__globals__.get("__name__")):
            self._mentioned.update(_names_in(function.__code__, "LOAD_ATTR", "LOAD_METHOD"))
            if names := _names_in(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL"):
                self._watch(_Holder(function.__globals__, names), f"{path}.globals", depth)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._watch(_Holder(cell, ["cell_contents"]), f"{path}.{name}", depth)
        if wrapped := getattr(function, "__wrapped__", None):
            self._visit(wrapped, f"{path}.wrapped", depth)

    def _enter_namespaces(self) -> bool:
        """Returns whether it found anything, which may mention more names."""
        found = False
        for namespace, watched in list(self._namespaces.items()):
            if names := sorted(self._mentioned.intersection(vars(namespace)) - watched):
                watched.update(names)
                self._watch(_Holder(namespace, names), namespace.__name__, 0)
                found = True
        return found


def readable(path: str) -> str:
    """A path of the description as the user would write it."""
    return ".".join(part for part in path.split(".") if part not in (*_REGISTRIES, "cell_contents"))


def _differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: new.get(key, Absent) for key in {**old, **new} if new.get(key, Absent) is not old.get(key, Absent)}


def _attributes(target: Any) -> Mapping[str, Any]:
    if not isinstance(target, types.CellType):
        return dict(vars(target))
    try:
        return {"cell_contents": target.cell_contents}
    except ValueError:  # not yet assigned
        return {}


def _is_users(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _is_record(value: Any) -> bool:
    return not isinstance(value, _UNWATCHED) and isinstance(getattr(value, "__dict__", None), dict)


@functools.cache
def _names_in(code: types.CodeType, *instructions: str) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in instructions]
    for inner in code.co_consts:
        names += _names_in(inner, *instructions) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))
