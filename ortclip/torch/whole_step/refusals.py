"""Refuses a module of which torch.export would lose a part without a word."""

import functools
import gc
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ortclip.errors import Error, listing
from ortclip.torch import internals
from ortclip.torch.module.gradient_stops import refuse
from ortclip.torch.module.replay import REFUSED
from ortclip.torch.tensors import autograd_nodes, function_name

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CACHED: Any = type(functools.cache(abs))


class Watching(torch.overrides.TorchFunctionMode):
    """Refuses what would alter gradients, and reads `.data`, which torch.export cannot follow, as `detach`.

    It swaps in the `stand_ins`, by id, since a parameter that comes from a list or a closure would become a constant.
    """

    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.pytree.tree_map(lambda x: self._stand_ins.get(id(x), x), (args, kwargs or {}))
        if (name := getattr(func, "__name__", "")) in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        if name == "data":
            return args[0].detach()
        if name == "data=":
            refuse("assigns to a tensor's .data")
        if name in ("requires_grad_", "requires_grad=") and self._changes_a_parameter(*args, **kwargs):
            refuse("freezes or unfreezes a parameter")
        if name in REFUSED:
            refuse(REFUSED[name])
        return func(*args, **kwargs)

    def _changes_a_parameter(self, x: torch.Tensor, requires_grad: bool = True) -> bool:
        return x.requires_grad != requires_grad and id(x) in map(id, self._stand_ins.values())


def refuse_hooks(module: torch.nn.Module) -> None:
    owners = (*module.named_parameters(), *module.named_modules())
    if hooked := [name or type(module).__name__ for name, x in owners if internals.has_backward_hooks(x)]:
        raise Error(f"A backward hook on {listing(hooked)} needs Python. Remove it, or use ORTModule.")


def refuse_custom_gradients(results: Iterable[torch.Tensor]) -> None:
    """torch.export keeps only the forward pass of an autograd Function."""
    if name := next(filter(None, map(function_name, autograd_nodes(results))), None):
        raise Error(f"It calls the autograd.Function {name!r}, which needs Python. Use ORTModule.")


def refuse_stale_constants(tensors: Mapping[str, torch.Tensor], trained: Iterable[torch.Tensor]) -> None:
    """Such as `weight.detach().T`, kept from earlier. In PyTorch it follows the weight."""
    owners = {x.untyped_storage(): x for x in trained}
    for name, x in tensors.items():
        if not isinstance(x, torch.nn.Parameter) and x.untyped_storage() in owners:
            refuse(f"reads {name!r}, a constant that shares its memory with a parameter")


def state_of(module: torch.nn.Module) -> dict[str, Any]:
    """All attributes and buffers, at any depth."""
    layers = module.named_modules()
    attributes = {f"{path}.{name}".lstrip("."): x for path, layer in layers for name, x in vars(layer).items()}
    return attributes | dict(module.named_buffers())


@contextmanager
def refusing_python_state(module: torch.nn.Module) -> Iterator[None]:
    """A step would keep the first random number for ever, and a function's cache would keep the trace's fake tensor."""
    generators = [x for x in state_of(module).values() if isinstance(x, _GENERATORS)]
    states = pickle.dumps((random.getstate(), np.random.get_state(), generators))
    misses = {x: x.cache_info().misses for x in gc.get_objects() if type(x) is _CACHED}
    try:
        yield
    finally:
        spoilt = [x for x, before in misses.items() if x.cache_info().misses > before and _holds_fakes(x)]
        for function in spoilt:
            function.cache_clear()
    if spoilt:
        refuse("makes a tensor inside functools.cache. Call the module once first")
    if pickle.dumps((random.getstate(), np.random.get_state(), generators)) != states:
        refuse("draws from Python's or NumPy's random numbers")


def _holds_fakes(cached: Any) -> bool:
    held = internals.pytree.tree_leaves(gc.get_referents(cached))
    return any(isinstance(x, torch.Tensor) and internals.is_fake(x) for x in held)
