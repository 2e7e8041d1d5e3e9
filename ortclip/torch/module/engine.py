"""Decides where a module's code runs. If no graph can hold a forward pass, its layers get one each."""

import collections
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from ortclip.errors import Error, printable
from ortclip.torch.module.cache import Exports, Unfit
from ortclip.torch.module.call import Call
from ortclip.torch.module.debug import DebugOptions, LogLevel, inform, save_graph
from ortclip.torch.module.diversion import Diversion, diverted, own_forward, undiverted
from ortclip.torch.module.program import Raised
from ortclip.torch.module.segment import Context
from ortclip.torch.module.transforms import active_transform

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Forbidden(Exception):
    """Something would stay in PyTorch, against the user's wish. It passes all that would work around an Error."""


class Engine:
    def __init__(self, module: torch.nn.Module, options: DebugOptions, fallback: bool) -> None:
        self.module, self.options, self.fallback = module, options, fallback
        self._exports: dict[torch.nn.Module, Exports] = {}
        self._diversions: dict[torch.nn.Module, Diversion] = {}
        # What stays in PyTorch and why, and whether the user has been told.
        self.notes: dict[str, bool] = {}
        self._depth, self._lock = 0, threading.RLock()

    @property
    def count(self) -> int:
        """Of exports so far."""
        return sum(exports.count for exports in self._exports.values())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if type(module).__call__ is torch.nn.Module.__call__ and not any(map(vars(module).get, _HOOKS)):
            return self._reporting(self._forward, module, args, kwargs)
        return self.run(module, *args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs Python code as it is. Wherever that calls the module or one of its layers, the runtime takes over."""
        with self._diverted():
            return self._reporting(functools.partial(function, *args, **kwargs))

    def _forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if transform := active_transform():
            return self._in_pytorch(module, args, kwargs, f"it is called under {transform}")
        if (exports := self._exports.get(module)) is None:
            context, announce = functools.partial(self._context, module), functools.partial(inform, self.options)
            exports = self._exports.setdefault(module, Exports(module, context, announce))
        try:
            return exports.run(args, kwargs)
        except Unfit as unfit:
            reason: str | None = str(unfit)
        except Raised as raised:
            reason, cause = None, raised.__cause__
        if reason is None:
            return self._in_pytorch(module, args, kwargs, f"an operator raised {type(cause).__name__}")
        note = f"The Python code of {type(module).__name__}. {reason}"
        try:
            if reason and not self.fallback:
                raise Forbidden(note)
            with self._diverted():
                result = own_forward(module)(*args, **kwargs)
        except Exception:
            exports.forgive()
            raise
        if reason:
            self._tell(note)
        return result

    def _in_pytorch(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
        with undiverted():
            result = own_forward(module)(*args, **kwargs)
        self._tell(f"some calls of {type(module).__name__}: {why}")
        return result

    @contextmanager
    def _diverted(self) -> Iterator[None]:
        with self._lock:
            # A layer without parameters or layers of its own does too little to repay an export.
            layers = (m for m in self.module.modules() if m._parameters or m._modules or m is self.module)
            known = self._diversions
            self._diversions = {m: known.get(m) or Diversion(m, functools.partial(self._forward, m)) for m in layers}
            self._exports = {m: exports for m, exports in self._exports.items() if m in self._diversions}
            with diverted(self._diversions):
                yield

    def _reporting(self, function: Callable[..., Any], *args: Any) -> Any:
        """One warning for all that a call finds."""
        self._depth += 1
        try:
            result = function(*args)
        except Forbidden as forbidden:
            if self._depth > 1:
                raise
            raise self._refusal(str(forbidden)) from forbidden
        finally:
            self._depth -= 1
        if not self._depth and not all(self.notes.values()):
            self._warn()
        return result

    def _tell(self, note: str) -> None:
        if not self.fallback:
            raise Forbidden(note) if self._depth else self._refusal(note)
        self.notes.setdefault(note, False)
        if not self._depth:  # in a backward pass
            self._warn()

    def _refusal(self, note: str) -> Error:
        return Error(f"With fallback=False, ORTModule cannot run {type(self.module).__name__}: {printable(note)}")

    def _warn(self) -> None:
        news = [note for note, told in self.notes.items() if not told]
        self.notes.update(dict.fromkeys(news, True))
        if news and self.options.log_level <= LogLevel.WARNING:
            lines = "".join(f"\n  {printable(note)}" for note in news)
            name = type(self.module).__name__
            warnings.warn(f"ORTModule leaves these parts of {name} to run in PyTorch:{lines}", stacklevel=2)

    def _context(self, module: torch.nn.Module, call: Call) -> Context:
        path, seen = next(name for name, m in self.module.named_modules() if m is module), collections.Counter[str]()
        training = call.differentiable

        def observe(name: str, model: ir.Model) -> None:
            seen[name] += 1
            parts = (path.replace("/", "_"), name, str(seen[name]) if seen[name] > 1 else "")
            save_graph(self.options, training, "_".join(filter(None, parts)), model)

        return Context(call.device, self.options.compare, observe, self._tell)
