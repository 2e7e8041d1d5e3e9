"""From a model and the user's data to a run that is ready to start."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import onnx_ir as ir

from ortclip.data.epochs import Data
from ortclip.data.examples import Examples, Items, ModelSpec, Tuning
from ortclip.data.kinds import is_dataset, needs_reading
from ortclip.data.model_files import ModelFiles, beside
from ortclip.data.options import COLUMN_OPTIONS, IMAGE_OPTIONS, DataOptions, data_extra
from ortclip.data.sentence_transformers import pooling_of
from ortclip.data.tokens import Tokens
from ortclip.errors import Error, listing
from ortclip.files import as_path
from ortclip.finetune.head import CLASS_NAMES, TASK, Head
from ortclip.fit import recipe
from ortclip.fit.calibration import calibrate, standardize
from ortclip.fit.evaluation import Inference
from ortclip.fit.learning_rates import LENGTH
from ortclip.fit.model_spec import COLUMNS, record, spec_of_model, spec_of_step
from ortclip.fit.padding import settle_padding
from ortclip.fit.run_options import RunOptions
from ortclip.fit.trainer import RuntimeOptions
from ortclip.format.signature import METADATA_KEY, PREFIX, entries_of
from ortclip.frontends.encoder_decoder import load_whole, parts_in
from ortclip.frontends.source import Source
from ortclip.graph.io import ModelLike, weight_bytes
from ortclip.host_memory import reclaim
from ortclip.losses import Loss
from ortclip.losses.base import BUILT_IN
from ortclip.options import as_table, declared, layered
from ortclip.runtime.batch import Input
from ortclip.transforms.pipeline import build_step, prepare, transform
from ortclip.transforms.settings import CUSTOM, Settings, from_json, parse_options
from ortclip.transforms.step import Step, open_step

if TYPE_CHECKING:
    from ortclip.data.labels import Task
    from ortclip.data.reader import Reader
    from ortclip.data.request import Purpose

# The options and the settings of a loss that predicting and evaluating must share with training.
_RECORDED_OPTIONS = (*COLUMN_OPTIONS, "label", "max_length", "language", *IMAGE_OPTIONS)
_RECORDED_SETTINGS = ("output", "pooling", "temperature")


class Job:
    """Reads the data for the model, and then makes the step for the data: its loss, its head and its rates."""

    def __init__(
        self, data: Data, plan: RunOptions, reading: DataOptions, runtime: RuntimeOptions, purpose: "Purpose" = "train"
    ) -> None:
        self.data, self.plan, self._reading, self._runtime = data, plan, reading, runtime
        self._reads = needs_reading(data, reading)
        # The choices that were made about the data and the run. The step has its own.
        self.notes: list[str] = []
        self.transformed = False
        # The reader is None for arrays.
        self._purpose = purpose
        self.reader: Reader | None = None
        self._names: dict[str, Mapping[Any, Any]] = {}
        if not self._reads and (unused := [name for name, value in vars(reading).items() if value]):
            raise Error(f"The data is arrays or batches, so {listing(unused)} cannot apply. They are for tables.")
        plan.reading = reading

    def step_for(self, model: Step | ModelLike, options: Mapping[str, Any]) -> Step:
        """`options` are those of `transform`, of which a step takes only the rate. A path is one of `find_model`."""
        files = beside(model) if isinstance(model, Path) else ModelFiles()
        is_folder = isinstance(model, Path) and model.is_dir() and not parts_in(model)
        loaded = None if isinstance(model, Step) or is_folder else load_whole(model)
        if isinstance(model, Step) or (loaded is not None and METADATA_KEY in loaded.metadata_props):
            self.plan.hyperparameters = _rate_alone(options)
            return self._read_for(model if isinstance(model, Step) else open_step(as_path(model)), files)
        chosen = self._with_recorded(options)
        spec = self._spec_of(loaded, files, chosen) if loaded is not None and self._has_examples else None
        size = weight_bytes(loaded) if loaded is not None else 0
        del loaded  # the transform loads it again
        reclaim(size)
        step = self._tuning_step(model, spec, chosen) if spec else self._read_for(transform(model, **chosen), files)
        keys = [key for key in step.signature.hyperparameters if options and key != LENGTH]
        self.plan.hyperparameters = {key.removeprefix(PREFIX): step.state[key].item() for key in keys}
        self.transformed = True
        return step

    def _with_recorded(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A resumed run keeps each option that it is not given anew."""
        path = self.plan.checkpoint if self.plan.resume else None
        if path is None or not isinstance(recorded := from_json(entries_of(path).get("settings")), dict):
            return options
        chosen = layered(Settings, recorded, options)
        for name in ("loss", "optimizer"):
            tables = chosen[name] if isinstance(chosen.get(name), list) else [chosen.get(name)]
            for table in (table for table in tables if isinstance(table, Mapping) and table.get(CUSTOM)):
                raise Error(f"{path}: was trained with your own {name}, {table.get('name')!r}. Give it again.")
        old, new = (recipe.rate_in(x.get("optimizer")) for x in (recorded, chosen))
        groups = chosen.get("groups") if new != old and "groups" not in options and self._has_examples else None
        if own := [group for group in groups or () if recipe.has_made(group)]:
            chosen["groups"] = [group for group in chosen["groups"] if group not in own]
            self.notes.append(f"The new rate also applies to {listing(x for group in own for x in group['params'])}.")
        return chosen

    def _read_for(self, step: Step, files: ModelFiles) -> Step:
        if self._has_examples:
            self._read(spec_of_step(step, files))
            self._describe_in(step)
            self._choose_length(step)
        return step

    @property
    def _has_examples(self) -> bool:
        return self._reads or is_dataset(self.data)

    @property
    def _task(self) -> "Task | None":
        return self.reader.task if self.reader else None

    def _spec_of(self, model: ir.Model, settings: ModelFiles, options: Mapping[str, Any]) -> ModelSpec:
        head: Any = options.get("head")
        is_open = isinstance(head, Mapping) and "classes" not in head
        parsed = parse_options({**options, "head": {"classes": 1, **head}} if is_open else options)
        spec = spec_of_model(model, settings, parsed.loss[0])
        if parsed.head is None:
            return spec
        width = None if is_open else parsed.head.classes
        return replace(spec, width=width, classes=(), takes_head=is_open, gives_features=is_open)

    def source_for(self, model: ModelLike, options: Mapping[str, Any]) -> tuple[Source, Settings]:
        """The model with the loss and the head that the data asks for, and nothing else of training."""
        if self._has_examples:
            files = beside(model) if isinstance(model, Path) else ModelFiles()
            options = self._fitted_to_data(self._spec_of(load_whole(model), files, options), options)
        return prepare(model, options)

    def _fitted_to_data(self, spec: ModelSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        task, options = self._read(spec), dict(given)
        head = options.get("head")
        if task is not None and task.loss is not None and (spec.loss is None or task.loss_settings):
            options["loss"] = _named(options.get("loss"), task)
        if task is not None and (task.head or (head is not None and (task.classes or task.loss == "mse"))):
            table = vars(head) if isinstance(head, Head) else head if isinstance(head, Mapping) else {"classes": head}
            served = next((x for x in ("first", "last") if x == pooling_of(spec.beside)), None)
            usual = {"pooling": "none" if task.kind == "tags" else served or ("last" if spec.is_decoder else "mean")}
            usual |= {"mask": "none"} if spec.takes_sound else {}  # its mask is of samples, not of frames
            chosen = {name: value for name, value in table.items() if value is not None}
            options["head"] = usual | chosen | ({"classes": task.head} if task.head else {})
        embeds = task.kind == "embeddings" if task else spec.loss in ("contrastive", "cosent")
        if embeds and isinstance(self.data, Examples):
            options["loss"] = self._pooled_as_served(options["loss"], spec, self.data)
        return options

    def _tuning_step(self, model: ModelLike, spec: ModelSpec, given: Mapping[str, Any]) -> Step:
        options, task = self._fitted_to_data(spec, recipe.with_schedule(given)), self._task
        source, settings = prepare(model, options)
        pace = None
        needs_float32 = not isinstance(self.data, Examples) or self.data.needs_float32 or (task and task.is_amount)
        if self._reads and not (needs_float32 or options.get("precision")):
            settings = recipe.with_precision(source, settings, self._runtime)
        if task is not None and self._names[COLUMNS] and isinstance(self.data, Examples):
            self.plan.standardized = standardize(source, settings, self.data, self.plan)
        if task is not None and task.is_amount and isinstance(self.data, Examples):
            pace = calibrate(source, settings, self.data, self.plan)
        step = build_step(source, recipe.with_rates(source, settings, options, pace))
        if task is not None and (task.is_amount or task.kind == "embeddings"):
            record(step, CLASS_NAMES, {})  # its output may have stood for classes
        self._describe_in(step)
        self._choose_length(step)
        return step

    def _pooled_as_served(self, loss: Any, spec: ModelSpec, examples: Examples) -> Any:
        """An export that pools by itself has only to be read."""
        loss, pooling = as_table(declared(Settings)["loss"][0], loss), pooling_of(spec.beside)
        given = loss.as_table() if isinstance(loss, Loss) else loss
        is_open = isinstance(given, Mapping) and not (given.get("pooling") or given.get("output"))
        if pooling in (None, "mean") or spec.is_pooled or not is_open:
            return loss
        if pooling not in ("first", "last"):
            raise Error(
                f"The model is served with the pooling {pooling!r}, which the loss does not have. "
                "Export it with its output sentence_embedding, or choose another with --loss-pooling."
            )
        examples.checksum += 1  # a run that pooled by the mean must not go on unawares
        return {**given, "pooling": pooling}

    def settle_padding(self, inputs: Mapping[str, Input], inference: Callable[[], Inference]) -> list[str]:
        """Returns notes."""
        tokens = [data for data in (self.data, self.plan.validation) if isinstance(data, Tokens)]
        return settle_padding(inputs, inference, tokens, self.plan) if tokens else []

    def _read(self, spec: ModelSpec) -> "Task | None":
        if not self._reads:
            self.data = Items(self.data, spec)
            return None
        with data_extra():
            from ortclip.data.reader import Reader
        plan = self.plan
        self.reader = reader = Reader(spec, self._reading, plan.arrays, self._purpose)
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
        if task := self._task:
            loss: Mapping[str, Any] = next(iter(step.signature.evaluation.losses), {})
            settings = {name: loss[name] for name in _RECORDED_SETTINGS if loss.get(name)}
            reading = {name: value for name in _RECORDED_OPTIONS if (value := getattr(self._reading, name))}
            tuning = Tuning(task.kind, loss["name"] if loss.get("name") in BUILT_IN else None, settings, reading)
            record(step, TASK, msgspec.to_builtins(tuning))

    def _choose_length(self, step: Step) -> None:
        if self.plan.epochs or self.plan.steps or not isinstance(self.data, Examples):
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


def _rate_alone(options: Mapping[str, Any]) -> dict[str, float]:
    optimizer = options.get("optimizer")
    rate = dict(optimizer) if isinstance(optimizer, Mapping) and optimizer.keys() == {"lr"} else {}
    if fixed := [name for name in options if name != "optimizer" or not rate]:
        raise Error(f"The model is a step already, so {listing(fixed)} cannot apply. Transform the original again.")
    return rate


def _named(loss: Any, task: "Task") -> Any:
    """The user's settings of a loss, with the task's for those that they left open."""
    loss = as_table(declared(Settings)["loss"][0], loss)
    if isinstance(loss, Loss):
        return loss.changed(name=task.loss, **{**task.loss_settings, **loss.settings})
    given = {} if isinstance(loss, str | None) else loss
    return {**task.loss_settings, **given, "name": task.loss} if isinstance(given, Mapping) else loss
