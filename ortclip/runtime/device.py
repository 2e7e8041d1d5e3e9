"""A step whose state and reports stay on a GPU.

A run is only queued. The host prepares and uploads the next batch meanwhile, and stays at most one step ahead.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ortclip.backends.backend import Backend, DeviceFault
from ortclip.backends.rewrites.fixed_sizes import require_fixed_sizes
from ortclip.errors import Error, listing
from ortclip.format.signature import LOSS_SCALE, NEXT, REPORTS
from ortclip.runtime.batch import Input, checked_batch, describe_inputs
from ortclip.runtime.bound import UNCHANGED, BoundStep, InitialState, Outcome, scalar_outputs
from ortclip.runtime.history import DEPTH, HISTORY, RUNS, add_history
from ortclip.runtime.memory import Buffer, GpuMemory
from ortclip.runtime.providers import onnxruntime
from ortclip.runtime.report import Report, deferred_report
from ortclip.runtime.session import Binding, Failure, Session
from ortclip.runtime.staging import GpuStaging, Staging

_DLPACK_GPUS = (2, 10)  # CUDA and ROCm
# The runtime's pool may still grow in the second run. A side can be captured only if it has run since the pool grew.
_REHEARSALS = 8


def bind(
    model: ir.Model, state: InitialState, provider: Backend, *, threads: int | None, fused: bool | None
) -> BoundStep:
    if provider.capture:
        require_fixed_sizes(model, "Graph capture")
    if not provider.defers_reports:
        return BoundStep(_open(model, provider, threads, fused), state)
    if provider.capture is None and provider.can_capture:
        try:
            return bind_on_device(model, state, provider, threads=threads, fused=fused)
        except DeviceFault:
            raise
        except Error:  # whatever is not the fault of capture comes up again
            provider = replace(provider, capture=False)
    return bind_on_device(model, state, provider, threads=threads, fused=fused)


def bind_on_device(
    model: ir.Model, state: InitialState, provider: Backend, *, threads: int | None, fused: bool | None
) -> BoundStep:
    model, columns = model.clone(), list(scalar_outputs(model.graph, state))
    columns += [value.name for value in model.graph.outputs if value.name == LOSS_SCALE + NEXT]
    own = add_history(model, columns)
    session = _open(model, provider, threads, fused)
    session.added.state |= own
    if session.provider.capture:
        return CapturedStep(session, state, columns, insisted=bool(provider.capture))
    return DeviceStep(session, state, columns)


def _open(model: ir.Model, provider: Backend, threads: int | None, fused: bool | None) -> Session:
    return Session(model, provider, threads=threads, fused=fused, carries_state=True, failing=UNCHANGED)


class DeviceStep(BoundStep):
    def __init__(self, session: Session, state: InitialState, columns: list[str]) -> None:
        self._columns = columns
        self._shared: dict[str, Buffer] = {}
        memory = session.memory
        self._staging = GpuStaging(memory.stream) if isinstance(memory, GpuMemory) else Staging(memory)
        # The rows that the steps since the last fetch will have, shared with their reports.
        self._page: list[dict[str, Any]] = []
        self._unfetched = self._runs = 0
        self._outcomes: list[Outcome] = []
        super().__init__(session, state)
        self._on_host = session.inputs_on_host()
        session.reserve_peak()

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        """What is on the device already stays there, if it needs no conversion. Only its shape and type are checked."""
        if not isinstance(batch, Mapping):
            return super().checked(batch, inputs)
        resident = {n: v for n, x in batch.items() if n in inputs and (v := self._resident(x, inputs[n])) is not None}
        # NumPy cannot read an older runtime's values by itself.
        kind = onnxruntime().OrtValue
        batch = {n: x.numpy() if isinstance(x, kind) and n not in resident else x for n, x in batch.items()}
        if not resident:
            return super().checked(batch, inputs)
        # Zeros that nobody writes take no memory.
        stand_ins = {name: np.zeros(buffer.shape, buffer.dtype) for name, buffer in resident.items()}
        return checked_batch({**batch, **stand_ins}, inputs) | resident

    def run(self, batch: Mapping[str, Any]) -> None:
        self._require_whole()
        binding = self._bindings[self._side]
        self._hand_over(binding, batch)
        if self._unfetched == DEPTH:  # this waits for the last step, so the batch has gone ahead
            self._fetch()
        try:
            binding.run()
        except Failure as failure:
            self._assess(failure)
            raise
        except BaseException:  # Ctrl-C, before or after the run
            if self._memory.read(self._buffers[1 - self._side][RUNS]).item() > self._runs:
                self._advance()
            raise
        self._advance()
        if self._shared:  # the caller may write that memory as soon as this returns
            self._memory.wait()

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

    def share(self, inputs: Mapping[str, Buffer]) -> None:
        self._shared |= inputs
        super().share(inputs)

    def _new_binding(self) -> Binding:
        """The scalars reach the host through the history."""
        return self.session.binding(queued=True)

    def _advance(self) -> None:
        self._side, self._unfetched, self._runs = 1 - self._side, self._unfetched + 1, self._runs + 1

    def _hand_over(self, binding: Binding, batch: Mapping[str, Any]) -> None:
        # The runtime may upload these itself, and from pinned memory it would do so after the caller has it back.
        inputs = {n: x if isinstance(x, Buffer) else x.copy() for n, x in batch.items() if n in (self._on_host or ())}
        inputs |= self._staging.put(self._side, {name: x for name, x in batch.items() if name not in inputs})
        if self._on_host != set() or not self.session.provider.queues:  # the runtime reads outside our stream
            self._memory.wait()
        # Binding copies an input to wherever its readers are, so these would stay as they were at the first step.
        if self._on_host != set():
            kept = self._buffers[self._side] | self._shared
            inputs |= {name: x for name, x in kept.items() if self._on_host is None or name in self._on_host}
        binding.take(inputs)

    def _fetch(self) -> None:
        for row in self.read(HISTORY)[: self._unfetched][::-1].tolist():
            values = dict(zip(self._columns, row, strict=True))
            next_scale = values.pop(LOSS_SCALE + NEXT, values["loss_scale"])
            values |= {name: bool(values[name]) for name in REPORTS[3:]}
            self._page.append(values)
            self._outcomes.append((deferred_report(values.copy), next_scale < values["loss_scale"]))
        self._page, self._unfetched = [], 0

    def _resident(self, given: Any, wanted: Input) -> Buffer | None:
        # Tokens and labels visit the host to be checked: for an index out of range, a GPU's Gather returns zeros.
        if type(given) is np.ndarray or wanted.dtype.kind == "i" or not isinstance(self._memory, GpuMemory):
            return None
        ort_value = onnxruntime().OrtValue
        try:
            if not isinstance(given, ort_value):
                kind, number = given.__dlpack_device__()
                if kind not in _DLPACK_GPUS or number != self.session.provider.device_id:
                    return None
                given = given.detach().contiguous() if hasattr(given, "detach") else given
                # Its maker has the stream that copies it wait for whatever still writes it.
                given = ort_value.from_dlpack(given.__dlpack__(stream=self._memory.stream.uploads.address))
            buffer = Buffer.of_value(given)
        except (AttributeError, BufferError, RuntimeError, TypeError):  # it takes the way through the host
            return None
        same_rank = wanted.dims is None or len(wanted.dims) == len(buffer.shape)
        return buffer if buffer.dtype == wanted.dtype and same_rank and not buffer.on_host else None


class CapturedStep(DeviceStep):
    """Each side is recorded as a graph, which is then replayed.

    If the user has `insisted`, that happens now. If not, it waits for the first batch, and may fail without a word.
    """

    def __init__(self, session: Session, state: InitialState, columns: list[str], *, insisted: bool) -> None:
        super().__init__(session, state, columns)
        if on_host := session.inputs if self._on_host is None else self._on_host:
            raise Error(f"Graph capture cannot replay this step: the host reads {listing(sorted(on_host))}.")
        self._settled = insisted
        if insisted:
            batch = describe_inputs((x for x in session.model.graph.inputs if x.name not in self._buffers[0]), {})
            self._record({name: np.zeros(cast(Any, x.dims), x.dtype) for name, x in batch.items()})

    def run(self, batch: Mapping[str, Any]) -> None:
        if not self._settled:
            with suppress(Error):  # whatever is not the fault of capture comes up again
                self._record(batch)
            self._settled = True
        super().run(batch)

    def share(self, inputs: Mapping[str, Buffer]) -> None:
        raise Error("A captured step cannot be moved to other memory. Pass capture=False.")

    def _record(self, batch: Mapping[str, Any]) -> None:
        """The first runs allocate, which a captured one may not. So rehearse, and then put the state back."""
        saved = {key: np.array(self.read(key)) for key in self._buffers[0] if key not in self.session.added.mirrors}
        try:
            for _ in range(_REHEARSALS):
                super().run(batch)
            for binding in self._bindings:
                binding.capture()
        except BaseException:  # one side may have its graph
            self._bindings = [self._bind(side) for side in (0, 1)]
            raise
        finally:
            # Until it is written back, a second Ctrl-C must not leave the rehearsal's state looking real.
            self._spoilt = set(saved)
            self._side = self._unfetched = self._runs = 0
            self._memory.write(self._buffers[1][RUNS], saved[RUNS])
            for key, array in saved.items():
                self.write(key, array)
