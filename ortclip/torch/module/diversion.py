"""Lets a module's Python code run as it is, while the layers that it calls go to ONNX Runtime."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Runner = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class _State(threading.local):
    # What `_autograd_scope` gave when this thread began to divert.
    scope: object = None


_STATE = _State()


class Diversion:
    """Stands in a module's instance for its `forward`. Its hooks, which run around that, stay in Python."""

    def __init__(self, module: torch.nn.Module, runner: Runner) -> None:
        self._module, self._runner = module, runner
        # The instance's own `forward`, if it has one.
        self.shadowed: Any = None

    @property
    def __wrapped__(self) -> Any:
        return self.shadowed or type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _STATE.scope != _autograd_scope():
            return self.__wrapped__(*args, **kwargs)
        return self._runner(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made meanwhile is a plain one."""
        return functools.partial, (self.shadowed,) if self.shadowed else (type(self._module).forward, self._module)


@contextmanager
def diverted(diversions: dict[torch.nn.Module, Diversion]) -> Iterator[None]:
    new = {module: diversion for module, diversion in diversions.items() if not is_diverted(module)}
    outer, _STATE.scope = _STATE.scope, _autograd_scope()
    for module, diversion in new.items():
        diversion.shadowed, vars(module)["forward"] = vars(module).get("forward"), diversion
    try:
        yield
    finally:
        _STATE.scope = outer
        for module, diversion in new.items():
            if vars(module).get("forward") is diversion:
                del vars(module)["forward"]
                vars(module).update({"forward": diversion.shadowed} if diversion.shadowed else {})


@contextmanager
def undiverted() -> Iterator[None]:
    outer, _STATE.scope = _STATE.scope, None
    try:
        yield
    finally:
        _STATE.scope = outer


def is_diverted(module: torch.nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Diversion)


def own_forward(module: torch.nn.Module) -> Any:
    forward = module.forward
    return forward.__wrapped__ if isinstance(forward, Diversion) else forward


def _autograd_scope() -> object:
    """Differs inside a checkpoint, whose code runs again in the backward pass, undiverted, and must do the same."""
    in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch._C._autograd._top_saved_tensors_default_hooks(True), in_a_function
