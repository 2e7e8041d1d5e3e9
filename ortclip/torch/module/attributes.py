"""Learns which attributes a forward pass reads, so that a step counter or a list of losses costs no exports."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ortclip.torch.module.nesting import Same

Attribute = tuple[Same, str]


class Needed(BaseException):
    """The code has come to an attribute that was ignored, and must be traced again. No `except Exception` stops it."""


class Attributes:
    def __init__(self) -> None:
        self.ignored: set[Attribute] = set()
        self._needed: set[Attribute] = set()

    def ignore(self, attributes: Iterable[Attribute]) -> bool:
        """Until a trace comes to them. Returns whether there were any that none has come to."""
        new = set(attributes) - self._needed - self.ignored
        self.ignored |= new
        return bool(new)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.ignored:
            yield
            return
        thread = threading.get_ident()

        def read(module: torch.nn.Module, name: str) -> Any:
            if threading.get_ident() == thread:
                # PyTorch and we use the whole dict only to find the registries.
                reader = sys._getframe(1).f_globals.get("__name__", "") if name == "__dict__" else "torch"
                is_whole = reader.partition(".")[0] not in ("torch", "ortclip") or name == "__reduce_ex__"
                for key in object.__getattribute__(module, "__dict__") if is_whole else (name,):
                    self._note((Same(module), key))
            return object.__getattribute__(module, name)

        torch.nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del torch.nn.Module.__getattribute__

    def _note(self, attribute: Attribute) -> None:
        if attribute in self.ignored:
            self._needed.add(attribute)
            self.ignored.remove(attribute)
            raise Needed
