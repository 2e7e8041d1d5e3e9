"""Operators that exist only while a module is traced, and stand for what the tracer would lose or take apart."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ortclip.torch.internals import pytree

aten = torch.ops.aten

_LIBRARY = torch.library.Library("ortclip", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("stop(Tensor x) -> Tensor")  # type: ignore[no-untyped-call]
_LIBRARY.define("whole(Tensor[] tensors, SymInt[] sizes, int number) -> Tensor[]")  # type: ignore[no-untyped-call]
STOP, WHOLE = torch.ops.ortclip.stop.default, torch.ops.ortclip.whole.default


@dataclass
class _Whole:
    target: Callable[..., Any]
    # Gives results of the right sizes, from tensors without data.
    sizing: Callable[..., Any]
    arguments: Callable[[Sequence[Any], Sequence[Any]], tuple[tuple[Any, ...], dict[str, Any]]]
    result: Any = None


# Those of the trace in progress. An operator's arguments cannot hold a function, so they hold its place here.
_WHOLES: list[_Whole] = []


def as_one_node(target: Callable[..., Any], sizing: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces `target(*args, **kwargs)` without looking inside. It returns a tensor, or a tuple of them."""
    leaves, structure = pytree.tree_flatten((args, kwargs))

    def arguments(tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
        given = {torch.Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        filled = [next((next(rest) for kind, rest in given.items() if isinstance(x, kind)), x) for x in leaves]
        return pytree.tree_unflatten(filled, structure)

    _WHOLES.append(whole := _Whole(target, sizing, arguments))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if not torch.is_grad_enabled():
        tensors = [x.detach() if x.requires_grad else x for x in tensors]
    results = Attached.apply([x for x in leaves if isinstance(x, torch.SymInt)], len(_WHOLES) - 1, *tensors)  # type: ignore[no-untyped-call]
    return results[0] if isinstance(whole.result, torch.Tensor) else results


class Attached(torch.autograd.Function):
    """Makes the results require a gradient if an input does. No trace runs the backward pass."""

    @staticmethod
    def forward(ctx: Any, sizes: Sequence[Any], number: int, *tensors: torch.Tensor) -> Any:
        return tuple(WHOLE(tensors, sizes, number))


@functools.partial(torch.library.register_fake, WHOLE, lib=_LIBRARY)
def _sizes_of_whole(tensors: Sequence[torch.Tensor], sizes: Sequence[Any], number: int) -> list[torch.Tensor]:
    whole = _WHOLES[number]
    args, kwargs = whole.arguments(tensors, sizes)
    whole.result = whole.sizing(*args, **kwargs)
    return [torch.empty_like(y) for y in pytree.tree_leaves(whole.result)]


torch.library.register_fake(STOP, torch.empty_like, lib=_LIBRARY)


def forget() -> None:
    _WHOLES.clear()


def resolve(graph: fx.Graph) -> None:
    """Puts in the markers' places what they stand for. Only then does `detach` mean that a gradient stops."""
    for node in list(graph.nodes):
        if node.target is aten.detach.default:
            node.target = aten.alias.default
        elif node.target is STOP:
            node.target = aten.detach.default
        elif node.target is WHOLE:
            whole = _WHOLES[node.args[2]]
            node.target, (node.args, node.kwargs) = whole.target, whole.arguments(*node.args[:2])
            if isinstance(whole.result, torch.Tensor):
                [node.meta["val"]] = node.meta["val"]
                for user in [user for user in node.users if user.target is operator.getitem]:
                    user.replace_all_uses_with(node)
                    graph.erase_node(user)
