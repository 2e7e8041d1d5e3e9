"""Results go to stdout, and progress and errors to stderr. Names from a model stay text in both."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from ortclip.errors import printable

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_MEASURES = {
    "loss": "loss {:.4g}",
    "accuracy": "accuracy {:.2%}",
    "f1": "F1 {:.3f}",
    "micro_f1": "micro F1 {:.3f}",
    "entity_f1": "entity F1 {:.3f}",
    "perplexity": "perplexity {:.4g}",
    "wer": "word error rate {:.2%}",
    "recall": "recall at 1 {:.2%}",
    "spearman": "rank correlation {:.3f}",
}


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(result: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    print(json.dumps(strict_json(result), indent=2) if as_json else printable("\n".join(lines)))


def describe_scores(scores: Mapping[str, Any]) -> str:
    return ", ".join(form.format(scores[name]) for name, form in _MEASURES.items() if scores.get(name) is not None)


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
