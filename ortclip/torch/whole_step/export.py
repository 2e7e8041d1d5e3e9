"""Has torch.export trace a module, and lowers its graph."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from ortclip.errors import Error, first_line, listing
from ortclip.torch.internals import composite_kernels
from ortclip.torch.module.composites import SIZING_KERNELS
from ortclip.torch.module.lowering import Lowered, lower, tracing
from ortclip.torch.module.replay import Replay
from ortclip.torch.operators.exact import REWRITES
from ortclip.torch.tensors import named_tensors
from ortclip.torch.whole_step import refusals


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
    arguments, results = named_tensors(_by_name(module, args) | kwargs), dict[str, torch.Tensor]()
    parameters, assigned = dict(module.named_parameters()), dict[str, Any]()

    def forward(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        stand_ins = dict(zip(map(id, arguments.values()), tensors, strict=True))
        own_args, own_kwargs = copy.deepcopy((args, kwargs), stand_ins)
        before = refusals.state_of(module)
        with refusals.Watching({id(x): module.get_parameter(name) for name, x in parameters.items()}):
            results.update(named_tensors(module(*own_args, **own_kwargs)))
        assigned.update(
            {name: before[name] for name, x in refusals.state_of(module).items() if _differs(before, name, x)}
        )
        refusals.refuse_custom_gradients(results.values())
        return tuple(results.values())

    refusals.refuse_hooks(module)
    with refusals.refusing_python_state(module):
        program = _traced(_Flat(module, forward), arguments.values())
    lowered, tensors = _lowered(program, module, list(arguments.values()))
    inputs = lowered.module.graph.find_nodes(op="placeholder")
    read = {name: x for (name, x), node in zip(tensors.items(), inputs, strict=False) if node.users}
    refusals.refuse_stale_constants(read, (x for x in parameters.values() if x.requires_grad))
    if carried := [name for name, old in assigned.items() if name in read or type(old) in (int, float)]:
        raise Error(f"It assigns to {listing(carried)}, and a step carries no such state. Use ORTModule.")
    return Exported(lowered, tensors, list(arguments), list(results))


def _differs(before: Mapping[str, Any], name: str, x: Any) -> bool:
    old = before.get(name, x)
    return old is not x and not (type(x) in (int, float) and type(old) is type(x) and old == x)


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
    sizes = tuple((Dim.AUTO,) * x.ndim for x in tensors)
    try:
        with tracing(), composite_kernels(SIZING_KERNELS):
            return torch.export.export(flat, tensors, dynamic_shapes=(sizes,) if sizes else None, strict=False)
    except Error:
        raise
    except Exception as error:  # the module's own code ran, and may raise anything
        if "DataDependent" in type(error).__name__:
            raise Error("Its Python code depends on the values in a tensor. Use torch.where.") from error
        raise Error(f"torch.export fails. {type(error).__name__}: {first_line(error)}") from error


class _Flat(torch.nn.Module):
    """Takes and returns only tensors. torch.export knows neither dataclasses nor transformers' caches."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.module, self.forward = module, function
