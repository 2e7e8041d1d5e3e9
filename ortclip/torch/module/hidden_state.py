"""Objects whose state changes with no assignment to show it."""

import array
import collections
import contextvars
import ctypes
import functools
import gc
import io
import pickle
import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, MappingView
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ortclip.errors import Error
from ortclip.torch.module.interception import is_traced
from ortclip.torch.module.nesting import PLAIN, Same, token

MEMOIZED: Any = type(functools.cache(len))
_BUFFERS = (bytearray, array.array, ctypes._SimpleCData, ctypes.Array)
_NEVER_OPAQUE: Any = (
    dict,
    list,
    tuple,
    *PLAIN,
    torch.nn.Module,
    torch.Tensor,
    np.generic,
    *weakref.ProxyTypes,
    io.IOBase,
)


class Sealed:
    """A graph may read such an object, and must not change it."""

    def __init__(self, read: Callable[[], Hashable], write: Callable[[Any], object]) -> None:
        self.read, self.write, self.state = read, write, read()

    @classmethod
    def of(cls, x: Any) -> "Sealed | None":
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return cls(lambda: (x.dtype, x.shape, x.tobytes()), lambda s: np.copyto(x, np.ndarray(s[1], s[0], s[2])))
        if isinstance(x, set):
            return cls(lambda: frozenset(x), lambda s: (x.clear(), x.update(s)))  # type: ignore[func-returns-value]
        if isinstance(x, _BUFFERS):
            return cls(lambda: bytes(x), functools.partial(_restore_bytes, x))
        if isinstance(x, collections.deque):
            return cls(lambda: tuple(map(Same, x)), lambda s: (x.clear(), x.extend(y.value for y in s)))  # type: ignore[func-returns-value]
        if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
            return cls(x.getstate, x.setstate)
        if isinstance(x, np.random.Generator):
            return cls(
                lambda: pickle.dumps(x.bit_generator.state),
                lambda s: setattr(x.bit_generator, "state", pickle.loads(s)),
            )
        if isinstance(x, np.random.RandomState):
            return cls(lambda: pickle.dumps(x.get_state()), lambda s: x.set_state(pickle.loads(s)))
        if isinstance(x, contextvars.ContextVar):
            return cls(functools.partial(_value_of, x), lambda s: x.set(s[1]))
        return None


def _restore_bytes(x: Any, old: bytes) -> None:
    if isinstance(x, array.array):
        x[:] = array.array(x.typecode, old)
    elif isinstance(x, bytearray):
        x[:] = old
    else:
        ctypes.memmove(ctypes.addressof(x), old, len(old))


def _value_of(variable: contextvars.ContextVar[Any]) -> tuple[Any, Any]:
    return token(value := variable.get(None)), value


def seen_through(x: Any) -> Any:
    """What a weak reference or a view of a dict stands for. None for any other object."""
    if isinstance(x, weakref.ref):
        return x()
    if isinstance(x, types.MappingProxyType | MappingView):
        return next((inner for inner in gc.get_referents(x) if isinstance(inner, dict)), None)
    return None


def has_kept_a_stand_in(memoized: Any) -> bool:
    """Whether a function's cache holds a tensor that has no meaning outside the trace."""
    return any(map(is_traced, tree_leaves(gc.get_referents(memoized))))


def is_opaque(x: Any) -> bool:
    """An iterator, or a table such as a DataFrame. Neither can be compared with its earlier self, or be put back."""
    if isinstance(x, np.ndarray):
        return bool(x.dtype.hasobject)
    return not isinstance(x, _NEVER_OPAQUE) and (hasattr(type(x), "__array__") or isinstance(x, Iterator))


class Untouchable:
    """Stands in for an opaque object, which does no harm while the code leaves it alone."""

    def __init__(self, name: str, x: Any) -> None:
        self._reason = f"Its forward pass uses the {type(x).__name__} {name!r}, whose changes cannot be seen."

    def _refuse(self, *_: Any) -> NoReturn:
        raise Error(self._reason)

    __getattr__ = __getitem__ = __iter__ = __next__ = __len__ = __array__ = _refuse
