"""Runs a step, batch after batch."""

import functools
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ortclip import validate
from ortclip.backends.backend import Backend
from ortclip.errors import Error, first_line, suggestion
from ortclip.files import Array, PathLike
from ortclip.fit.accumulation import closed_window
from ortclip.fit.evaluation import Evaluation, Inference
from ortclip.fit.fair_lock import locked
from ortclip.fit.indices import ComputedIndices
from ortclip.fit.live_state import LiveState
from ortclip.format.signature import PREFIX
from ortclip.graph.gc_pause import without_collecting
from ortclip.optim.accumulate import POSITION
from ortclip.optim.ema import served_key
from ortclip.optim.optimizers import check_hyperparameter
from ortclip.optim.schedules import TOTAL
from ortclip.options import Options, built, option
from ortclip.runtime.batch import check_finite, conformed, describe_inputs
from ortclip.runtime.bound import Bound
from ortclip.runtime.device import bind
from ortclip.runtime.providers import candidates
from ortclip.runtime.report import Report
from ortclip.runtime.session import Session
from ortclip.serving.decoding import GreedySearch
from ortclip.tensor_files import TensorData
from ortclip.transforms.adapter_export import write_adapter
from ortclip.transforms.export import write_export
from ortclip.transforms.step import Step, open_step, read_state

# How many updates in a row may be skipped with no smaller loss scale left to try.
PATIENCE = 100

_log = logging.getLogger("ortclip")
_T = TypeVar("_T")


@dataclass(frozen=True)
class RuntimeOptions(Options):
    provider: str = option("auto", "auto, cuda, rocm, migraphx, web or cpu.", section="Runtime")
    device_id: int = option(0, "Which GPU.", least=0)
    threads: int | None = option(None, "Default: one per core, shared among the ranks.", least=1)
    fused: bool | None = option(None, "Use the compiled kernels. Default: where they exist.")
    capture: bool | None = option(None, "Replay the step as one CUDA graph. Default: where it can be.")

    def session(self, model: ir.Model, *, as_is: bool = False) -> Session:
        """For a model that does not train."""
        start = functools.partial(Session, model, threads=self.threads, fused=self.fused, as_is=as_is)
        return _on_first_that_starts(candidates(self.provider, self.device_id, capture=False), start)


def _on_first_that_starts(backends: list[Backend], start: Callable[[Backend], _T]) -> _T:
    for backend in backends[:-1]:
        try:
            return start(backend)
        except Error as error:
            warnings.warn(f"{error} Trying the next provider.", stacklevel=4)
    return start(backends[-1])


class Trainer:
    """Trains a step on one provider. The state stays in that provider's memory; only batches and scalars cross.

    `provider` is "auto" (CUDA, then AMD's, then CPU) or a name, which then never falls back. The other options are
    `device_id`, `threads`, `fused` and `capture`. For the last two, True insists and False forbids.
    Any thread may call it. Calls take turns, so each sees the state between two steps.
    """

    @without_collecting()
    def __init__(self, step: Step | PathLike, provider: str = RuntimeOptions.provider, **options: Any) -> None:
        chosen = built("Trainer", RuntimeOptions, {"provider": provider, **options})
        if not isinstance(step, Step | str | os.PathLike):
            raise Error(
                f"Trainer takes the result of ortclip.transform, or a step's path, not a {type(step).__name__}."
            )
        backends = candidates(provider, chosen.device_id, chosen.capture)
        step = step if isinstance(step, Step) else open_step(step)
        self._bound = _on_first_that_starts(backends, functools.partial(self._bind, step, chosen))
        self.live = LiveState(step, self._bound)
        self.lock, self._step, self._keys, self._inputs = (
            self.live.lock,
            self.live.step,
            self.live.keys,
            self.live.inputs,
        )
        self._indices = ComputedIndices(step.model, self._inputs)
        self._may_lack_length = PREFIX + TOTAL in self._keys
        self._in_doubt = step.signature.evaluation.in_doubt
        self._threads = chosen.threads
        _log.info("Training on %s.", self.provider)

    def __repr__(self) -> str:
        return f"<ortclip.Trainer on {self.provider}, {'fused' if self.fused else 'portable'}>"

    @property
    def provider(self) -> str:
        """The provider that the step runs on: "cuda", "rocm", "migraphx", "web" or "cpu"."""
        return self._bound.session.provider.name

    @property
    def fused(self) -> bool:
        """Whether compiled kernels are in use."""
        return self._bound.session.fused

    @locked
    def step(self, batch: Mapping[str, Any]) -> Report:
        """Runs one batch. A batch that is refused, or on which the model fails, changes nothing."""
        self._require_length()
        arrays = self._bound.checked(batch, self._inputs)
        self._admit(arrays)
        self._bound.run(arrays)
        return self._report()

    @locked
    def flush(self) -> Report | None:
        """Applies an open accumulation window now, as a shorter one. None if there is none. The loss is NaN."""
        if POSITION not in self._keys or not self._bound.read(POSITION):
            return None
        return self._close_window()

    @locked
    def predict(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        """The model's outputs by name, in inference mode. Those that need labels are left out if there are none."""
        return self._inference.predict(batch)

    @locked
    def evaluate(
        self, batches: Mapping[str, Any] | Iterable[Mapping[str, Any]], *, speech: GreedySearch | None = None
    ) -> Evaluation:
        """The step's loss and the task's measures, over one batch or several, in inference mode. It changes nothing."""
        if not isinstance(batches, Iterable) or isinstance(batches, str):
            raise Error(f"evaluate takes a batch or an iterable of batches, not a {type(batches).__name__}.")
        return self._inference.evaluate([batches] if isinstance(batches, Mapping) else batches, self.live.ranks, speech)

    @locked
    def weights(self) -> dict[str, Array]:
        """Float32 copies of the trainable parameters."""
        return {name: self._bound.read(name).copy() for name in self._step.parameters}

    @locked
    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some or all parameters and running statistics, by name. The optimizer's state stays."""
        validate.instance("weights", weights, Mapping)
        signature, arrays = self._step.signature, {}
        known = dict.fromkeys((*signature.parameters, *signature.statistics))
        declared = describe_inputs((value for value in self._step.model.graph.inputs if value.name in known), {})
        for name, given in weights.items():
            if name not in known:
                why = (
                    f"is frozen ({signature.frozen[name]})" if name in signature.frozen else "is no weight of this step"
                )
                raise Error(f"{name!r} {why}. {suggestion(name, known)}")
            arrays[name] = conformed(given, declared[name])
            check_finite(name, arrays[name])
        for name, array in arrays.items():
            for key in {name, served_key(name, self._keys)}:  # an average starts again from here
                self._bound.write(key, array)

    @locked
    def state(self) -> dict[str, Array]:
        """Copies of everything that a checkpoint holds."""
        return {key: self.live.view(key).copy() for key in self._keys}

    @locked
    def set(self, **hyperparameters: float) -> None:
        """Changes hyperparameters from the next step on: `set(lr=1e-4)`, or `set(**{"group0/lr": 1e-2})`."""
        known = [key.removeprefix(PREFIX) for key in self._step.signature.hyperparameters]
        for name, value in hyperparameters.items():
            if name not in known:
                raise Error(f"This step has no hyperparameter {name!r}. {suggestion(name, known)}")
            check_hyperparameter(name.rpartition("/")[2], value)
        for name, value in hyperparameters.items():
            self._bound.write(PREFIX + name, np.array(value, self._bound.read(PREFIX + name).dtype))

    def save(self, path: PathLike, properties: Mapping[str, Any] | None = None) -> None:
        """Writes a checkpoint, which is a state file. An older one is replaced only once the new one is whole.

        `properties` are the caller's own, such as an epoch: anything that JSON can hold.
        """
        self.live.save(path, {} if properties is None else {"properties": _as_json(properties)}, together=False)

    def load(self, path: PathLike) -> dict[str, Any]:
        """Continues from a checkpoint of this step, and returns the properties that it was saved with."""
        entries: dict[str, Any] = {}

        def read() -> dict[str, TensorData]:
            state, found = read_state(self._step, path)
            entries.update(found)
            return state

        self.live.adopt(read)
        properties = self.live.ranks.on_first(lambda: entries.get("properties"))
        return properties if isinstance(properties, dict) else {}

    @locked
    def export(self, path: PathLike) -> None:
        """Writes the original model, with its own inputs, outputs and opset, and the trained weights."""
        write_export(self._step, self.live.weight_views(), path)

    @locked
    def export_adapter(self, path: PathLike) -> None:
        """Writes the adapters alone: a folder in PEFT's format, or NAME.onnx_adapter with NAME.base.onnx."""
        write_adapter(self._step, self.live.weight_views(), path)

    def _bind(self, step: Step, options: RuntimeOptions, backend: Backend) -> Bound:
        return bind(step.model, step.state, backend, threads=options.threads, fused=options.fused)

    def _close_window(self) -> Report:
        closed = closed_window(self._step, {key: self.live.view(key) for key in self._keys}, self._threads)
        self.live.restore({key: closed.read(key) for key in self._keys})
        return closed.report()

    @functools.cached_property
    def _inference(self) -> Inference:
        return self.live.inference()

    def _admit(self, arrays: Mapping[str, Any]) -> None:
        """Looks at what the model makes of a checked batch, where the graph alone does not say that it is sound."""
        self._indices.check(arrays)
        if self._in_doubt and (found := self._inference.misreadings(arrays, only_in_doubt=True)):
            raise Error(found[0])
        self._in_doubt = False

    def _require_length(self) -> None:
        if self._may_lack_length and not self._bound.read(PREFIX + TOTAL):
            raise Error(
                "The schedule has no total, and only ortclip.train knows the run's length. "
                f"Give it one, or call trainer.set({TOTAL}=UPDATES)."
            )
        self._may_lack_length = False  # reading waits for a GPU, so it is done once

    def _report(self) -> Report:
        report = self._bound.report()
        for earlier, scale_shrank in self._bound.outcomes(report):
            self._watch_for_stall(earlier, scale_shrank)
        return report

    def _watch_for_stall(self, report: Report, shrank: bool) -> None:
        if report.updated:
            self.live.stalled = 0
        elif report.skipped:
            self.live.stalled = 0 if shrank else self.live.stalled + 1
            if self.live.stalled >= PATIENCE:
                self.live.stalled = 0
                raise Error(
                    f"{PATIENCE} updates in a row were skipped for overflow at a loss scale of {report.loss_scale:g}, "
                    "which can go no lower. The weights are intact. Check the data for NaN, inf and batches without "
                    "labels; or try a lower learning rate, a dynamic loss scale with a lower floor, "
                    "precision bf16 or fp32, or keep_fp32 for the layer that overflows."
                )


def _as_json(properties: Mapping[str, Any]) -> Any:
    validate.instance("properties", properties, Mapping)
    try:
        return json.loads(json.dumps(dict(properties), allow_nan=False, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise Error(f"properties must be finite numbers, strings, lists and dicts ({first_line(error)}).") from error
