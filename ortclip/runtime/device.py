"""A step whose state and reports stay on a GPU.

A run is only queued. The host waits for it when it next touches the device's memory, at the latest to hand over the
following batch, so it can prepare that batch meanwhile.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.backends.rewrites.randomness import COUNTER, PRIME
from ortclip.backends.rewrites.sizes import require_fixed_sizes
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT, REPORTS
from ortclip.runtime.batch import Input, checked_batch
from ortclip.runtime.bound import BoundStep, Outcome, failure, scalar_outputs
from ortclip.runtime.history import DEPTH, HISTORY, RUNS, add_history
from ortclip.runtime.providers import Provider, onnxruntime
from ortclip.runtime.report import Report, deferred_report
from ortclip.runtime.session import Session

_DLPACK_GPUS = (2, 10)  # CUDA and ROCm
# The runtime captures a graph only after it has run it a few times.
_REHEARSALS = 3


def bind(
    model: ir.Model, state: Mapping[str, Array], provider: Provider, *, threads: int | None, fused: bool | None
) -> BoundStep:
    if provider.capture:
        require_fixed_sizes(model, "Graph capture")
    if provider.device == "cpu":
        return BoundStep(Session(model, provider, threads=threads, fused=fused), state)
    return bind_on_device(model, state, provider, threads=threads, fused=fused)


def bind_on_device(
    model: ir.Model, state: Mapping[str, Array], provider: Provider, *, threads: int | None, fused: bool | None
) -> BoundStep:
    model, columns = model.clone(), list(scalar_outputs(model.graph, state))
    columns += [value.name for value in model.graph.outputs if value.name == LOSS_SCALE + NEXT]
    own = add_history(model, columns)
    session = Session(model, provider, threads=threads, fused=fused)
    if COUNTER in session.added_state:  # no checkpoint holds it, so a fixed start would repeat masks after a restart
        own[COUNTER] = np.asarray(np.random.default_rng().integers(PRIME))
    try:
        return DeviceStep(session, {**state, **own}, columns)
    except Error:
        raise
    except Exception as error:  # the runtime's exceptions share no base
        raise Error(f"The step could not be set up on {provider.name}: {first_line(error)}") from error


class DeviceStep(BoundStep):
    def __init__(self, session: Session, state: Mapping[str, Array], columns: list[str]) -> None:
        self._columns, self._types = columns, {key: array.dtype for key, array in state.items()}
        self._in_flight = False
        self._shared: dict[str, tuple[list[int], int]] = {}
        # The rows that the steps since the last fetch will have, shared with their reports.
        self._page: list[dict[str, Any]] = []
        self._unfetched = 0
        self._outcomes: list[Outcome] = []
        super().__init__(session, state)
        self._on_host = _read_on_host(session)
        self._run_options = [self._options_for(side) for side in (0, 1)]
        self._staged: dict[str, Any] = {}
        if session.provider.capture:
            self._capture(state)

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        """What is on the device already stays there, if it needs no conversion. Only its shape and type are checked."""
        given = batch.items() if isinstance(batch, Mapping) else ()
        resident = {n: v for n, x in given if n in inputs and (v := self._resident(x, inputs[n])) is not None}
        if not resident:
            return checked_batch(batch, inputs)
        # Zeros that nobody writes take no memory.
        stand_ins = {name: np.zeros(value.shape(), inputs[name].dtype) for name, value in resident.items()}
        return checked_batch({**batch, **stand_ins}, inputs) | resident

    def run(self, batch: Mapping[str, Any]) -> None:
        if self._unfetched == DEPTH:
            self._fetch()
        binding = self._bindings[self._side]
        # The caller may reuse its own device memory as soon as this returns, and may not have finished writing it.
        borrowed = bool(self._shared) or not all(isinstance(x, np.ndarray) for x in batch.values())
        try:
            self._in_flight |= borrowed
            self._wait()
            self._hand_over(binding, batch)
            if borrowed and self._staged:
                binding.synchronize_inputs()
            self._in_flight = True
            self.session.runtime.run_with_iobinding(binding, self._run_options[self._side])
        except Exception as error:  # the runtime's exceptions share no base
            raise failure(error) from error
        except BaseException:  # Ctrl-C, before or after the run
            if self._download(RUNS, 1 - self._side) > self._download(RUNS, self._side):
                self._side, self._unfetched = 1 - self._side, self._unfetched + 1
            raise
        self._side, self._unfetched = 1 - self._side, self._unfetched + 1
        if borrowed:
            self._wait()

    def report(self) -> Report:
        page, index = self._page, self._unfetched - 1

        def values() -> dict[str, Any]:
            if not page:
                self._fetch()
            return page[index]

        return deferred_report(values)

    def outcomes(self, newest: Report) -> Iterable[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def read(self, key: str) -> Array:
        return self._download(key, self._side)

    def write(self, key: str, array: Array) -> None:
        self._wait()
        super().write(key, array)

    def value(self, key: str) -> Any:
        self._wait()
        return super().value(key)

    def bind_memory(self, name: str, shape: list[int], address: int) -> None:
        self._shared[name] = shape, address
        super().bind_memory(name, shape, address)

    def _wait(self) -> None:
        if self._in_flight and self.session.provider.queues:
            self._bindings[0].synchronize_outputs()
        self._in_flight = False

    def _hand_over(self, binding: Any, batch: Mapping[str, Any]) -> None:
        for name, x in batch.items():
            if self._staged:
                self._staged[name].update_inplace(x)
            elif isinstance(x, np.ndarray):
                binding.bind_cpu_input(name, x)
            else:
                binding.bind_ortvalue_input(name, x)
        # Binding copies an input to wherever its readers are, so these would stay as they were at the first step.
        for key in self._on_host & self._types.keys():
            binding.bind_ortvalue_input(key, self._buffers[self._side][key])
        for name in self._on_host & self._shared.keys():
            self.bind_memory(name, *self._shared[name])

    def _fetch(self) -> None:
        for row in self.read(HISTORY)[: self._unfetched][::-1].tolist():
            values = dict(zip(self._columns, row, strict=True))
            next_scale = values.pop(LOSS_SCALE + NEXT, values["loss_scale"])
            values |= {name: bool(values[name]) for name in REPORTS[3:]}
            self._page.append(values)
            self._outcomes.append((deferred_report(values.copy), next_scale < values["loss_scale"]))
        self._page, self._unfetched = [], 0

    def _download(self, key: str, side: int) -> Array:
        self._wait()
        value, runtime = self._buffers[side][key], onnxruntime()
        opaque = self.session.provider.name == "web"  # its buffers have no address
        array: Array = np.empty(value.shape(), self._types[key]) if opaque else value.numpy()
        if opaque and array.size:
            runtime.copy_tensors([value], [runtime.OrtValue.ortvalue_from_numpy(array)])
        return array

    def _bind_scalars(self, binding: Any) -> None:
        """They reach the host through the history."""

    def _resident(self, given: Any, wanted: Input) -> Any:
        ort_value = onnxruntime().OrtValue
        try:
            if not isinstance(given, ort_value):
                kind, number = given.__dlpack_device__()
                if kind not in _DLPACK_GPUS or number != self.session.provider.device_id:
                    return None
                given = ort_value.from_dlpack(given.detach().contiguous() if hasattr(given, "detach") else given)
            fits = ir.DataType(given.element_type()).numpy() == wanted.dtype
        except (AttributeError, BufferError, RuntimeError, TypeError):  # it takes the way through the host
            return None
        same_rank = wanted.dims is None or len(wanted.dims) == len(given.shape())
        return given if fits and same_rank and given.device_name() != "cpu" else None

    def _options_for(self, side: int) -> Any:
        options = onnxruntime().RunOptions()
        options.log_severity_level = self.session.run_options.log_severity_level
        if self.session.provider.queues:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        if self.session.provider.capture:  # a graph holds its addresses, and the two sides have different ones
            options.add_run_config_entry("gpu_graph_id", str(side + 1))
        return options

    def _capture(self, state: Mapping[str, Array]) -> None:
        """The runtime repeats the run that it captures, which would apply one batch several times. So rehearse."""
        if self._on_host:
            raise Error(f"Graph capture cannot replay this step: the host reads {listing(sorted(self._on_host))}.")
        for value in self.session.model.graph.inputs:
            if (name := value.name or "") not in state and value.shape is not None and value.dtype is not None:
                self._staged[name] = self._allocate(np.zeros(value.shape.numpy(), value.dtype.numpy()))
                for binding in self._bindings:
                    binding.bind_ortvalue_input(name, self._staged[name])
        for _ in range(2 * _REHEARSALS):
            self.run({})
        self._fetch()
        self._outcomes.clear()
        for buffers in self._buffers:
            for key, array in state.items():
                buffers[key].update_inplace(np.asarray(array, order="C"))


def _read_on_host(session: Session) -> set[str]:
    """The inputs that the runtime wants in host memory. All may be, if it is too old to say."""
    used = {value.name or "" for value in session.model.graph.inputs if value.uses()}
    if not hasattr(session.runtime, "get_input_memory_infos"):
        return used
    places = zip(session.runtime.get_inputs(), session.runtime.get_input_memory_infos(), strict=True)
    return used & {wanted.name for wanted, memory in places if memory is None or memory.name.lower() == "cpu"}
