"""Sizes that a trace holds as formulas, and their values in one call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from ortclip.torch.internals import symbol_of

# Gives a formula's value.
Values = Callable[[Any], int]
_REMEMBERED = 4096


class Symbols:
    """The symbols of a trace's inputs. Dynamo passes each as an input of its own."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._places = {index: symbol_of(x) for index, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        self._value = functools.lru_cache(_REMEMBERED)(self._evaluated)

    def bound(self, inputs: Sequence[Any]) -> Values:
        return functools.partial(self._value, tuple(inputs[index] for index in self._places))

    def _evaluated(self, sizes: Sequence[int], formula: Any) -> int:
        bindings = dict(zip(self._places.values(), map(sympy.Integer, sizes), strict=True))
        return int(sympy.sympify(formula).xreplace(bindings))


def formula_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def memory_order(x: torch.Tensor) -> tuple[int, ...]:
    """A traced tensor's axes, outermost first. It goes by the example's strides, and ties the trace to none of them."""
    strides = [stride.node.hint or 0 if isinstance(stride, torch.SymInt) else stride for stride in x.stride()]
    return tuple(sorted(range(x.ndim), key=lambda axis: -strides[axis]))
