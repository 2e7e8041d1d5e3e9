"""From a model and the user's data to a run that is ready to start."""

import itertools
import logging
import math
import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip import validate
from ortclip.data.epochs import Data
from ortclip.data.examples import Examples, Items, ModelSpec
from ortclip.data.kinds import is_dataset, needs_reading
from ortclip.data.model_files import ModelFiles, beside, find_model
from ortclip.data.options import DataOptions, ReadingOptions, data_extra
from ortclip.errors import Error, listing, suggestion
from ortclip.files import MODEL, Claim, as_path, check_writable
from ortclip.finetune.head import Head
from ortclip.fit import recipe
from ortclip.fit.calibration import calibrate
from ortclip.fit.loop import Observer, Run, TrainingLoop
from ortclip.fit.model_spec import CLASS_NAMES, COLUMNS, record, spec_of_model, spec_of_step
from ortclip.fit.run_plan import Plan, RunOptions
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import METADATA_KEY
from ortclip.graph.io import ModelLike, load_model
from ortclip.losses import Loss
from ortclip.optim.optimizers import Optimizer
from ortclip.transforms.pipeline import build_step, prepare, transform
from ortclip.transforms.settings import Options, parse_options
from ortclip.transforms.step import Step

if TYPE_CHECKING:
    from ortclip.data.labels import Task

_log = logging.getLogger("ortclip")
_RUNTIME_OPTIONS = ("provider", "threads", "fused", "device_id", "capture")


def train(trainer: Trainer | Step | ModelLike, data: Data, *, on_record: Observer | None = None, **options: Any) -> Run:
    """Trains on arrays, a table, a folder of images, or an iterable of batches. `on_record` gets each line of the log.

    In place of a trainer it takes a step, or a model by path, folder or hub name, with the options of `transform`.
    Ctrl-C and SIGTERM first save the checkpoint, and then do what they always do.
    """
    if not isinstance(trainer, Trainer | Step | str | os.PathLike | onnx.ModelProto | ir.Model):
        raise Error(f"trainer must be a Trainer, a step or a model, not a {type(trainer).__name__}.")
    kinds = RunOptions.__annotations__, ReadingOptions.__annotations__, _RUNTIME_OPTIONS
    known = [*itertools.chain(*kinds), *Options.__annotations__, "model_file", "lr"]
    for name in (name for name in options if name not in known):
        raise Error(f"train has no option {name!r}. {suggestion(name, known)}")
    file, rate = options.pop("model_file", None), options.pop("lr", None)
    validate.instance("model_file", file or "", str)
    run, reading, runtime = ({name: options.pop(name) for name in kind if name in options} for kind in kinds)
    if isinstance(trainer, Trainer) and runtime:
        raise Error(f"{listing(runtime)} cannot apply to a Trainer that is made already. Give them to Trainer.")
    if not (isinstance(trainer, Trainer) or run.get("output") or run.get("adapter")):
        raise Error("train needs output, the name of the tuned model, unless it is given a Trainer to keep the result.")
    job = Job(data, run, DataOptions(**reading))
    model = find_model(trainer, file) if isinstance(trainer, str | os.PathLike) else trainer
    step = job.step_for(model._step if isinstance(model, Trainer) else model, options, rate)
    notes = [*job.notes, *(step.notes if job.transformed else ())]
    for note in notes:
        _log.info("%s", note)
    trainer = model if isinstance(model, Trainer) else Trainer(step, **runtime)
    del step  # the trainer has its own copy of the state
    with TrainingLoop(trainer, job.data, job.plan, steered=on_record is not None) as loop:
        result = loop.run(on_record)
    if loop.signal is not None:
        signal.raise_signal(loop.signal)
    return replace(result, notes=tuple(notes))


class Job:
    """Reads the data for the model, and then makes the step for the data: its loss, its head and its rates."""

    def __init__(self, data: Data, options: Mapping[str, Any], reading: DataOptions) -> None:
        self.data, self.plan, self._reading = data, Plan.from_options(options), reading
        self._has_length = any(options.get(name) is not None for name in ("epochs", "steps"))
        self._reads = needs_reading(data, reading)
        # The choices that were made about the data and the run. The step has its own.
        self.notes: list[str] = []
        self.transformed = False
        self._names: dict[str, Mapping[Any, Any]] = {}
        if not self._reads and (unused := [name for name, value in vars(reading).items() if value]):
            raise Error(f"The data is arrays or batches, so {listing(unused)} cannot apply. They are for tables.")
        if self.plan.output is not None:
            check_writable(self.plan.output, claim=Claim(MODEL))

    def step_for(self, model: Step | ModelLike, options: Mapping[str, Any], lr: float | None = None) -> Step:
        """`options` are those of `transform`, and `lr` applies to a step too. A path is one that `find_model` gave."""
        settings = beside(model) if isinstance(model, Path) else ModelFiles()
        is_folder = isinstance(model, Path) and model.is_dir()
        loaded = None if isinstance(model, Step) or is_folder else load_model(model)
        if isinstance(model, Step) or (loaded is not None and METADATA_KEY in loaded.metadata_props):
            if options:
                raise Error(f"This is a step already, so {listing(options)} cannot apply. Transform the model again.")
            step = model if isinstance(model, Step) else Step.load(as_path(model))
            self.plan.hyperparameters = {} if lr is None else {"lr": lr}
        elif loaded is not None and self._has_examples:
            return self._tuning_step(model, self._spec_of(loaded, settings, options), _at_rate(options, lr))
        else:
            del loaded
            step, self.transformed = transform(model, **_at_rate(options, lr)), True
        if self._has_examples:
            self._read(spec_of_step(step, settings))
            self._describe_in(step)
            self._choose_length(step)
        return step

    @property
    def _has_examples(self) -> bool:
        return self._reads or is_dataset(self.data)

    def _spec_of(self, model: ir.Model, settings: ModelFiles, options: Mapping[str, Any]) -> ModelSpec:
        head: Any = options.get("head")
        is_open = isinstance(head, Mapping) and "classes" not in head
        parsed = parse_options({**options, "head": {"classes": 1, **head}} if is_open else options)
        spec = spec_of_model(model, settings, parsed.loss[0])
        if parsed.head is None:
            return spec
        return replace(spec, width=None if is_open else parsed.head.classes, classes=(), takes_head=is_open)

    def _tuning_step(self, model: ModelLike, spec: ModelSpec, given: Mapping[str, Any]) -> Step:
        task, options = self._read(spec), recipe.with_schedule(given)
        head = options.get("head")
        if task is not None and spec.loss is None and task.loss is not None:
            options["loss"] = _named(options.get("loss"), task.loss)
        if task is not None and (task.head or (head is not None and (task.classes or task.loss == "mse"))):
            table = vars(head) if isinstance(head, Head) else head if isinstance(head, Mapping) else {"classes": head}
            usual = {"pooling": "last" if spec.is_decoder else "mean"}  # a label is for the whole row
            chosen = {name: value for name, value in table.items() if value is not None}
            options["head"] = usual | chosen | ({"classes": task.head} if task.head else {})
        source, settings = prepare(model, options)  # type: ignore[arg-type]
        pace = None
        if task is not None and task.is_amount and isinstance(self.data, Examples):
            pace = calibrate(source, settings, self.data, self.plan)
        step, self.transformed = build_step(source, recipe.with_rates(source, settings, options, pace)), True
        if settings.head:
            record(step, CLASS_NAMES, {})  # those of the old head
        self._describe_in(step)
        self._choose_length(step)
        return step

    def _read(self, spec: ModelSpec) -> "Task | None":
        if not self._reads:
            self.data = Items(self.data, spec)
            return None
        with data_extra():
            from ortclip.data.reader import Reader
        plan = self.plan
        reader = Reader(spec, self._reading, plan.arrays)
        self.data = examples = reader.read(self.data)
        self.notes += [*examples.notes, *(reader.task.notes if reader.task else ())]
        if not isinstance(plan.validation, int | float | None) and needs_reading(plan.validation, self._reading):
            plan.validation = held = reader.read(plan.validation)
            self.notes += [f"Validation: {note}" for note in held.notes if note not in examples.notes]
        offered = examples.batch(np.arange(1))  # an input that was mapped to a column now has its own array
        plan.arrays = {name: own for name, own in plan.arrays.items() if name not in offered}
        self._names = {
            CLASS_NAMES: dict(enumerate(reader.task.classes if reader.task else ())),
            COLUMNS: reader.columns,
        }
        return reader.task

    def _describe_in(self, step: Step) -> None:
        for key, names in self._names.items():
            if names:
                record(step, key, names)

    def _choose_length(self, step: Step) -> None:
        if self._has_length or not isinstance(self.data, Examples):
            return
        shapes = {
            value.name: value.shape.numpy()
            for value in step.model.graph.inputs
            if value.shape and value.shape.is_static()
        }
        weights = recipe.weight_count(step.model) + sum(math.prod(shapes.get(name, ())) for name in step.parameters)
        size = self.plan.batch_size or self.data.batch_size
        batches = -(-len(self.data) // (size * step.signature.settings.get("accumulate", 1)))
        self.plan.epochs = recipe.usual_epochs(batches, weights)
        self.notes.append(f"Recipe: {self.plan.epochs} epochs over {len(self.data):,} rows. --epochs replaces that.")


def _at_rate(options: Mapping[str, Any], lr: float | None) -> dict[str, Any]:
    if lr is None:
        return dict(options)
    given = options.get("optimizer")
    if isinstance(given, Optimizer):
        return {**options, "optimizer": replace(given, lr=lr)}
    return {**options, "optimizer": {**(given if isinstance(given, Mapping) else {"name": given}), "lr": lr}}


def _named(loss: Any, name: str) -> Any:
    """The user's settings of a loss, with the name that they left open."""
    loss = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
    if isinstance(loss, Loss):
        return replace(loss, name=name)
    return {**(loss or {}), "name": name} if isinstance(loss, Mapping | None) else loss
