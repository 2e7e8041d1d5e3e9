"""All that a forward pass can read or write besides its arguments.

That is the attributes of the module and of what it holds, its hooks, and the globals and closures of the user's code.
Tensors among them become inputs of the graph. All else is baked into it, so an export is kept under a description of
that, and what the trace assigned is assigned again after each run.
"""

import collections
import dis
import functools
import itertools
import logging
import operator
import os
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ortclip.errors import Error
from ortclip.torch.module.attributes import Attribute
from ortclip.torch.module.diversion import Diversion
from ortclip.torch.module.hidden_state import (
    MEMOIZED,
    Sealed,
    Untouchable,
    has_kept_a_stand_in,
    is_opaque,
    seen_through,
)
from ortclip.torch.module.holders import Holder, attributes_of, differences, is_users, slots_in
from ortclip.torch.module.nesting import PLAIN, Plan, Same, Tensors, plan_of_constant, rebuild, token

# By the path of a holder, its new values by key.
Assignments = dict[str, dict[Any, Any]]

# What lies beyond these is watched only if the code names it.
_MOST_ENTRIES, _DEEPEST_OBJECT = 10_000, 3
# Objects whose state changes with every step, and which a module seldom reads.
_RESTLESS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.utils.data.DataLoader)
_TRAINERS = ("lightning", "pytorch_lightning", "lightning_fabric")
# Caches that recurrent layers rebuild by themselves, and what only saving and loading read.
_IGNORED = frozenset(
    {
        *("_flat_weights", "_flat_weight_refs", "_non_persistent_buffers_set"),
        *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    }
)
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_OF_EVERY_MODULE = frozenset({"forward", *vars(torch.nn.Module())})
_LOGGED = "<logs>"
_GLOBAL_HOOKS = [f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class _Log:
    """Stands in for a list that the code only appends to. Any other use of it raises."""

    __slots__ = ("_items",)
    __bool__ = __eq__ = __repr__ = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self._items: list[Any] = []

    def append(self, item: Any) -> None:
        self._items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self._items.extend(items)


class Surroundings:
    """A snapshot. `description` is equal for two of them if one graph serves both."""

    def __init__(
        self, module: torch.nn.Module, logs: Sequence[list[Any]] = (), ignored: Collection[Attribute] = ()
    ) -> None:
        """`logs` are lists that the code only appends to, and `ignored` attributes that it does not read."""
        self.ignored, self._modules = frozenset(ignored), dict[str, torch.nn.Module]()
        self.description: dict[str, Hashable] = {}
        self._logs, self._log_places = list(logs), list[tuple[Holder, Any, int]]()
        self._grown: list[list[Any]] = []
        self._sealed: dict[str, Sealed] = {}
        self._tensors = Tensors()
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._tensors.number(tensor, name)
        # Parameters and buffers come first.
        self.registered = len(self._tensors.found)
        self._holders: dict[str, Holder] = {}
        self._places: list[tuple[Holder, Any, Plan]] = []
        self._memoized: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._keys: list[Iterable[Any]] = []
        self._seen: dict[int, str] = {}
        # Classes, Python modules and far objects, with the names that the code found so far could read from them.
        self._namespaces: dict[Same, tuple[str, set[str]]] = {}
        # Large containers and arrays, by the name that would lead the code to them.
        self._large: list[tuple[Any, Any, str]] = []
        self._mentioned = {"forward", "__call__"}
        self._visit(module, "module", 0)
        for name in _GLOBAL_HOOKS:
            self._visit(getattr(torch.nn.modules.module, name), name, 0)
        while self._enter_namespaces():
            pass
        if self._mentioned & {"environ", "getenv"}:
            self._sealed["os.environ"] = sealed = Sealed(lambda: frozenset(os.environ.items()), os.environ.update)
            self.description["os.environ"] = sealed.state
        # Most are a module's empty tables of hooks, which cost more to iterate over than to find empty.
        pairs = list(zip(self._views, self._holders.values(), strict=True))
        self._empty = [holder.target for _, holder in pairs if holder.is_empty()]
        self._filled = [view for view, holder in pairs if not holder.is_empty()] + self._keys
        self._held = list(itertools.chain.from_iterable(self._filled))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._tensors.found

    @property
    def names(self) -> list[str]:
        return list(self._tensors.names.values())

    def marks_on(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """The Python attributes of these tensors that the code could read."""
        return self._mentioned.intersection(itertools.chain.from_iterable(map(vars, tensors)))

    def unchanged(self) -> bool:
        """Runs before every forward pass, so it compares identities and stays out of Python's interpreter loop."""
        now = list(itertools.chain.from_iterable(self._filled))
        same = len(now) == len(self._held) and all(map(operator.is_, now, self._held)) and not any(self._empty)
        return same and (not self._sealed or all(sealed.read() == sealed.state for sealed in self._sealed.values()))

    def effects(self) -> object:
        """Equal at two times of a run if it changed nothing between them."""
        values = list(itertools.chain.from_iterable(self._views))
        logged = [len(x._items) for x in values if isinstance(x, _Log)]
        return list(map(Same, values)), logged, [sealed.read() for sealed in self._sealed.values()]

    def owners(self, paths: Iterable[str]) -> Iterator[Attribute]:
        """The attribute of a module under which each path of a description lies."""
        for path in paths:
            inner, _, name = path.rpartition(".")
            while inner and inner not in self._modules:
                inner, _, name = inner.rpartition(".")
            if inner and name not in _OF_EVERY_MODULE:
                yield Same(self._modules[inner]), name

    def grown(self) -> list[list[Any]]:
        """The lists that the last run made longer, and changed in no other way."""
        return self._grown

    def assign(self, assignments: Assignments) -> None:
        for path, changes in assignments.items():
            if path == _LOGGED:
                for number, items in changes.items():
                    self._logs[number].extend(items)
            else:
                self._holders[path].assign(changes)

    @contextmanager
    def standing_in(self, tensors: Sequence[torch.Tensor]) -> Iterator[Assignments]:
        """Puts other tensors in the places of ours. On exit it undoes all, and fills in what was assigned meanwhile."""
        original, assigned = self._contents(), Assignments()
        for holder, key, plan in self._places:
            holder.assign({key: rebuild(plan, tensors)})
        logs = [_Log() for _ in self._logs]
        for holder, key, number in self._log_places:
            holder.assign({key: logs[number]})
        before, self._grown = self._contents(), []
        try:
            yield assigned
        finally:
            if logs:
                assigned[_LOGGED] = {number: log._items for number, log in enumerate(logs)}
            for path, now in self._contents().items():
                changes = differences(before[path], now)
                if changes := {key: value for key, value in changes.items() if key not in _IGNORED}:
                    assigned[path] = changes
                    if type(target := self._holders[path].target) is list and min(changes) == len(before[path]):
                        self._grown.append(target)
                self._holders[path].assign(differences(now, original[path]))
            changed = {path: sealed for path, sealed in self._sealed.items() if sealed.read() != sealed.state}
            for sealed in changed.values():
                sealed.write(sealed.state)
            spoilt = list(filter(has_kept_a_stand_in, self._memoized))
            for function in spoilt:
                function.cache_clear()
            if spoilt:
                raise Error("Its forward pass makes a tensor inside functools.cache or lru_cache.")
            for path in changed:
                raise Error(f"Its forward pass changes {readable(path)!r} in place.")

    def _contents(self) -> dict[str, dict[Any, Any]]:
        return {path: holder.contents() for path, holder in self._holders.items()}

    def _watch(self, holder: Holder, path: str, depth: int) -> None:
        while path in self._holders:
            path += "'"
        self._holders[path] = holder
        self._views.append(holder.live_values())
        for key, value in holder.contents().items():
            inner = f"{path}.{key}"
            if self.ignored and (Same(self._modules.get(path)), key) in self.ignored:
                continue
            if _is_of_tensors(value):
                self.description[inner] = plan = self._tensors.plan(value, inner)
                self._places.append((holder, key, plan))
            elif is_opaque(value):
                self.description[inner] = Untouchable
                self._places.append((holder, key, plan_of_constant(Untouchable(readable(inner), value))))
            elif isinstance(value, Diversion):
                self._visit(value.shadowed, inner, depth) if value.shadowed else None
            elif (log := next((i for i, log in enumerate(self._logs) if log is value), None)) is not None:
                self._log_places.append((holder, key, log))
                self.description[inner] = (_Log, log)
            elif _is_large(value) and isinstance(key, str) and holder.keys is None:
                self.description[inner] = Same(value)
                self._large.append((key, value, inner))
            elif key not in _IGNORED:
                self._visit(value, inner, depth)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, (*PLAIN, torch.Tensor)):
            self.description[path] = token(value)
        elif isinstance(value, tuple):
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
        if sealed := Sealed.of(value):
            self._sealed[path] = sealed
            if isinstance(value, collections.deque):
                self._visit(tuple(value), f"{path}.items", depth)
            return type(value), sealed.state
        if isinstance(value, dict | list):
            self._watch(Holder(value), path, depth)
            if is_users(type(value).__module__) and (own := getattr(value, "__dict__", value)) is not value:
                self._watch(Holder(own), f"{path}.vars", depth)
            if isinstance(value, list) or path.endswith(_REGISTRIES):
                return type(value)
            self._keys += [value.keys()] if value else []
            return type(value), tuple(map(str, value))
        if isinstance(value, MEMOIZED):
            self._memoized.append(value)
        if (inner := seen_through(value)) is not None:
            self._visit(inner, f"{path}.inner", depth)
        elif isinstance(value, types.MethodType):
            self._visit((value.__self__, value.__func__), path, depth)
        elif isinstance(value, types.BuiltinMethodType) and isinstance(
            value.__self__, list | dict | set | collections.deque
        ):
            self._visit(value.__self__, f"{path}.self", depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path, depth)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, path, depth)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, path, depth)
        elif isinstance(value, type):
            for base in (base for base in value.__mro__ if is_users(base.__module__)):
                self._namespaces.setdefault(Same(base), (base.__name__, set()))
        elif isinstance(value, types.ModuleType):
            if is_users(value.__name__):
                self._namespaces.setdefault(Same(value), (value.__name__, set()))
        elif not isinstance(value, logging.Logger) and (hasattr(value, "__dict__") or slots_in(value)):
            self._enter(type(value), path, depth)
            is_near = depth < _DEEPEST_OBJECT and not _is_restless(value) and not slots_in(value)
            if not isinstance(value, torch.nn.Module) and not is_near:
                self._namespaces[Same(value)] = (path, set())
                return None
            if isinstance(value, torch.nn.Module):
                self._modules.setdefault(path, value)
            self._watch(Holder(vars(value)), path, 0 if isinstance(value, torch.nn.Module) else depth + 1)
            return type(value)
        return None

    def _enter_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        if is_users(function.__globals__.get("__name__")):
            self._mentioned.update(_names_in(function.__code__, "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_CONST"))
            if names := _names_in(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL"):
                self._watch(Holder(function.__globals__, names), f"{path}.globals", depth)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._watch(Holder(cell, ["cell_contents"]), f"{path}.{name}", depth)
            self._visit((function.__defaults__, function.__kwdefaults__), f"{path}.defaults", depth)
            self._namespaces.setdefault(Same(function), (path, set()))
        if wrapped := getattr(function, "__wrapped__", None):
            self._visit(wrapped, f"{path}.wrapped", depth)

    def _enter_namespaces(self) -> bool:
        """Returns whether it found anything, which may mention more names."""
        found = False
        for namespace, (path, watched) in list(self._namespaces.items()):
            if names := sorted(self._mentioned.intersection(attributes_of(namespace.value)) - watched):
                watched.update(names)
                is_code = isinstance(namespace.value, type | types.ModuleType)
                self._watch(Holder(namespace.value, names), path, 0 if is_code else _DEEPEST_OBJECT)
                found = True
        for name, value, path in [entry for entry in self._large if entry[0] in self._mentioned]:
            self._large = [entry for entry in self._large if entry[0] != name]
            self._visit(value, path, 0)
            found = True
        return found


def readable(path: str) -> str:
    """A path of the description as the user would write it."""
    return ".".join(part for part in path.split(".") if part not in (*_REGISTRIES, "cell_contents"))


def _is_of_tensors(value: Any) -> bool:
    """A tensor, or a tuple of them, such as an LSTM's state."""
    if not isinstance(value, tuple):
        return isinstance(value, torch.Tensor)
    found = [_is_of_tensors(x) for x in value if not isinstance(x, PLAIN)]
    return bool(found) and all(found)


def _is_restless(value: Any) -> bool:
    return isinstance(value, _RESTLESS) or type(value).__module__.partition(".")[0] in _TRAINERS


def _is_large(value: Any) -> bool:
    size = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, _CONTAINERS) else 0
    return size > _MOST_ENTRIES


@functools.cache
def _names_in(code: types.CodeType, *instructions: str) -> tuple[str, ...]:
    names = [
        step.argval
        for step in dis.get_instructions(code)
        if step.opname in instructions and isinstance(step.argval, str)
    ]
    for inner in code.co_consts:
        names += _names_in(inner, *instructions) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))
