"""Has torch.export trace a module, and refuses what that would lose without a word."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from ortclip.errors import Error, first_line
from ortclip.iterables import reachable
from ortclip.torch.internals import composite_kernels
from ortclip.torch.module.composites import SIZING_KERNELS
from ortclip.torch.module.gradient_stops import refuse
from ortclip.torch.module.lowering import Lowered, lower, tracing
from ortclip.torch.module.replay import REFUSED, Replay
from ortclip.torch.operators.exact import REWRITES


@dataclass(frozen=True)
class Exported:
    """The graph's inputs are the module's `tensors`, then the arguments."""

    lowered: Lowered
    tensors: dict[str, torch.Tensor]
    arguments: list[str]
    results: list[str]


def export(module: torch.nn.Module, example: Any) -> Exported:
    args = () if isinstance(example, Mapping) else example if isinstance(example, tuple | list) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    arguments, results = _named_tensors(_by_name(module, args) | kwargs), dict[str, torch.Tensor]()

    def forward(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        stand_ins = dict(zip(map(id, arguments.values()), tensors, strict=True))
        own_args, own_kwargs = copy.deepcopy((args, kwargs), stand_ins)
        with _Refusals():
            results.update(_named_tensors(module(*own_args, **own_kwargs)))
        _refuse_custom_gradients(results.values())
        return tuple(results.values())

    program = _traced(_Flat(module, forward), arguments.values())
    return Exported(*_lowered(program, module, list(arguments.values())), list(arguments), list(results))


def _by_name(module: torch.nn.Module, args: Sequence[Any]) -> dict[str, Any]:
    formal = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in formal if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[index] if index < len(names) else f"input_{index}": x for index, x in enumerate(args)}


def _lowered(
    program: torch.export.ExportedProgram, module: torch.nn.Module, arguments: Sequence[torch.Tensor]
) -> tuple[Lowered, dict[str, torch.Tensor]]:
    """torch.export has an input for each name of a tied parameter. Here it has one, under its first name."""
    own = dict((*module.named_parameters("module", True, False), *module.named_buffers("module", True, False)))
    held: dict[str, Any] = program.constants | own
    first_names = {id(x): name for name, x in reversed(held.items())}
    names = [first_names[id(held[spec.target])] for spec in program.graph_signature.input_specs if spec.target]
    tensors = {name: held[name] for name in names}
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    pairs = [(fakes[names.index(name)], x) for name, x in tensors.items()]
    pairs += zip(fakes[len(names) :], arguments, strict=True)

    def function(*inputs: torch.Tensor) -> Any:
        by_name = dict(zip(tensors, inputs, strict=False))
        return Replay(program.graph_module).run(*map(by_name.get, names), *inputs[len(tensors) :])

    lowered = lower(function, [_like(fake, real, fakes[-1].fake_mode) for fake, real in pairs], REWRITES)
    return lowered, {name.removeprefix("module."): x for name, x in tensors.items()}


def _like(fake: Any, real: torch.Tensor, mode: Any) -> torch.Tensor:
    with mode:
        return torch.empty(fake.shape, dtype=fake.dtype, device=fake.device, requires_grad=real.requires_grad)


def _traced(flat: torch.nn.Module, arguments: Iterable[torch.Tensor]) -> torch.export.ExportedProgram:
    tensors = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in arguments)
    sizes, generators = tuple((Dim.AUTO,) * x.ndim for x in tensors), _python_generators()
    try:
        with tracing(), composite_kernels(SIZING_KERNELS):
            program = torch.export.export(flat, tensors, dynamic_shapes=(sizes,) if sizes else None, strict=False)
    except Error:
        raise
    except Exception as error:  # the module's own code ran, and may raise anything
        if "DataDependent" in type(error).__name__:
            raise Error("Its Python code depends on the values in a tensor. Use torch.where.") from error
        raise Error(f"torch.export fails. {type(error).__name__}: {first_line(error)}") from error
    if _python_generators() != generators:
        refuse("draws from Python's or NumPy's random numbers")
    return program


def _python_generators() -> object:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


class _Flat(torch.nn.Module):
    """Takes and returns only tensors. torch.export knows neither dataclasses nor transformers' caches."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.module, self.forward = module, function


class _Refusals(torch.overrides.TorchFunctionMode):
    """Refuses what would alter gradients, and reads `.data`, which torch.export cannot follow, as `detach`."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in REFUSED:
            refuse(REFUSED[name])
        if name in ("__get__", "__set__") and getattr(func.__self__, "__name__", "") == "data":
            return args[0].detach() if name == "__get__" else refuse("assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))


def _refuse_custom_gradients(results: Iterable[torch.Tensor]) -> None:
    """torch.export keeps only the forward pass of an autograd Function, and drops backward hooks."""
    for node in reachable((y.grad_fn for y in results), lambda x: [y for y, _ in x.next_functions] if x else ()):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            name = type(node).__name__.removesuffix("Backward")
            raise Error(f"It calls the autograd.Function {name!r}, which needs Python. Use ORTModule.")


def _named_tensors(value: Any) -> dict[str, torch.Tensor]:
    """Each distinct tensor in containers and objects, by the path to it."""
    found, seen = {}, {}

    def visit(x: Any, path: str) -> None:
        if id(x) in seen or callable(x) or isinstance(x, ModuleType):
            return
        seen[id(x)] = x
        if isinstance(x, torch.Tensor):
            found[path] = x
            return
        for key, part in _parts(x):
            visit(part, f"{path}.{key}" if path else str(key))

    visit(value, "")
    return found


def _parts(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, Mapping):
        return x.items()
    if isinstance(x, tuple | list):
        return enumerate(x)
    names = [field.name for field in fields(x)] if is_dataclass(x) else getattr(x, "__dict__", ())
    return [(name, getattr(x, name)) for name in names]
