"""Runs a model on the CPU, with 16-bit types really rounded, to look at its inner values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from ortclip import validate
from ortclip.backends.cpu.backend import Cpu
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.frontends.weights import read_arrays
from ortclip.inspection.subject import Subject
from ortclip.runtime.batch import conformed, describe_inputs
from ortclip.runtime.providers import onnxruntime
from ortclip.runtime.session import Session

Batch: TypeAlias = PathLike | Mapping[str, Array]
BATCH_SIZE = 32


def batch_inputs(subject: Subject) -> list[ir.Value]:
    state = subject.state_inputs() if subject.signature else {}
    return [value for value in subject.model.graph.inputs if not value.is_initializer() and value.name not in state]


def batches(data: Batch, inputs: Sequence[ir.Value], size: int) -> Iterator[tuple[int, dict[str, Array]]]:
    """The data in order, each batch with its first row. Arrays that are no rows of a table are one batch."""
    validate.integer("batch_size", size, least=1)
    arrays, wanted = read_arrays(data), describe_inputs(inputs, {})
    if missing := [name for name in wanted if name not in arrays]:
        title = "The data" if isinstance(data, Mapping) else data
        raise Error(f"{title}: has no array {listing(missing)}. It has {listing(arrays)}.")
    arrays = {name: arrays[name] for name in wanted}
    lengths = {array.shape[:1] for array in arrays.values()}
    fixed = {x.dims[0] for x in wanted.values() if x.dims and isinstance(x.dims[0], int)}
    size, rows = max(fixed, default=size), sum(lengths.pop()) if len(lengths) == 1 else 0
    if not size or rows <= size:
        yield 0, arrays
        return
    for start in range(0, rows - rows % size if fixed else rows, size):
        yield start, {name: array[start : start + size] for name, array in arrays.items()}


class Probe:
    """Runs `model`, a copy of the subject's own that may have more nodes, and returns the `watched` values."""

    def __init__(self, subject: Subject, model: ir.Model, watched: Sequence[ir.Value]) -> None:
        onnxruntime()
        self._names = [value.name or "" for value in watched]
        classes = subject.signature.classes if subject.signature else {}
        ignored = subject.signature.ignored_labels() if subject.signature else {}
        self._inputs = describe_inputs(batch_inputs(subject), classes, ignored)
        keys = subject.state_inputs().keys() if subject.signature else set()
        if missing := keys - subject.state.keys():
            raise Error(f"{subject.title}: running it needs its state file, with {listing(sorted(missing), most=3)}.")
        self._state = {key: subject.state[key].numpy() for key in keys}
        model.graph.outputs.extend(value for value in dict.fromkeys(watched) if not value.is_graph_output())
        failing = f"{subject.title}: fails on this data"
        self._session = Session(model, Cpu(), threads=None, fused=False, failing=failing)

    def run(self, batch: Mapping[str, Array]) -> list[Any]:
        feed = self._state | {name: conformed(batch[name], wanted) for name, wanted in self._inputs.items()}
        return self._session.run(feed, self._names)
