"""Choosing names by pattern."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ortclip.errors import Error, suggestion


def matching(option: str, patterns: Iterable[str], names: Collection[str], noun: str = "parameter") -> set[str]:
    """The names that any pattern matches. A pattern that matches none is almost surely a typo, so it is refused."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise Error(f"{option}: {pattern!r} matches no {noun}. {suggestion(pattern, names)}")
        found |= matches
    return found
