"""Predicting and evaluating: a model and its loss in inference mode, as it is or on a trainer's own weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.data.examples import DECODER_INPUT
from ortclip.data.model_files import ModelFiles
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.fit.indices import ComputedIndices
from ortclip.fit.metrics import Metric, WordErrorRate, metrics_for
from ortclip.fit.model_spec import spec_of_step
from ortclip.fit.transcription import Transcription
from ortclip.format.signature import IGNORED_LABEL, PREFIX
from ortclip.frontends.source import Source
from ortclip.graph.dataflow import ancestors, is_read, reads
from ortclip.graph.extract import keep_only, part
from ortclip.graph.modes import switch_to_inference
from ortclip.losses.stored import restored_loss
from ortclip.optim.ema import served_key
from ortclip.runtime.batch import Input, checked_batch, describe_inputs, row_count
from ortclip.runtime.bound import Bound
from ortclip.runtime.ranks import Ranks
from ortclip.runtime.session import Session
from ortclip.serving.decoding import GreedySearch
from ortclip.transforms.assembly import finished_model
from ortclip.transforms.inputs import shapes_as_in
from ortclip.transforms.objective import trace_objective
from ortclip.transforms.settings import Settings
from ortclip.transforms.step import Step, trained_model

_OUTPUT, _READ = PREFIX + "output/", PREFIX + "read/"
# exp overflows a little above this.
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Evaluation:
    """A measure is None unless it suits the task. The manual's page on predicting defines each."""

    # The mean over all labels, as if they had come in one batch.
    loss: float
    accuracy: float | None
    rows: int
    f1: float | None = None
    perplexity: float | None = None
    micro_f1: float | None = None
    entity_f1: float | None = None
    wer: float | None = None
    recall: float | None = None
    spearman: float | None = None

    def measures(self) -> dict[str, Any]:
        """As the log has them: always the loss and the accuracy, and those of the others that apply."""
        return {name: x for name, x in asdict(self).items() if name != "rows" and (x is not None or name == "accuracy")}


class Inference:
    """The arithmetic is float32 whatever the precision. Each of `weights` gives the latest value of an initializer."""

    def __init__(
        self,
        model: ir.Model,
        settings: Settings,
        open_session: Callable[[ir.Model], Session],
        weights: Mapping[str, Callable[[], Any]],
        batch: Sequence[str] = (),
        classes: Sequence[str] = (),
    ) -> None:
        switch_to_inference(model)
        fed = [name for name in weights if name in model.graph.initializers]
        objective = trace_objective(Source(model), fed, Settings(loss=settings.loss, shapes=settings.shapes), batch)
        op, attached = objective.op, objective.attached
        first = next(iter(attached.compared), None)
        writes_text = first is not None and (first.loss.name == "causal_lm" or DECODER_INPUT in objective.batch)
        with op.scope("evaluation"):
            results = {_OUTPUT + name: tensor for name, tensor in attached.outputs.items()}
            self._terms = [(term.mean, term.count) for term in (objective.terms if settings.loss else ())]
            self._metrics = metrics_for(op, first, classes, writes_text=writes_text) if first else []
            self._transcription = Transcription(op, first, objective.batch) if first else None
            measured = [x for own in (*self._terms, *(metric.tensors for metric in self._metrics)) for x in own]
            self._names = {x: f"{PREFIX}measured/{number}" for number, x in enumerate(measured)}
            self._readings = {f"{_READ}{number}": reading for number, reading in enumerate(attached.readings)}
            others = {name: x.output for name, x in self._readings.items()} | {n: x for x, n in self._names.items()}
            for name, tensor in (
                results | others | (self._transcription.outputs if self._transcription else {})
            ).items():
                op.output(name, op.Identity(tensor))
        self._model = finished_model(op, op.graph.opset_imports)
        plain = {"weight": 1, "label_smoothing": 0, "class_weights": None}
        is_plain = first is not None and all(getattr(first.loss, name, None) == x for name, x in plain.items())
        self._is_likelihood = writes_text and is_plain and len(self._terms) == 1
        self._weights = {objective.weights[name].name: weights[name] for name in fed}
        ignored = {loss.labels: loss.settings.get("ignore_index", IGNORED_LABEL) for loss in settings.loss}
        self.inputs = describe_inputs((x.value for x in objective.batch.values()), objective.classes, ignored)
        self._indices = ComputedIndices(self._model, self.inputs)
        self._needs = {name: _inputs_behind(self._model, name) & self.inputs.keys() for name in results}
        self._batch = batch or self.inputs
        self._session = functools.cache(
            lambda outputs, given: open_session(part(self._model, inputs=given, outputs=outputs))
        )

    @classmethod
    def of_step(cls, step: Step, bound: Bound) -> "Inference":
        signature = step.signature
        keys, state = {*signature.parameters, *signature.statistics}, {x.name or "" for x in step.model.graph.inputs}
        outputs, losses = signature.evaluation.outputs, list(map(restored_loss, signature.evaluation.losses))
        if not (outputs or losses or signature.own_gradients):
            raise Error("This step does not record its model and loss, so it cannot predict or evaluate.")
        model = trained_model(step, {key: bound.read(key) for key in keys})
        _keep_outputs(model, outputs)
        places = {name: served_key(key, state) for name, key in signature.initializers.items() if key in keys}
        weights = {name: functools.partial(bound.feed, key) for name, key in places.items()}
        settings = Settings(loss=losses, shapes=shapes_as_in(step.model, model))
        classes = spec_of_step(step, ModelFiles()).classes
        return cls(model, settings, bound.session.beside, weights, signature.batch, classes)

    def predict(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        given = {name for name, wanted in self.inputs.items() if wanted.optional}
        given |= batch.keys() if isinstance(batch, Mapping) else set()
        names = tuple(name for name, needs in self._needs.items() if needs <= given) or tuple(self._needs)[:1]
        needed = set().union(*(self._needs[name] for name in names))
        inputs = {name: wanted.also_single() for name, wanted in self.inputs.items() if name in needed}
        results = self._run(names, self._checked(batch, inputs))
        return {name.removeprefix(_OUTPUT): result for name, result in zip(names, results, strict=True)}

    def misreadings(self, arrays: Mapping[str, Array], *, only_in_doubt: bool) -> list[str]:
        """Where a batch, checked already, shows that an output is not what its loss takes it for."""
        readings = {name: x for name, x in self._readings.items() if x.is_in_doubt or not only_in_doubt}
        pairs = zip(readings.values(), self._run(tuple(readings), arrays) if readings else (), strict=True)
        return [found for reading, values in pairs if (found := reading.contradiction(values))]

    def evaluate(self, batches: Iterable[Mapping[str, Any]], ranks: Ranks, speech: GreedySearch | None) -> Evaluation:
        """Over the batches of all ranks. With `speech`, the labels are transcripts, which its tokenizer reads."""
        if not self._terms:
            raise Error("This graph has no loss to evaluate.")
        transcription = self._transcription if speech else None
        names = (*self._names.values(), *(transcription.with_loss if transcription else ()))
        sums, word_errors = np.zeros(2 * len(self._terms) + 1), WordErrorRate()
        tallies: dict[Metric, list[Array]] = defaultdict(list)
        for batch in batches:
            arrays = self._checked(batch, self.inputs)
            results = dict(zip(names, self._run(names, arrays), strict=True))
            values = {tensor: results[name] for tensor, name in self._names.items()}
            rows, terms = row_count(arrays, self.inputs), []
            for mean, labels in self._terms:
                count = values[labels].item() if labels.constant is None else rows
                terms += [values[mean].item() * count, count]
            sums += [*terms, rows]
            new = {metric: metric.tally(*(values[x] for x in metric.tensors)) for metric in self._metrics}
            if speech and transcription:
                texts = transcription.texts(arrays, results, speech, self._model, self._run)
                new[word_errors] = word_errors.tally(*texts)
            for metric, tally in new.items():
                tallies[metric].append(tallies[metric].pop() + tally if metric.adds_up and tallies[metric] else tally)
        *terms, all_rows = ranks.total(sums.tolist())
        if not all_rows:
            raise Error("There are no batches to evaluate. A generator can be used only once.")
        means = [total / count for total, count in zip(terms[::2], terms[1::2], strict=True) if count]
        loss = sum(means) if means else math.nan
        scores: dict[str, float | None] = {"accuracy": None}
        for metric in (*self._metrics, *([word_errors] if transcription else [])):
            parts = _of_all_ranks(tallies[metric], ranks)
            scores |= metric.scores(np.sum(parts, axis=0) if metric.adds_up else np.concatenate(parts))
        if self._is_likelihood:
            scores["perplexity"] = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
        return Evaluation(loss, rows=int(all_rows), **scores)

    def _checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, Array]:
        if isinstance(batch, Mapping):
            batch = {name: array for name, array in batch.items() if name in inputs or name not in self._batch}
        return checked_batch(batch, inputs)

    def _run(self, outputs: tuple[str, ...], batch: Mapping[str, Array], given: tuple[str, ...] = ()) -> list[Array]:
        """The batch also holds the inner values that are `given`, which are then not computed."""
        self._indices.check({name: array for name, array in batch.items() if name not in given})
        session = self._session(outputs, given)
        weights = {name: feed() for name, feed in self._weights.items() if name in session.inputs}
        return session.run({**weights, **batch})


def _of_all_ranks(own: list[Array], ranks: Ranks) -> list[Array]:
    """Each rank's vectors, joined. One that had no batch has none."""
    if ranks.size == 1:
        return own
    joined = np.concatenate([[], *own])
    sizes = np.array(ranks.total([len(joined) * (rank == ranks.rank) for rank in range(ranks.size)]), int)
    placed = np.pad(joined, (sizes[: ranks.rank].sum(), sizes[ranks.rank + 1 :].sum()))
    return [x for x in np.split(np.array(ranks.total(placed.tolist())), sizes.cumsum()) if x.size]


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
