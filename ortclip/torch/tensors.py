"""Finds the tensors in a module's arguments and results, and what autograd has recorded behind them."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch

from ortclip.iterables import reachable


def autograd_nodes(results: Iterable[Any]) -> list[Any]:
    starts = (getattr(y, "grad_fn", None) for y in results)
    return reachable(filter(None, starts), lambda node: (x for x, _ in node.next_functions if x))


def function_name(node: Any) -> str | None:
    """The name of the autograd Function that a node stands for, if it is none of PyTorch's operators."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return type(node).__name__.removesuffix("Backward") if is_custom else None


def named_tensors(value: Any) -> dict[str, torch.Tensor]:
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
