"""Puts a model's first layer into the units of its features, and its last into those of its labels.

Adam moves a weight by about the learning rate in each update, so it would never get from 1 to a price of 300,000.
"""

from itertools import islice

import numpy as np
import onnx_ir as ir

from ortclip.data.epochs import Batching, Rows
from ortclip.data.examples import Examples
from ortclip.files import Array
from ortclip.finetune.standardization import add_standardization, first_layer, is_at_ease, is_taken_raw, linear_layer
from ortclip.fit.recipe import Pace, is_untouched, takes_adams_steps
from ortclip.fit.run_options import RunOptions
from ortclip.format.position import position_in
from ortclip.format.signature import entries_of
from ortclip.frontends.parameters import choose_trainable
from ortclip.frontends.source import Source
from ortclip.graph.modes import switch_to_inference
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.runtime.batch import Input, checked_batch, describe_inputs
from ortclip.runtime.providers import candidates
from ortclip.runtime.ranks import Ranks
from ortclip.runtime.session import Session
from ortclip.transforms.settings import Settings

Units = dict[str, list[list[float]]]

_BATCHES, _ROWS = 8, 4096
# How many times too large a feature, or its mean, may be. Too small ones do less harm.
_FAR = 10
# A model that leaves less of the labels' variance unexplained knows their units already.
_MOST_UNEXPLAINED = 0.9


def calibrate(source: Source, settings: Settings, examples: Examples, plan: RunOptions) -> Pace | None:
    """Rescales the layer in `source`. At the pace that this returns, it learns as it would on standardised labels."""
    loss, trainable = settings.loss[0], choose_trainable(source, settings.train, settings.freeze)[0]
    output = next((x for x in source.model.graph.outputs if loss.output in (None, x.name)), None)
    layer = linear_layer(output)
    names = [value.name or "" for value in layer]
    fits = bool(layer) and set(names) <= set(trainable) and is_untouched(names, settings)
    if not (fits and takes_adams_steps(settings)) or settings.precision == "fp16" or output is None:
        return None
    predicted, labels = _sample(source.model, output.name or "", loss.labels, examples, plan)
    if predicted.shape != labels.shape or not np.isfinite(predicted).all():
        return None  # the step will say what is wrong
    if not 0 < _MOST_UNEXPLAINED * labels.var() < np.mean((predicted - labels) ** 2):
        return None
    pace = float(f"{labels.std() / max(predicted.std(), 1):.0e}")
    gain = min(labels.std() / (predicted.std() or 1), max(pace, 1))
    for value, shift in zip(layer, (0, labels.mean() - gain * predicted.mean()), strict=True):
        assert value.const_value is not None
        old = value.const_value.numpy()
        value.const_value = ir.tensor((gain * old + shift).astype(old.dtype), name=value.name)
    source.notes.append(
        f"Recipe: the model predicts the labels no better than their mean, so {names[0]!r} and {names[1]!r} start in "
        f"their units (mean {labels.mean():.3g}, spread {labels.std():.2g}), and learn at {pace:g} times their rate."
    )
    return Pace(names, pace)


def standardize(source: Source, settings: Settings, examples: Examples, plan: RunOptions) -> Units:
    """Lets the first layer of `source` learn as it would on standardized features, if they are far from that."""
    trainable = set(choose_trainable(source, settings.train, settings.freeze)[0])
    sample = examples.inputs(np.unique(np.linspace(0, len(examples) - 1, _ROWS).astype(int)))
    inputs = {x.name or "": x for x in source.model.graph.inputs if x.name in sample}
    # Where no one layer can make up for it, it is only for a model that has nothing to lose.
    is_blank = not (settings.head or settings.lora or settings.freeze or settings.train)
    inputs = {name: x for name, x in inputs.items() if first_layer(x, trainable) or (is_blank and is_taken_raw(x))}
    units = {name: own for name in inputs if (own := _units(sample[name].astype(np.float64)))}
    resumes = plan.resume and plan.checkpoint is not None and plan.checkpoint.exists()
    if (earlier := plan.checkpoint if resumes else plan.state) is not None:
        # Its weights are in those units. A best state has no position.
        units = (position_in(earlier) or entries_of(earlier)).get("standardized") or {}
    if not (units := {name: own for name, own in units.items() if name in inputs}):
        return {}
    output = _scored(source, settings).name or ""
    knows_units = _beats_chance(*_sample(source.model, output, settings.loss[0].labels, examples, plan))
    units = {name: own for name, own in units.items() if earlier or not knows_units or first_layer(inputs[name])}
    for name, (mean, spread) in units.items():
        can_keep = plan.state is None and first_layer(inputs[name]) is not None
        keeps = can_keep and (knows_units or is_at_ease(inputs[name], sample[name]))
        used = add_standardization(
            source.model, inputs[name], np.array(mean), np.array(spread), trainable, keeps_results=keeps
        )
        fresh = "" if keeps or earlier else ", and the first layer starts in those units"
        units[name] = [used.tolist(), spread]
        source.notes.append(
            f"Recipe: the features of {name!r} are far from unit size, so the step standardizes them"
            f"{fresh}. The tuned model takes them as they are."
        )
    return units


def _units(rows: Array) -> list[list[float]] | None:
    """Means and spreads. A column that is nearly always the same must not have its other values blown up."""
    mean, std, largest = rows.mean(0), rows.std(0), np.abs(rows).max(0)
    is_large, is_tiny = np.hypot(mean, std) > _FAR, (largest > 0) & (largest < _FAR**-2)
    is_off_centre = (std > 0) & (np.abs(mean) > _FAR * std)
    if rows.ndim != 2 or not (is_large | is_tiny | is_off_centre).any():
        return None
    spread = np.where(std > 0, np.maximum(std, np.ptp(rows, axis=0) / _FAR), np.maximum(largest, 1))
    return [x.astype(np.float32).tolist() for x in (mean, spread)]


def _beats_chance(predicted: Array, labels: Array) -> bool:
    if predicted.size == labels.size and not set(labels.tolist()) <= {0, 1}:
        return bool(np.mean((predicted - labels) ** 2) < _MOST_UNEXPLAINED * labels.var())
    scores = predicted.reshape(len(labels), -1) if predicted.size % labels.size == 0 else np.zeros((len(labels), 1))
    threshold = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0
    wrong = (scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold) != labels
    return bool(wrong.mean() < 0.5 * (1 - np.unique(labels, return_counts=True)[1].max() / len(labels)))


def _scored(source: Source, settings: Settings) -> ir.Value:
    floats = [x for x in source.model.graph.outputs if x.dtype in FLOAT_TYPES] or source.model.graph.outputs
    return next((x for x in floats if settings.loss[0].output in (None, x.name)), floats[0])


def _sample(model: ir.Model, output: str, labels: str, examples: Examples, plan: RunOptions) -> tuple[Array, Array]:
    """What the model predicts for some rows, and their labels."""
    switch_to_inference(model := model.clone())
    inputs = describe_inputs((value for value in model.graph.inputs if not value.is_initializer()), {})
    # A model that has its own loss takes the labels itself.
    wanted = {labels: Input(labels, np.dtype(np.float32), None, holds_labels=False, classes=None), **inputs}
    rows = Rows(examples, Batching(wanted, plan.arrays, Ranks(), None, plan.seed, shuffle=True))
    session = Session(model, candidates("cpu", 0, None)[0], threads=None, fused=False)
    batches = [checked_batch(batch, wanted) for batch in islice(filter(None, rows.epoch(1)), _BATCHES)]
    predicted = np.concatenate([session.run(batch, [output])[0].ravel() for batch in batches], dtype=np.float64)
    return predicted, np.concatenate([batch[labels].ravel() for batch in batches], dtype=np.float64)
