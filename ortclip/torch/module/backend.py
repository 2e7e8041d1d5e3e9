"""The backend that torch.compile finds under the name "ortclip"."""

import collections
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from ortclip import validate
from ortclip.errors import Error, listing, printable
from ortclip.files import staged
from ortclip.graph.io import write_model
from ortclip.torch import internals
from ortclip.torch.module.comparison import Function
from ortclip.torch.module.debug import DebugOptions, LogLevel
from ortclip.torch.module.guards import add_missing_guards
from ortclip.torch.module.lowering import device_of
from ortclip.torch.module.program import Program
from ortclip.torch.module.replay import mend
from ortclip.torch.module.segment import Context
from ortclip.torch.versions import why_unsupported


class Forbidden(BaseException):
    """Something would stay in PyTorch, against the user's wish. It passes all that would work around an Error."""


class Notes:
    """What stays in PyTorch, and why. The user hears of each thing once."""

    def __init__(self, owner: str, subject: str, options: DebugOptions, fallback: bool) -> None:
        validate.instance("debug_options", options, DebugOptions)
        validate.flag("fallback", fallback)
        self.owner, self.subject, self.options, self.fallback = owner, subject, options, fallback
        self.told: dict[str, bool] = {}
        self.graphs, self._depth = 0, 0
        # The guard that failed before the latest graph.
        self.last_change: str | None = None
        self._saved = collections.Counter[tuple[str, bool]]()

    def gathering(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, with one warning for all that it finds."""
        self._depth += 1
        try:
            result = function(*args, **kwargs)
        except Forbidden as forbidden:
            if self._depth > 1:
                raise
            raise Error(f"With fallback=False, {self.owner} cannot run {self.subject}: {forbidden}") from forbidden
        finally:
            self._depth -= 1
        if not self._depth and not all(self.told.values()):
            lines = "".join(f"\n  {printable(note)}" for note, told in self.told.items() if not told)
            self.told = dict.fromkeys(self.told, True)
            if self.options.log_level <= LogLevel.WARNING:
                warnings.warn(
                    f"{self.owner} leaves these parts of {self.subject} to run in PyTorch:{lines}", stacklevel=2
                )
        return result

    def tell(self, note: str) -> None:
        if not self._depth:  # in a backward pass
            self.gathering(self.tell, note)
        elif not self.fallback:
            raise Forbidden(printable(note))
        else:
            self.told.setdefault(note, False)

    def save(self, training: bool, name: str, model: ir.Model) -> None:
        self._saved[name, training] += 1
        if self.options.save_onnx:
            number = f"_{count}" if (count := self._saved[name, training]) > 1 else ""
            file = f"{self.options.onnx_prefix}_{name}{number}_{'training' if training else 'inference'}.onnx"
            with staged(Path(self.options.save_path, file)) as stand_in:
                write_model(model, stand_in)


def compile_graph(
    notes: Notes, give_up: Callable[[str], None], graph: fx.GraphModule, inputs: Sequence[Any]
) -> Function:
    """`give_up` hears why, before each run of a graph that is left to PyTorch whole."""
    add_missing_guards()
    mend(graph)
    notes.graphs += 1
    notes.last_change = internals.recompile_reason()
    if notes.options.log_level <= LogLevel.INFO:
        again = f" again, because this no longer holds: {notes.last_change}" if notes.last_change else "."
        print(printable(f"ortclip: Exporting {notes.subject}{again}"), file=sys.stderr)
    observe = functools.partial(notes.save, torch.is_grad_enabled())
    try:
        return Program(graph, inputs, Context(device_of(inputs), notes.options.compare, observe, notes.tell))
    except Error as error:
        reason = str(error)

    def in_pytorch(*inputs: Any) -> Any:
        give_up(reason)
        return graph(*inputs)

    return in_pytorch


def backend(graph: fx.GraphModule, inputs: Sequence[Any], *, mode: Any = None, options: Any = None) -> Function:
    """Runs a graph of torch.compile in ONNX Runtime. Its `options` are ORTModule's `debug_options` and `fallback`."""
    if reason := why_unsupported():
        raise Error(reason)
    settings: dict[str, Any] = {"debug_options": DebugOptions(), "fallback": True}
    if unknown := [*(name for name in options or () if name not in settings), *([mode] if mode else [])]:
        raise Error(f"The backend has no option or mode {listing(unknown)}. Its options are {listing(settings)}.")
    notes = Notes("ortclip", "the compiled code", *(settings | (options or {})).values())
    return functools.partial(notes.gathering, compile_graph(notes, notes.tell, graph, inputs))
