"""Predicting and evaluating: the step's original model and loss in inference mode, on the trainer's own weights."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.fit.indices import ComputedIndices
from ortclip.fit.metrics import Metrics
from ortclip.format.signature import PREFIX
from ortclip.frontends.source import Source
from ortclip.graph.dataflow import ancestors, is_read, reads
from ortclip.graph.extract import keep_only, part
from ortclip.graph.modes import switch_to_inference
from ortclip.graph.tensor import Tensor
from ortclip.losses.stored import restored_loss
from ortclip.optim.ema import served_key
from ortclip.runtime.batch import Input, checked_batch, describe_inputs, row_count
from ortclip.runtime.bound import BoundStep
from ortclip.transforms.assembly import finished_model
from ortclip.transforms.inputs import shapes_as_in
from ortclip.transforms.objective import trace_objective
from ortclip.transforms.settings import Settings
from ortclip.transforms.step import Step, trained_model

_OUTPUT, _READ = PREFIX + "output/", PREFIX + "read/"
_LOSS, _COUNT, _SCORED = (PREFIX + name for name in ("loss", "count", "scored"))


@dataclass(frozen=True)
class Evaluation:
    # The mean over all labels, as if they had come in one batch.
    loss: float
    # The share of labels predicted rightly. None unless the loss is cross_entropy, causal_lm or bce_with_logits.
    accuracy: float | None
    rows: int
    # The mean over the classes, for cross_entropy and bce_with_logits.
    f1: float | None = None
    # For causal_lm, where the loss is the plain likelihood.
    perplexity: float | None = None


class Inference:
    """The arithmetic is float32 whatever the precision."""

    def __init__(self, step: Step, bound: BoundStep) -> None:
        signature = step.signature
        keys = {*signature.parameters, *signature.statistics}
        places = {name: key for name, key in signature.initializers.items() if key in keys}
        outputs, losses = signature.evaluation.outputs, list(map(restored_loss, signature.evaluation.losses))
        if not (outputs or losses or signature.own_gradients):
            raise Error("This step does not record its model and loss, so it cannot predict or evaluate.")
        model = trained_model(step, {key: bound.read(key) for key in keys})
        _keep_outputs(model, outputs)
        switch_to_inference(model)
        weights = [name for name in places if name in model.graph.initializers]
        objective = trace_objective(
            Source(model), weights, Settings(loss=losses, shapes=shapes_as_in(step.model, model)), signature.batch
        )
        op, attached = objective.op, objective.attached
        with op.scope("evaluation"):
            results = {_OUTPUT + name: tensor for name, tensor in attached.outputs.items()}
            totals: dict[str, Tensor] = {}
            for number, term in enumerate(objective.terms if losses else ()):
                totals |= {f"{_LOSS}{number}": term.mean, f"{_COUNT}{number}": term.count}
            self._scores = Metrics(op, attached.compared, len(objective.terms))
            totals |= {f"{_SCORED}{number}": tensor for number, tensor in enumerate(self._scores.tensors)}
            self._readings = {f"{_READ}{number}": reading for number, reading in enumerate(attached.readings)}
            for name, tensor in (results | totals | {name: x.output for name, x in self._readings.items()}).items():
                op.output(name, op.Identity(tensor))
        self._model = finished_model(op, op.graph.opset_imports)
        self._totals = tuple(totals)
        self._counts_labels = [term.count.constant is None for term in objective.terms]
        state = {value.name or "" for value in step.model.graph.inputs}
        self._keys = {objective.weights[name].name: served_key(places[name], state) for name in weights}
        batch = (x.value for x in objective.batch.values())
        self._inputs = describe_inputs(batch, objective.classes, signature.ignored_labels())
        self._indices = ComputedIndices(self._model, self._inputs)
        self._needs = {name: _inputs_behind(self._model, name) & self._inputs.keys() for name in results}
        self._bound, self._batch = bound, signature.batch
        self._session = functools.cache(lambda names: bound.session.beside(part(self._model, outputs=names)))

    def predict(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        given = {name for name, wanted in self._inputs.items() if wanted.optional}
        given |= batch.keys() if isinstance(batch, Mapping) else set()
        names = tuple(name for name, needs in self._needs.items() if needs <= given) or tuple(self._needs)[:1]
        needed = set().union(*(self._needs[name] for name in names))
        inputs = {name: wanted.also_single() for name, wanted in self._inputs.items() if name in needed}
        results = self._run(names, self._checked(batch, inputs))
        return {name.removeprefix(_OUTPUT): result for name, result in zip(names, results, strict=True)}

    def misreadings(self, arrays: Mapping[str, Array], *, only_in_doubt: bool) -> list[str]:
        """Where a batch, checked already, shows that an output is not what its loss takes it for."""
        readings = {name: x for name, x in self._readings.items() if x.is_in_doubt or not only_in_doubt}
        pairs = zip(readings.values(), self._run(tuple(readings), arrays) if readings else (), strict=True)
        return [found for reading, values in pairs if (found := reading.contradiction(values))]

    def sums(self, batches: Iterable[Mapping[str, Any]]) -> Array:
        """What `evaluation` takes. Sums of several ranks can be added."""
        if not self._totals:
            raise Error("This graph has no loss to evaluate.")
        sums = np.zeros(2 * len(self._counts_labels) + len(self._scores) + 1)
        for batch in batches:
            arrays = self._checked(batch, self._inputs)
            results = iter(self._run(self._totals, arrays))
            rows, terms = row_count(arrays, self._inputs), []
            for counts_labels in self._counts_labels:
                mean, labels = next(results).item(), next(results).item()
                count = labels if counts_labels else rows
                terms += [mean * count, count]
            sums += [*terms, *self._scores.counts(list(results)), rows]
        return sums

    def evaluation(self, sums: Sequence[float]) -> Evaluation:
        *terms, rows = sums
        terms, counts, scores = terms[: -len(self._scores)], terms[-len(self._scores) :], self._scores
        if not rows:
            raise Error("There are no batches to evaluate. A generator can be used only once.")
        means = [total / count for total, count in zip(terms[::2], terms[1::2], strict=True) if count]
        loss = sum(means) if means else math.nan
        return Evaluation(loss, scores.accuracy(counts), int(rows), scores.f1(counts), scores.perplexity(loss))

    def _checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, Array]:
        if isinstance(batch, Mapping):
            batch = {name: array for name, array in batch.items() if name in inputs or name not in self._batch}
        return checked_batch(batch, inputs)

    def _run(self, outputs: tuple[str, ...], batch: Mapping[str, Array]) -> list[Array]:
        self._indices.check(batch)
        session = self._session(outputs)
        weights = {name: self._bound.feed(key) for name, key in self._keys.items() if name in session.inputs}
        return session.run({**weights, **batch})


def _keep_outputs(model: ir.Model, names: list[str]) -> None:
    """Drops a graph's own backward pass, and the inputs that only it read."""
    graph = model.graph
    kept = [value for value in graph.outputs if value.name in names]
    if not kept:
        raise Error(f"The model has only gradients as outputs: {listing(value.name for value in graph.outputs)}.")
    if len(kept) < len(graph.outputs):
        keep_only(model, kept)
        graph.inputs[:] = [value for value in graph.inputs if is_read(value)]


def _inputs_behind(model: ir.Model, output: str) -> set[str]:
    nodes = ancestors(value for value in model.graph.outputs if value.name == output)
    return {value.name or "" for node in nodes for value in reads(node) if value.is_graph_input()}
