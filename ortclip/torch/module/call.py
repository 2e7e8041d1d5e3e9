"""One call of a module, taken apart so that its code can run on other tensors."""

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks

from ortclip.errors import Error
from ortclip.graph.gc_pause import without_collecting
from ortclip.torch.module.diversion import undiverted
from ortclip.torch.module.guards import Surroundings
from ortclip.torch.module.interception import functions_intercepted
from ortclip.torch.module.nesting import Plan, Tensors, rebuild

IMAGE_RANK = 4
# The tracer keeps its state in globals.
_EXPORTING = threading.RLock()


class Call:
    """Its tensors are those of the surroundings, then those of the arguments."""

    def __init__(self, function: Callable[..., Any], surroundings: Surroundings, arguments: dict[Any, Any]) -> None:
        self.function, self.surroundings, self.arguments = function, surroundings, arguments
        numbered = Tensors(surroundings.tensors)
        self.plan = numbered.plan(arguments)
        self.tensors, self.argument_names = numbered.found, numbered.names
        self.device = self.tensors[0].device if self.tensors else torch.device("cpu")
        self.differentiable = torch.is_grad_enabled()
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None

    @property
    def names(self) -> list[str]:
        return [*self.surroundings.names, *self.argument_names.values()]

    @property
    def image_sizes(self) -> tuple[torch.Size, ...]:
        return tuple(x.shape[2:] for x in self.tensors[self.surroundings.registered :] if x.ndim >= IMAGE_RANK)

    def run_on(self, tensors: Sequence[torch.Tensor]) -> tuple[Plan, Tensors]:
        """Runs the module's Python code on stand-ins, leaving no trace of that.

        The plan is of its result, of what it assigned in its surroundings, and of the arguments that it changed.
        """
        arguments = rebuild(self.plan, tensors)
        before = {key: Tensors(tensors).plan(value) for key, value in arguments.items()}
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        autocast = torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False)
        with self.surroundings.standing_in(tensors) as assigned, autocast, undiverted(), _python_generators_kept():
            result = self.function(*positional, **named)
        changed = {key: value for key, value in arguments.items() if Tensors(tensors).plan(value) != before[key]}
        for key, value in changed.items():
            if not isinstance(value, dict | list):
                raise Error(f"Its forward pass changes the argument {key!r}, a {type(value).__name__}, in place.")
        numbered = Tensors(tensors)
        numbered.plan(result)  # first, to name the tensors after their places in it
        return numbered.plan((result, assigned, changed)), numbered

    def rehearse(self) -> tuple[Plan, Tensors]:
        """Runs it on copies of the real tensors."""

        def refuse(function: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not function.__module__.startswith("torch."):
                raise Error(f"Its forward pass depends on the values in a tensor, and calls {function.__name__}.")
            return apply(*args, **kwargs)

        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in self.tensors]
        unsaved = saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        devices = [self.device] if self.device.type == "cuda" else []
        with exporting(), torch.random.fork_rng(devices), functions_intercepted(refuse), unsaved:
            return self.run_on([x.clone() if x.requires_grad else x for x in copies])


@contextlib.contextmanager
def _python_generators_kept() -> Iterator[None]:
    def states() -> Any:
        numpys: Any = np.random.get_state()
        return random.getstate(), (numpys[0], numpys[1].tolist(), *numpys[2:])

    before = states()
    try:
        yield
    finally:
        if states() != before:
            random.setstate(before[0])
            np.random.set_state(before[1])
            raise Error("Its forward pass draws from Python's or NumPy's random numbers.")


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """The tracer warns of its own affairs, and makes so many objects that collecting them would take a third of it."""
    with _EXPORTING, warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(without_collecting())
        yield
