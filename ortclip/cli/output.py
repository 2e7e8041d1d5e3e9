"""Results go to stdout, and progress and errors to stderr. Names from a model stay text in both."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from ortclip.errors import printable

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(result: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    print(json.dumps(strict_json(result), indent=2) if as_json else printable("\n".join(lines)))


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
