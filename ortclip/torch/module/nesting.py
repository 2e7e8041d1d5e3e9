"""Separates nested arguments and results into their tensors and a hashable plan of all the rest."""

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortclip.errors import Error, first_line

# A function that rebuilds one level, followed by its arguments.
Plan = tuple[Any, ...]

PLAIN = (types.NoneType, int, float, complex, str, bytes, enum.Enum, range, torch.dtype, torch.device)
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, torch.nn.Module)
_WHOLE, _BUILT_IN = PLAIN + _OPAQUE, (dict, tuple, list)
_NUMBER_OF: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_DEEPEST = 40


class Same:
    """Equal to whatever wraps the very same object. It keeps that alive, so that no other can take its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def token(value: Any) -> Any:
    """Tells apart what Python's equality does not (1, 1.0 and True; 0.0 and -0.0), and makes NaN equal to itself."""
    kind: Any = type(value)
    if not issubclass(kind, PLAIN):
        return Same(value)
    return kind, str(value) if issubclass(kind, float | complex) and (not value or value != value) else value


class Tensors:
    """Numbers distinct tensors in the order in which they are met, and names them after where that was."""

    def __init__(self, known: Sequence[torch.Tensor] = ()) -> None:
        self.found = list(known)
        self.names: dict[int, str] = {}
        self._numbers = dict(zip(map(id, known), range(len(known)), strict=True))

    def number(self, tensor: torch.Tensor, name: str) -> int:
        number = self._numbers.setdefault(id(tensor), len(self.found))
        if number == len(self.found):
            self.found.append(tensor)
            self.names[number] = name
        return number

    def plan(self, value: Any, name: str = "", depth: int = 0) -> Plan:
        if isinstance(value, torch.Tensor):
            return _tensor, self.number(value, name)
        kind = type(value)
        if kind in _NUMBER_OF:  # the trace then holds for this size alone
            return plan_of_constant(_NUMBER_OF[kind](value))
        if kind not in _BUILT_IN and isinstance(value, _WHOLE):
            return plan_of_constant(value)
        if depth > _DEEPEST:
            raise Error(f"{name[:60]!r} contains itself or is nested too deeply. Use tensors, lists and dicts.")

        def inner(key: object, item: Any) -> Plan:
            return self.plan(item, ".".join(filter(None, (name, str(key)))), depth + 1)

        if kind in (tuple, list):
            return _sequence, kind, tuple(inner(index, item) for index, item in enumerate(value))
        if kind is dict:
            return _dictionary, tuple((inner("", key), inner(key, item)) for key, item in value.items())
        # Any other object comes apart as it would for copy.deepcopy.
        try:
            reduced = value.__reduce_ex__(4)
        except Exception as error:  # whatever the object raises
            raise Error(
                f"{name!r} is a {kind.__name__}, which cannot be taken apart ({first_line(error)}). "
                "Use tensors, numbers, strings, and lists, dicts or dataclasses of them."
            ) from error
        if isinstance(reduced, str):
            return _constant, Same(value)
        create, arguments, state, elements, entries = (*reduced, None, None, None)[:5]
        parts = (dict(entries or ()), state, list(elements or ()), arguments)  # keys make the best names
        return _object, create, *(inner("", part) for part in parts)


def plan_of_constant(value: Any) -> Plan:
    return _constant, token(value)


def rebuild(plan: Plan, tensors: Sequence[torch.Tensor]) -> Any:
    return plan[0](tensors, *plan[1:])


def _tensor(tensors: Sequence[torch.Tensor], number: int) -> torch.Tensor:
    return tensors[number]


def _constant(tensors: Sequence[torch.Tensor], of: Any) -> Any:
    if isinstance(of, Same):
        return of.value
    kind, value = of
    return kind(value) if issubclass(kind, float | complex) and isinstance(value, str) else value


def _sequence(tensors: Sequence[torch.Tensor], kind: Callable[..., Any], items: Sequence[Plan]) -> Any:
    return kind(rebuild(item, tensors) for item in items)


def _dictionary(tensors: Sequence[torch.Tensor], entries: Sequence[tuple[Plan, Plan]]) -> dict[Any, Any]:
    return {rebuild(key, tensors): rebuild(item, tensors) for key, item in entries}


def _object(tensors: Sequence[torch.Tensor], create: Callable[..., Any], *parts: Plan) -> Any:
    entries, state, elements, arguments = (rebuild(part, tensors) for part in parts)
    value = create(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for key, item in {**(attributes or {}), **slots}.items():
            object.__setattr__(value, key, item)
    for element in elements:
        value.append(element)
    for key, item in entries.items():
        value[key] = item
    return value
