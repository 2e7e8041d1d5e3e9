"""`ortclip predict` and `ortclip evaluate`."""

import sys
from typing import TYPE_CHECKING

import ortclip
from ortclip.cli.output import Json, describe_scores, show, tell
from ortclip.cli.train import DataPath, Model

if TYPE_CHECKING:
    from ortclip.cli.flags import Given


def predict(model: Model, data: DataPath, *, flags: "Given") -> None:
    """Write a line of JSON for each row: its label, value, embedding or text."""
    from ortclip.cli.flags import with_given
    from ortclip.use import json_line, predictions

    options = with_given({}, flags)
    for answer in predictions(model, data, on_note=tell, **options):
        if "output" not in options:
            sys.stdout.buffer.write(json_line(answer))


def evaluate(model: Model, data: DataPath, as_json: Json = False, *, flags: "Given") -> None:
    """Measure a model on labelled data: its loss, and the task's own measures."""
    from ortclip.cli.flags import with_given

    result = ortclip.evaluate(model, data, on_note=tell, **with_given({}, flags))
    summary = f"On {result.rows:,} rows: {describe_scores(result.measures())}."
    show(result.measures() | {"rows": result.rows}, [summary], as_json=as_json)
