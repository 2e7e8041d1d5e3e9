"""A lock that threads get in turn."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])


class FairLock:
    """Re-entrant. A plain lock would let a thread that steps in a loop take it again before a waiting one wakes."""

    def __init__(self) -> None:
        # Whoever is next holds the first while waiting for the second.
        self._next, self._lock = threading.RLock(), threading.RLock()
        self._holders: list[int] = []

    def __enter__(self) -> None:
        if self._holders[-1:] == [me := threading.get_ident()]:
            self._lock.acquire()
        else:
            with self._next:
                self._lock.acquire()
        self._holders.append(me)

    def __exit__(self, *_: object) -> None:
        self._holders.pop()
        self._lock.release()


def locked(method: _Method) -> _Method:
    """The method holds its object's `lock`."""

    @functools.wraps(method)
    def held(self: Any, /, *arguments: Any, **options: Any) -> Any:
        with self.lock:
            return method(self, *arguments, **options)

    return cast(_Method, held)
