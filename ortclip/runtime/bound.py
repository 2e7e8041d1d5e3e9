"""A session whose state stays in the provider's memory from run to run."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT
from ortclip.runtime.batch import BatchChecker, Input
from ortclip.runtime.in_place import updatable_in_place
from ortclip.runtime.providers import onnxruntime
from ortclip.runtime.report import Report, read_report
from ortclip.runtime.session import Session

# A step's report, and whether the step made the loss scale smaller.
Outcome: TypeAlias = tuple[Report, bool]


def scalar_outputs(graph: ir.Graph, state: Collection[str]) -> dict[str, ir.DataType]:
    """The outputs that are not state."""
    return {
        name: value.dtype
        for value in graph.outputs
        if (name := value.name) and value.dtype and not (name.endswith(NEXT) and name[: -len(NEXT)] in state)
    }


def failure(error: Exception) -> Error:
    return Error(f"The step failed on this batch, and the state is unchanged: {first_line(error)}")


class BoundStep:
    """State that cannot be updated in place has two buffers, which swap roles after each run."""

    def __init__(self, session: Session, state: Mapping[str, Array]) -> None:
        self.session = session
        graph = session.model.graph
        written = {value.name for value in graph.outputs}
        in_place = updatable_in_place(graph) if session.provider.in_place else set()
        first = {key: self._allocate(array) for key, array in state.items()}
        doubled = [key for key in state if key + NEXT in written and key not in in_place]
        self._buffers = (first, first | {key: self._allocate(state[key]) for key in doubled})
        self._side, self._checker = 0, BatchChecker()
        self.scalars = {name: np.zeros((), dtype.numpy()) for name, dtype in scalar_outputs(graph, state).items()}
        self._bindings = [self._bind(old, new, written) for old, new in (self._buffers, self._buffers[::-1])]

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        """The batch as `run` takes it."""
        return self._checker(batch, inputs)

    def run(self, batch: Mapping[str, Array]) -> None:
        binding, witness = self._bindings[self._side], self.scalars["loss_scale"]
        witness[()] = np.nan
        try:
            for name, array in batch.items():
                binding.bind_cpu_input(name, array)
            self.session.runtime.run_with_iobinding(binding, self.session.run_options)
        except Exception as error:  # the runtime's exceptions share no base
            raise failure(error) from error
        except BaseException:
            # Ctrl-C arrives once the run has returned, and by then part of the state has moved in place.
            self._side ^= not np.isnan(witness)
            raise
        self._side ^= 1

    def report(self) -> Report:
        """Of the last run."""
        return read_report(self.scalars)

    def outcomes(self, newest: Report) -> Iterable[Outcome]:
        """Of the runs that the host has learnt of since the last call. Asking never waits for a device."""
        shrank = newest.skipped and LOSS_SCALE in self._buffers[0] and self.read(LOSS_SCALE).item() < newest.loss_scale
        return ((newest, shrank),)

    def read(self, key: str) -> Array:
        """On CPU this is the buffer itself, which the next run overwrites."""
        array: Array = self._buffers[self._side][key].numpy()
        return array

    def value(self, key: str) -> Any:
        """The OrtValue that the next run reads, for another session to read too."""
        return self._buffers[self._side][key]

    def bind_memory(self, name: str, shape: list[int], address: int) -> None:
        """From now on, a float32 input is read from the caller's memory on the provider's device."""
        provider = self.session.provider
        for binding in self._bindings:
            binding.bind_input(name, provider.memory, provider.device_id, np.float32, shape, address)

    def write(self, key: str, array: Array) -> None:
        self._buffers[self._side][key].update_inplace(np.asarray(array, order="C"))

    def _allocate(self, array: Array) -> Any:
        provider, ort_value, shape = self.session.provider, onnxruntime().OrtValue, list(array.shape)
        if provider.device == "cuda":  # the only way that all three of these providers have
            return ort_value.ortvalue_from_numpy(np.asarray(array, order="C"), provider.memory, provider.device_id)
        if provider.name == "web":  # only the session has an allocator
            value = self.session.runtime.create_ortvalue_from_shape_and_type(shape, array.dtype, provider.memory)
        else:
            value = ort_value.ortvalue_from_shape_and_type(shape, array.dtype)
        value.update_inplace(np.asarray(array, order="C"))
        return value

    def _bind(self, old: Mapping[str, Any], new: Mapping[str, Any], written: set[str | None]) -> Any:
        binding = self.session.runtime.io_binding()
        for key, value in old.items():
            binding.bind_ortvalue_input(key, value)
            if key + NEXT in written:
                binding.bind_ortvalue_output(key + NEXT, new[key])
        self._bind_scalars(binding)
        return binding

    def _bind_scalars(self, binding: Any) -> None:
        for name, array in self.scalars.items():
            binding.bind_output(name, "cpu", 0, array.dtype, [], array.ctypes.data)
