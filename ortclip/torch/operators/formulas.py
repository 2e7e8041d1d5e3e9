"""The register of operators that reach ONNX as formulas in simpler ones, written in PyTorch.

A formula must give the operator's gradient as well as its value, at ties and bounds too. It may return
NotImplemented, which leaves the node to the operator's translation.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])

FORMULAS: dict[Any, Callable[..., Any]] = {}


class Untranslatable(Exception):
    """The node stays in PyTorch, for this reason."""


def formula(*operators: Any, takes_operator: bool = False) -> Callable[[_F], _F]:
    """With `takes_operator`, the function's first argument is the operator that it stands for."""

    def register(function: _F) -> _F:
        FORMULAS.update({x: functools.partial(function, x) if takes_operator else function for x in operators})
        return function

    return register


def fixed(x: Tensor) -> Tensor:
    """The value, through which no gradient flows."""
    return torch.ops.aten.detach.default(x)  # type: ignore[no-any-return]


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())
