"""Guards against the few changes that Dynamo's own miss, and after which it would run a stale graph.

Each has its case in tests/torch/test_hidden_state.py.
"""

import math
from collections import OrderedDict
from typing import Any

from ortclip.torch import internals

_PLAIN = (int, float, str)


def add_missing_guards() -> None:
    internals.guard_sources(_fingerprint)
    internals.guard_state(lambda: list(map(tuple, internals.GLOBAL_HOOKS)))


def _fingerprint(x: Any) -> object:
    """The sign of a zero, the order of an OrderedDict, and the attributes of an instance of a subclass of dict."""
    if type(x) is float and x == 0:
        return math.copysign(1, x)
    if isinstance(x, dict) and type(x) is not dict and (x or type(x) is not OrderedDict):
        attributes = getattr(x, "__dict__", {}).items()
        return list(map(str, x)), [(name, value if isinstance(value, _PLAIN) else None) for name, value in attributes]
    return None
