"""The one exception that users see, and helpers that keep its messages short and safe to print."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """A problem that the user can mend. The message names the file, node or input, and the remedy."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted, which also escapes any control characters in them."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {listing(known, most=12)}."


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a model cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:500] if lines else type(error).__name__
