"""Guards against the few changes that Dynamo's own miss, and after which it would run a stale graph.

Each has its case in tests/torch/test_hidden_state.py.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ortclip.torch import internals

_PLAIN = (int, float, str)


def add_missing_guards() -> None:
    traced, hooks = internals.traced_code(), _global_hooks()
    classes, methods = set[type](), dict[tuple[type, str], object]()

    def check_for(x: Any) -> Callable[[Any], bool] | None:
        for kind in set(type(x).__mro__) - classes:
            classes.add(kind)
            methods.update(_traced_methods(kind, traced))
        seen = _fingerprint(x)
        return None if seen is None else lambda x: _fingerprint(x) == seen

    def holds() -> bool:
        return _global_hooks() == hooks and all(getattr(*place, None) is old for place, old in methods.items())

    internals.guard_sources(check_for)
    internals.guard_state(holds)


def _global_hooks() -> object:
    return list(map(tuple, internals.GLOBAL_HOOKS))


def _traced_methods(kind: type, traced: set[object]) -> dict[tuple[type, str], object]:
    """Dynamo takes it that nobody replaces a method in its class."""
    own = (item for base in kind.__mro__ for item in vars(base).items())
    names = [name for name, x in own if isinstance(x, FunctionType) and x.__code__ in traced]
    return {(kind, name): x for name in names if isinstance(x := getattr(kind, name), FunctionType)}


def _fingerprint(x: Any) -> object:
    """The sign of a zero, the order of an OrderedDict, and the attributes of an instance of a subclass of dict."""
    if type(x) is float and x == 0:
        return math.copysign(1, x)
    if isinstance(x, dict) and type(x) is not dict and (x or type(x) is not OrderedDict):
        attributes = getattr(x, "__dict__", {}).items()
        return list(map(str, x)), [(name, value if isinstance(value, _PLAIN) else None) for name, value in attributes]
    return None
