"""ORTModule: a wrapper that is its module in every way, but for where forward and backward run."""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Self

import torch

from ortclip.errors import Error
from ortclip.torch.module.debug import DebugOptions
from ortclip.torch.module.engine import Engine, is_in_our_compile

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
# Decoding changes a cache in every layer, so each would be exported to no gain.
_IN_PYTORCH = ("generate",)
_OF_CONTAINERS = ("__getitem__", "__setitem__", "__delitem__", "__len__", "__iter__", "__contains__")
_uncompiled_call = torch.compiler.disable(Engine.call)  # type: ignore[no-untyped-call]


def _delegated(name: str, kind: type = torch.nn.Module) -> Callable[..., Any]:
    """For a method that `__getattr__` is not asked for."""

    @functools.wraps(getattr(kind, name))
    def method(self: "ORTModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return method


class ORTModule(torch.nn.Module):
    """Runs a module's forward and backward passes in ONNX Runtime, on the module's own parameters.

    What no graph can hold runs in PyTorch, with one warning. Without `fallback`, it raises `ortclip.Error`.
    """

    _engine: Engine

    def __new__(cls, module: Any = None, *args: Any, **kwargs: Any) -> Self:
        mirrored = cls is ORTModule and isinstance(module, torch.nn.Module)
        kind: Any = type(module)
        instance: Self = super().__new__(_mirror(kind) if mirrored else cls)
        return instance

    def __init__(
        self, module: torch.nn.Module, debug_options: DebugOptions | None = None, *, fallback: bool = True
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise Error(f"ORTModule wraps a torch.nn.Module, not a {type(module).__name__}.")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise Error("Wrap the other way round: DistributedDataParallel(ORTModule(module)).")
        super().__init__()
        module = module.module if isinstance(module, ORTModule) else module
        # With the registries shared, every parameter and layer has its original name, at any depth of nesting.
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self)["_engine"] = Engine(module, DebugOptions() if debug_options is None else debug_options, fallback)
        del vars(self)["training"]

    @property
    def module(self) -> torch.nn.Module:
        """The original, which still runs in PyTorch."""
        return self._engine.module

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """So isinstance holds for the module's class too, by which transformers decides how to save it."""
        return type(self.module) if "_engine" in vars(self) else type(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._engine.call(args, kwargs)
        if torch.compiler.is_exporting() or is_in_our_compile():  # an exporter or an outer ORTModule is tracing us
            return self._engine.module(*args, **kwargs)
        return _uncompiled_call(self._engine, args, kwargs)

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def eval(self) -> Self:
        self.module.eval()
        return self

    apply, _apply = _delegated("apply"), _delegated("_apply")
    state_dict, load_state_dict = _delegated("state_dict"), _delegated("load_state_dict")
    _load_from_state_dict = _delegated("_load_from_state_dict")

    def __getattr__(self, name: str) -> Any:
        if "_engine" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.module, name)
        is_method = isinstance(value, types.MethodType) and value.__self__ is self.module
        if is_method and name not in _IN_PYTORCH and _calls_anything(value.__func__):
            return functools.wraps(value)(functools.partial(self._engine.run, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh."""
        notes = self._engine.notes
        return functools.partial(ORTModule, fallback=notes.fallback), (self.module, notes.options)

    def __repr__(self) -> str:
        return f"ORTModule({self.module!r})"

    def _is_own(self, name: str) -> bool:
        return "_engine" not in vars(self) or name in vars(self) or hasattr(type(self), name)


@functools.cache
def _mirror(kind: Any) -> type[Any]:
    """A subclass with the module's signature, from which training libraries work out what to pass it."""

    def forward(self: ORTModule, *args: Any, **kwargs: Any) -> Any:
        return ORTModule.forward(self, *args, **kwargs)

    if inspect.isfunction(original := inspect.getattr_static(kind, "forward")):
        forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    overridden = {
        name: _delegated(name, kind)
        for name, inherited in vars(torch.nn.Module).items()
        if inspect.isfunction(inherited) and not name.startswith("_")
        if name not in vars(ORTModule) and inspect.getattr_static(kind, name) is not inherited
    }
    overridden |= {name: _delegated(name, kind) for name in _OF_CONTAINERS if hasattr(kind, name)}
    return type("ORTModule", (ORTModule,), {**overridden, "forward": forward, "__module__": __name__})


@functools.lru_cache(1024)
def _calls_anything(function: Any) -> bool:
    """Lightning calls dozens of empty methods in each step, and diverting the layers for those would be wasted."""
    return not inspect.isfunction(function) or any("CALL" in step.opname for step in dis.get_instructions(function))
