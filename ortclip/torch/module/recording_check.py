"""The first half of the self-check: holds Dynamo's recording to the user's own module.

Autograd's graph of the recording must reach every tensor and every autograd Function that the module's reaches.
See test_the_self_check_sees_what_dynamo_loses.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ortclip.torch import internals
from ortclip.torch.module.comparison import aside, run_aside
from ortclip.torch.module.program import Program
from ortclip.torch.tensors import autograd_nodes, function_name, named_tensors


def checked(
    program: Program, module: torch.nn.Module, call: Callable[[], Any], give_up: Callable[[str], None]
) -> Callable[..., Any]:
    """The program that is being compiled for `call`, which first runs that call in PyTorch, if it can be undone."""
    if (owners := internals.objects_assigned_to()) is None:
        return program
    pending, faults = [(module, call, owners)], list[str]()

    def run(*inputs: Any) -> Any:
        if pending:
            faults.extend(_lost(program, inputs, *pending.pop()))
        if faults:
            give_up(f"Dynamo's recording of it loses {faults[0]}.")
        return program(*inputs)

    return run


def _lost(
    program: Program, inputs: Sequence[Any], module: torch.nn.Module, call: Callable[[], Any], owners: Sequence[object]
) -> list[str]:
    if any(inputs[index].requires_grad for index in program.changed):
        return []  # autograd could not forget that change
    try:
        with aside(inputs), _undone(owners, [inputs[index] for index in program.changed]):
            leaves, functions = _reached(named_tensors(call()).values())
        recorded_leaves, recorded_functions = _reached(run_aside(program.recording, inputs, program.changed))
    except Exception:  # the call itself is about to raise it
        return []
    names = {id(x): repr(name) for name, x in module.named_parameters()}
    lost = [f"the gradient of {names.get(key, 'an input')}" for key in leaves - recorded_leaves]
    return lost + ["the backward pass of an autograd Function"] * (functions > recorded_functions)


def _reached(results: Iterable[Any]) -> tuple[set[int], int]:
    """The ids of the leaves, and the count of Functions. Dynamo records a reentrant checkpoint as a plain call."""
    nodes = autograd_nodes(results)
    functions = sum(function_name(node) not in (None, "CheckpointFunction") for node in nodes)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}, functions


@contextmanager
def _undone(owners: Sequence[object], tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    attributes, values = [dict(vars(owner)) for owner in owners], [x.clone() for x in tensors]
    try:
        yield
    finally:
        for owner, before in zip(owners, attributes, strict=True):
            vars(owner).update(before)
            for name in vars(owner).keys() - before.keys():
                del vars(owner)[name]
        for x, value in zip(tensors, values, strict=True):
            x.detach().copy_(value)
