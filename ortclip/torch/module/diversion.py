"""Lets a module's Python code run as it is, while the layers that it calls go to ONNX Runtime.

Dynamo cannot do this job. Given Lightning's `training_step`, it would break at each `self.log`, and compile again as a
list of losses grows: see test_lightning_gives_pytorchs_losses.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ortclip.torch import internals

Runner = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _Diversion:
    """Stands in a module's instance for its `forward`. Its hooks, which run around that, stay in Python."""

    def __init__(self, module: torch.nn.Module, runner: Runner) -> None:
        self._module, self._runner, self._scope = module, runner, _scope()
        self._shadowed, self.__wrapped__ = vars(module).get("forward"), module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _scope() != self._scope:
            return self.__wrapped__(*args, **kwargs)
        return self._runner(self._module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made meanwhile is a plain one."""
        return functools.partial, (self._shadowed,) if self._shadowed else (type(self._module).forward, self._module)

    def install(self) -> None:
        vars(self._module)["forward"] = self

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            vars(self._module).update({"forward": self._shadowed} if self._shadowed else {})


@contextmanager
def diverted(modules: Iterable[torch.nn.Module], runner: Runner) -> Iterator[None]:
    new = [_Diversion(module, runner) for module in modules if not isinstance(module.forward, _Diversion)]
    for diversion in new:
        diversion.install()
    try:
        yield
    finally:
        for diversion in new:
            diversion.remove()


@contextmanager
def undiverted(module: torch.nn.Module) -> Iterator[None]:
    """Dynamo is to see the module as its user wrote it."""
    found = [layer.forward for layer in module.modules() if isinstance(layer.forward, _Diversion)]
    for diversion in found:
        diversion.remove()
    try:
        yield
    finally:
        for diversion in found:
            diversion.install()


def _scope() -> object:
    """Differs inside a checkpoint, whose code runs again in the backward pass, undiverted, and must do the same."""
    return threading.get_ident(), internals.saved_tensors_hooks_in_force(), internals.in_autograd_function()
