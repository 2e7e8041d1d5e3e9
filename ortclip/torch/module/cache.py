"""Finds the export that serves a call, and makes one when none does."""

import functools
import operator
import threading
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ortclip.errors import Error, listing
from ortclip.torch.module.comparison import compare_with_pytorch
from ortclip.torch.module.debug import DebugOptions, LogLevel, inform, save_graph
from ortclip.torch.module.program import Program
from ortclip.torch.module.surroundings import Surroundings, readable
from ortclip.torch.module.trace import Call, export

_MOST_KEPT = 32
_SUSPICIOUSLY_MANY = 10
_FIXED = operator.attrgetter("dtype", "requires_grad", "device", "shape")
_VARYING = operator.attrgetter("dtype", "requires_grad", "device", "ndim")


@dataclass(eq=False)
class _Entry:
    description: Mapping[str, Hashable]
    # By what a change in it is called.
    key: Mapping[str, object]
    # None for a call that falls back to PyTorch.
    program: Program | None


class Exports:
    def __init__(self, module: torch.nn.Module, options: DebugOptions, fallback: bool) -> None:
        self.module, self.options, self.fallback = module, options, fallback
        self.count = 0
        self._surroundings: Surroundings | None = None
        self._entries: list[_Entry] = []  # the most recently used first
        self._lock = threading.RLock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            try:
                call = Call(self.module, self._current_surroundings(), dict((*enumerate(args), *kwargs.items())))
            except Error as error:
                self._give_up(error)
                program = None
            else:
                program = self._entry_for(call).program
        return self.module(*args, **kwargs) if program is None else program(call)

    def _current_surroundings(self) -> Surroundings:
        if self._surroundings is None or not self._surroundings.unchanged():
            self._surroundings = now = Surroundings(self.module)
            # From here on, equal descriptions are one object.
            known = (entry.description for entry in self._entries if entry.description == now.description)
            now.description = next(known, now.description)  # type: ignore[arg-type]
        return self._surroundings

    def _entry_for(self, call: Call) -> _Entry:
        description, fixed = call.surroundings.description, call.surroundings.registered
        lazy = any(map(torch.nn.parameter.is_lazy, call.tensors[:fixed])) if not self._entries else False
        key = {
            "the gradient mode": call.differentiable,
            "autocast": call.autocast,
            "an argument that is no tensor": call.plan,
            "the type or rank of an argument": list(map(_VARYING, call.tensors[fixed:])),
            "a parameter or buffer": list(map(_VARYING if lazy else _FIXED, call.tensors[:fixed])),
        }
        alike = (entry for entry in self._entries if entry.description is description and entry.key == key)
        entry = next((entry for entry in alike if entry.program is None or entry.program.serves(call)), None)
        if entry is None:
            self._announce(description, key)
            entry = _Entry(description, key, self._program_for(call))
        self._entries = [entry, *(other for other in self._entries if other is not entry)][:_MOST_KEPT]
        return entry

    def _program_for(self, call: Call) -> Program | None:
        try:
            # Activation checkpointing around us must not count what these extra passes save.
            with saved_tensors_hooks(_as_it_is, _as_it_is):
                program = Program(call, export(call), functools.partial(save_graph, self.options, call.differentiable))
            if self.options.compare:
                with saved_tensors_hooks(torch.Tensor.detach, _as_it_is):
                    compare_with_pytorch(call, program)
        except Error as error:
            self._give_up(error)
            return None
        return program

    def _give_up(self, error: Error) -> None:
        problem = f"ORTModule cannot run {type(self.module).__name__}. {error}"
        if not self.fallback:
            raise Error(f"{problem}\nTo run such calls in PyTorch instead, pass fallback=True.") from error
        self._warn(f"{problem}\nSuch calls run in PyTorch.")

    def _announce(self, description: Mapping[str, Hashable], key: Mapping[str, object]) -> None:
        self.count += 1
        if not self._entries:
            inform(self.options, f"Exporting {type(self.module).__name__}.")
            return
        last = self._entries[0]
        paths = (
            path for path in {**last.description, **description} if last.description.get(path) != description.get(path)
        )
        attributes = [readable(path) for path in paths]
        changes = [*([listing(attributes, most=3)] if attributes else []), *(n for n in key if key[n] != last.key[n])]
        reason = " and ".join(changes) or "a size that its code depends on, or a tensor that it holds as a constant,"
        inform(self.options, f"Exporting {type(self.module).__name__} again, because {reason} changed.")
        if self.count == _SUSPICIOUSLY_MANY:
            self._warn(
                f"ORTModule has exported {type(self.module).__name__} {self.count} times, which is slow; this time "
                f"because {reason} changed. Keep numbers that change in tensors, and pad inputs to a few sizes."
            )

    def _warn(self, message: str) -> None:
        if self.options.log_level <= LogLevel.WARNING:
            warnings.warn(message, stacklevel=2)


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
