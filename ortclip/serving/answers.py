"""What `predict` writes for each row of a batch, for each kind of task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, SupportsInt

import numpy as np

from ortclip.data.examples import Batch
from ortclip.data.labels import Task
from ortclip.data.request import Request
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.finetune.head import traced
from ortclip.graph.semantics import LOGITS, PROBABILITIES, Semantics
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.runtime.batch import describe_inputs
from ortclip.serving.decoding import GreedySearch, ctc_text
from ortclip.serving.served import CachedDecoder, Served

Answer = dict[str, Any]
# The positions of a row that count.
_Marks = Array | slice
_POOLED = "sentence_embedding"
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.max(0),
    "first": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
}


def answering(
    parts: Sequence[Served], request: Request, max_new_tokens: int | None
) -> Callable[[Batch], Iterable[Answer]]:
    """From a batch to the answer for each of its rows."""
    assert request.task is not None
    if request.task.kind != "text":
        return OutputReader(parts[0], request.task, request)
    if request.model.has_encoder and not parts[1:]:
        raise Error("The model holds both an encoder and its decoder. To generate, it needs them as Optimum's files.")
    return partial(_generated, parts, GreedySearch(request, max_new_tokens))


def _generated(parts: Sequence[Served], search: GreedySearch, batch: Batch) -> list[Answer]:
    if len(parts) == 1:
        if not np.all(batch.get("attention_mask", True)):
            raise Error("A prompt is padded, so it cannot be continued. Give texts, and a model of a dynamic length.")
        return [{"text": text} for text in search.texts(CachedDecoder(parts, {}), batch["input_ids"])]
    encoder, *decoders = parts
    [states] = encoder.run(batch, encoder.outputs[:1]).values()
    seen = batch["attention_mask"] if "input_ids" in batch else np.ones(states.shape[:2], np.int64)
    decoder = CachedDecoder(decoders, {"encoder_hidden_states": states, "encoder_attention_mask": seen})
    return [{"text": text} for text in search.texts(decoder, search.start(decoder, len(states)))]


class OutputReader:
    """For the tasks that read one output. Each kind has a method, from a row's output and marks to its answer."""

    def __init__(self, served: Served, task: Task, request: Request) -> None:
        floats = [x.name or "" for x in served.model.graph.outputs if x.dtype in FLOAT_TYPES and x.shape != ()]
        if not floats:
            raise Error("The model has no output of floats, such as scores, that a prediction could be read from.")
        self._output = task.loss_settings.get("output") or (_POOLED if _POOLED in floats else floats[0])
        self._row_axis = describe_inputs(served.model.graph.outputs, {})[self._output].row_axis
        self._served, self._task, self._request = served, task, request

    def __call__(self, batch: Batch) -> Iterator[Answer]:
        answer = getattr(self, f"_{self._task.kind}")
        if np.ndim(batch.get("input_ids", 0)) == 3 and self._task.kind == "embeddings":
            raise Error("An embedding is of one text, and the data has several in each row. Name one with --text.")
        axes = {name: x.row_axis for name, x in self._served.inputs.items() if x.row_axis and name in batch}
        fed = batch | {name: np.moveaxis(batch[name], 0, axis) for name, axis in axes.items()}
        outputs = np.moveaxis(self._served.run(fed, [self._output])[self._output], self._row_axis, 0)
        # A model of a fixed length has padding.
        marks = batch.get("word_starts", batch.get("attention_mask", np.ones((len(outputs), 0))))
        for output, own in zip(outputs, marks, strict=True):
            if np.isnan(output).any():
                raise Error(f"The model's output {self._output!r} holds NaN.")
            yield answer(output.astype(np.float64), own != 0 if own.shape == output.shape[:1] else slice(None))

    def _classes(self, output: Array, _: _Marks) -> Answer:
        shares = self._probabilities(output.ravel(), are_exclusive=output.size > 1)
        shares = shares if output.size > 1 else np.array([1 - shares[0], shares[0]])
        return {"label": self._name(shares.argmax()), "score": shares.max().item()}

    def _multi_label(self, output: Array, _: _Marks) -> Answer:
        shares = self._probabilities(output.ravel(), are_exclusive=False)
        chosen = np.flatnonzero(shares > 0.5)
        return {"label": list(map(self._name, chosen)), "score": shares[chosen].tolist()}

    def _tags(self, output: Array, marks: _Marks) -> Answer:
        return {"label": list(map(self._name, output[marks].argmax(-1)))}

    def _amounts(self, output: Array, _: _Marks) -> Answer:
        return {"value": output.item() if output.size == 1 else output.tolist()}

    def _ctc(self, output: Array, _: _Marks) -> Answer:
        return {"text": ctc_text(output.argmax(-1), self._task.loss_settings.get("blank", 0), self._request.tokenizer)}

    def _embeddings(self, output: Array, marks: _Marks) -> Answer:
        if output.ndim == 2:
            if (pooling := self._task.loss_settings.get("pooling", "mean")) not in _POOLINGS:
                raise Error(f"The model is served with the pooling {pooling!r}. Export it with the output {_POOLED}.")
            output = _POOLINGS[pooling](output[marks]) * (len(output[marks]) ** 0.5 if self._divides_by_root else 1)
        elif output.ndim > 2:  # an image's channels
            output = output.reshape(len(output), -1).mean(1)
        return {"embedding": (output / max(np.linalg.norm(output), 1e-12) if self._normalizes else output).tolist()}

    def _name(self, index: SupportsInt) -> str:
        """A graph may not tell how many classes it has."""
        return self._task.classes[int(index)] if int(index) < len(self._task.classes) else str(index)

    def _probabilities(self, output: Array, *, are_exclusive: bool) -> Array:
        if self._holds == LOGITS:
            output = output - (np.logaddexp.reduce(output) if are_exclusive else np.logaddexp(output, 0))
        return output if self._holds == PROBABILITIES else np.exp(output)

    @cached_property
    def _holds(self) -> str:
        op, tensors = traced(self._served.model, self._output)
        return self._task.loss_settings.get("reads") or Semantics(op).kind(tensors[self._output])

    @cached_property
    def _divides_by_root(self) -> bool:
        """Training takes that pooling for the mean, since it points the same way."""
        config = self._request.model.beside.settings("1_Pooling/config.json")
        return bool(config.get("pooling_mode_mean_sqrt_len_tokens")) or "sqrt" in str(config.get("pooling_mode"))

    @cached_property
    def _normalizes(self) -> bool:
        return "Normalize" in str(self._request.model.beside.settings("modules.json", list))
