"""`ortclip.predict` and `ortclip.evaluate`: a model on data, without training. The command line calls them too."""

import functools
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ortclip.data.epochs import Arrays, Batching, Data, open_data
from ortclip.data.examples import DECODER_INPUT, ModelSpec
from ortclip.data.kinds import naming, needs_reading
from ortclip.data.model_files import ModelFiles, beside, find_model
from ortclip.data.options import DataOptions, data_extra
from ortclip.errors import Error
from ortclip.files import LOG, Claim, PathLike, staged
from ortclip.fit.evaluation import Evaluation, Inference
from ortclip.fit.job import Job
from ortclip.fit.model_spec import spec_of_model
from ortclip.fit.run_options import RunOptions
from ortclip.fit.trainer import RuntimeOptions
from ortclip.format.signature import METADATA_KEY
from ortclip.frontends.encoder_decoder import load_whole
from ortclip.frontends.feeding import Feeding
from ortclip.graph.io import ModelLike, files_of
from ortclip.losses import Loss
from ortclip.options import Options, declared, option, refuse_unknown, taken
from ortclip.runtime.ranks import Ranks
from ortclip.serving.batches import in_order
from ortclip.serving.decoding import transcriber
from ortclip.serving.served import served_parts
from ortclip.transforms.settings import Settings

_inform = functools.partial(logging.getLogger("ortclip").info, "%s")


@dataclass
class PredictOptions(Options):
    output: PathLike | None = option(None, "A file of JSON Lines. Default: standard output.", section="Run", path=True)
    max_new_tokens: int | None = option(None, "Of a generated text. Default: the model's own, or 256.", least=1)


# The classes that declare each command's options, and which of theirs it takes.
_SHARED: dict[type, tuple[str, ...]] = {
    RunOptions: ("model_file", "batch_size", "arrays"),
    DataOptions: tuple(declared(DataOptions)),
    RuntimeOptions: ("provider", "device_id", "threads"),
}
PREDICT_OPTIONS = {PredictOptions: tuple(declared(PredictOptions)), **_SHARED}
EVALUATE_OPTIONS = {**_SHARED, Settings: ("loss",)}


def evaluate(model: ModelLike, data: Data, *, on_note: Callable[[str], object] = _inform, **options: Any) -> Evaluation:
    """The loss and the task's own measures of a model, by path, folder or hub name, as a run's validation has them."""
    refuse_unknown("evaluate", options, [name for names in EVALUATE_OPTIONS.values() for name in names])
    plan, reading, runtime = (kind(**taken(options, kind)) for kind in _SHARED)
    job = Job(data, plan, reading, runtime, purpose="evaluate")
    source, settings = job.source_for(_found(model, plan), options)
    if source.added:
        warnings.warn("The model has no head for these labels, so it is measured with an untrained one.", stacklevel=2)
    task = job.reader and job.reader.task
    inference = Inference(source.model, settings, runtime.session, {}, classes=task.classes if task else ())
    for note in (*job.notes, *job.settle_padding(inference.inputs, lambda: inference)):
        on_note(note)
    rows = open_data(job.data, Batching(inference.inputs, plan.arrays, Ranks(), plan.batch_size, 0, shuffle=False))
    return inference.evaluate(filter(None, rows.epoch(0)), Ranks(), transcriber(job.reader))


def predict(model: ModelLike, data: Data, **options: Any) -> list[dict[str, Any]]:
    """An answer for each row, in order: `label` and `score`, `value`, `embedding` or `text`."""
    return list(predictions(model, data, **options))


def predictions(
    model: ModelLike, data: Data, *, on_note: Callable[[str], object] = _inform, **options: Any
) -> Iterator[dict[str, Any]]:
    """`predict`, row by row. The file `output` moves into place after the last."""
    refuse_unknown("predict", options, [name for names in PREDICT_OPTIONS.values() for name in names])
    own, plan, reading, runtime = (kind(**taken(options, kind)) for kind in PREDICT_OPTIONS)
    with data_extra():
        from ortclip.data.reader import Reader
        from ortclip.serving.answers import answering
    whole = load_whole(model := _found(model, plan))
    if METADATA_KEY in whole.metadata_props:
        raise Error("The model is a training step. Predict with the model that `ortclip export` makes of it.")
    spec = spec_of_model(whole, beside(model) if isinstance(model, Path) else ModelFiles(), Loss())
    reader = Reader(spec, reading, plan.arrays, "predict")
    examples = reader.read(data) if needs_reading(data, reading) else _arrays(data, spec, plan)
    for note in examples.notes:
        on_note(note)
    with ExitStack() as stack:
        reads = *files_of(whole), *examples.files
        path = own.output and stack.enter_context(staged(own.output, *reads, claim=Claim(LOG)))
        file = path and stack.enter_context(path.open("wb"))
        parts = served_parts(model, whole, functools.partial(runtime.session, as_is=True), spec.beside)
        size = 1 if any(part.mixes_rows for part in parts) else plan.batch_size or examples.batch_size
        rows = (examples.inputs(np.array([row])) for row in range(len(examples)))
        fed = (row | {name: row[key] for name, key in plan.arrays.items() if key in row} for row in rows)
        for answer in in_order(fed, answering(parts, reader, own.max_new_tokens), spec.inputs, size):
            if file:
                file.write(json_line(answer))
            yield answer


def json_line(answer: dict[str, Any]) -> bytes:
    """Letters stay readable. Whatever could drive a terminal, or end a line, is escaped."""
    line = msgspec.json.encode(answer).decode()
    characters = line if line.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)
    return f"{characters}\n".encode()


def _arrays(data: Any, spec: ModelSpec, plan: RunOptions) -> Arrays:
    """Generating makes a decoder's mask and positions."""
    made = {"attention_mask", "position_ids"} & spec.inputs.keys() if spec.is_decoder else ()
    inputs = {name: wanted for name, wanted in spec.inputs.items() if name != DECODER_INPUT}
    inputs |= {name: replace(inputs[name], feeding=Feeding(default="ones")) for name in made}
    with naming(data):
        return Arrays(data, Batching(inputs, plan.arrays, Ranks(), None, 0, shuffle=False))


def _found(model: ModelLike, plan: RunOptions) -> ModelLike:
    return find_model(model, plan.model_file) if isinstance(model, str | os.PathLike) else model
