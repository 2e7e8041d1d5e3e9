"""Finds the export that serves a call, and makes one when none does."""

import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ortclip.errors import Error, listing
from ortclip.torch.module.aliases import overlapping
from ortclip.torch.module.attributes import Attributes, Needed
from ortclip.torch.module.call import Call, exporting
from ortclip.torch.module.diversion import own_forward
from ortclip.torch.module.guards import Surroundings, readable
from ortclip.torch.module.interception import Diverged
from ortclip.torch.module.program import Program
from ortclip.torch.module.segment import Context
from ortclip.torch.module.trace import Trace, trace

_MOST_KEPT = 32
# Beyond these, exporting would cost more than it gains: exports that served one call, and ways through the branches.
_MOST_WASTED, _MOST_WAYS = 8, 3
_FIXED = operator.attrgetter("__class__", "dtype", "requires_grad", "device", "shape")
_VARYING = operator.attrgetter("__class__", "dtype", "requires_grad", "device", "ndim")
_SIZES = "a size or a stride that its code depends on, or a tensor that it holds as a constant,"


class Unfit(Exception):
    """No graph serves this call. The text says why, and is empty if that is no news to the user."""


@dataclass(eq=False)
class _Entry:
    description: Mapping[str, Hashable]
    # By what a change in it is called.
    key: Mapping[str, object]
    program: Program
    calls: int = 0


class Exports:
    """Of one module's `forward`."""

    def __init__(
        self, module: torch.nn.Module, context: Callable[[Call], Context], inform: Callable[[str], None]
    ) -> None:
        self.module, self._context, self._inform = module, context, inform
        self.count = 0
        self._surroundings: Surroundings | None = None
        self._logs: list[list[Any]] = []
        self._attributes = Attributes()
        self._entries: list[_Entry] = []  # the most recently used first
        self._wasted = 0
        self._image_sizes: set[Hashable] = set()
        # By mode, why the module has no graph.
        self._refusals: dict[Hashable, str] = {}
        self._lock = threading.RLock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = self._mode()
        if mode in self._refusals:
            raise Unfit(self._refusals[mode])
        arguments: dict[Any, Any] = dict(enumerate(args), **kwargs)
        tried: list[_Entry] = []
        while True:
            with self._lock:
                try:
                    call, entry = self._entry_for(arguments, tried)
                except Error as error:
                    self._refusals[mode] = str(error)
                    raise Unfit(str(error)) from error
            try:
                return self._serve(call, entry)
            except Diverged as branch:
                tried.append(entry)
                if len(tried) == _MOST_WAYS:
                    self._refusals[mode] = f"Its Python code depends on the values in a tensor{branch}."
                    raise Unfit(self._refusals[mode]) from None

    def forgive(self) -> None:
        """PyTorch refuses the call too, so it says nothing of the module."""
        self._refusals.pop(self._mode(), None)

    def _mode(self) -> Hashable:
        return getattr(self.module, "training", None), torch.is_grad_enabled()

    def _serve(self, call: Call, entry: _Entry) -> Any:
        if (changed := entry.program.trace.changed) and (
            pair := overlapping(call.tensors, changed, entry.program.used)
        ):
            first, second = (readable(call.names[index]) for index in pair)
            raise Unfit(f"It changes {first!r} in place, which shares memory with {second!r}.")
        later = None
        if not entry.calls and self._logs:
            # What the code logs of an export, such as is_exporting(), holds for this call alone.
            try:
                plan, numbered = call.rehearse()
                later = plan if list(numbered.names.values()) == entry.program.trace.names else None
            except Error:
                pass
        result = entry.program(call)
        entry.program.trace.plan = later or entry.program.trace.plan
        entry.calls += 1
        self._wasted = 0 if entry.calls == 2 else self._wasted
        return result

    def _call(self, arguments: dict[Any, Any]) -> Call:
        if self._surroundings is None or not self._surroundings.unchanged():
            if any(map(torch.nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
                raise Unfit  # this call initialises it
            self._surroundings = now = Surroundings(self.module, self._logs, self._attributes.ignored)
            # From here on, equal descriptions are one object.
            known = (entry.description for entry in self._entries if entry.description == now.description)
            now.description = next(known, now.description)  # type: ignore[arg-type]
        return Call(own_forward(self.module), self._surroundings, arguments)

    def _entry_for(self, arguments: dict[Any, Any], tried: Sequence[_Entry]) -> tuple[Call, _Entry]:
        call = self._call(arguments)
        description, key = call.surroundings.description, _key(call)
        for index, entry in enumerate(self._entries):
            if (
                entry.description is description
                and entry.key == key
                and entry not in tried
                and entry.program.serves(call)
            ):
                self._entries.insert(0, self._entries.pop(index))
                return call, entry
        changed = _changed(self._entries[0].description, description) if self._entries else []
        if self._attributes.ignore(call.surroundings.owners(changed)):
            self._surroundings = None
            return self._entry_for(arguments, tried)
        self._announce(changed, key, bool(tried))
        call, traced = self._trace(arguments)
        if grown := call.surroundings.grown():
            # If the code only appends to these lists, one graph serves however long they get.
            self._logs, self._surroundings, before = [*self._logs, *grown], None, self._logs
            try:
                call, traced = self._trace(arguments)
            except Error:
                self._logs, self._surroundings = before, None
        with exporting():
            entry = _Entry(call.surroundings.description, _key(call), Program(call, traced, self._context(call)))
        self._entries = [entry, *self._entries][:_MOST_KEPT]
        return call, entry

    def _trace(self, arguments: dict[Any, Any]) -> tuple[Call, Trace]:
        while True:
            call = self._call(arguments)
            self._image_sizes.add(sizes := call.image_sizes)
            try:
                with exporting(), self._attributes.watching():
                    return call, trace(call, may_fix_images=bool(sizes) and len(self._image_sizes) == 1)
            except Needed:
                self._surroundings = None

    def _announce(self, changed: Sequence[str], key: Mapping[str, object], diverged: bool) -> None:
        if not self._entries:
            self._inform(f"Exporting {type(self.module).__name__}.")
        else:
            last = self._entries[0]
            changes = [listing(map(readable, changed), most=3)] if changed else []
            changes += [name for name in key if key[name] != last.key[name]]
            reason = "the way through its branches" if diverged else " and ".join(changes) or _SIZES
            self._wasted += 1
            if self._wasted >= (_MOST_WASTED if changes else _MOST_KEPT):
                raise Error(f"It needs a new graph for nearly every call, because {reason} keeps changing.")
            self._inform(f"Exporting {type(self.module).__name__} again, because {reason} changed.")
        self.count += 1


def _changed(old: Mapping[str, Hashable], new: Mapping[str, Hashable]) -> list[str]:
    return [path for path in {**old, **new} if old.get(path) != new.get(path)]


def _key(call: Call) -> dict[str, object]:
    fixed = call.surroundings.registered
    return {
        "the gradient mode": call.differentiable,
        "autocast": call.autocast,
        "the default type": torch.get_default_dtype(),
        "an attribute of a tensor": call.surroundings.marks_on(call.tensors),
        "an attribute": call.surroundings.ignored,
        "an argument that is no tensor": call.plan,
        "the type or rank of an argument": list(map(_VARYING, call.tensors[fixed:])),
        "a parameter or buffer": list(map(_FIXED, call.tensors[:fixed])),
    }
