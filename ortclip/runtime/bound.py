"""A session whose state stays in the provider's memory from run to run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.backends.rewrites.randomness import COUNTER, PRIME
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT
from ortclip.runtime.batch import BatchChecker, Input
from ortclip.runtime.in_place import after_a_write, updatable_in_place
from ortclip.runtime.memory import Buffer, GpuMemory
from ortclip.runtime.report import Report, read_report
from ortclip.runtime.session import Binding, Failure, Session
from ortclip.tensor_files import TensorData

# A step's report, and whether the step made the loss scale smaller.
Outcome: TypeAlias = tuple[Report, bool]
# A key that is given a buffer lives in that memory, with what the caller writes there.
InitialState: TypeAlias = Mapping[str, TensorData | Buffer]

UNCHANGED = "The step failed on this batch, and the state is unchanged"


def scalar_outputs(graph: ir.Graph, state: Collection[str]) -> dict[str, ir.DataType]:
    """The outputs that are not state."""
    return {
        name: value.dtype
        for value in graph.outputs
        if (name := value.name) and value.dtype and not (name.endswith(NEXT) and name[: -len(NEXT)] in state)
    }


class Bound(Protocol):
    """What a trainer needs of a step that runs: a `BoundStep`, or one whose state is shared out among ranks."""

    session: Session

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]: ...
    def run(self, batch: Mapping[str, Array]) -> None: ...
    def report(self) -> Report: ...
    def outcomes(self, newest: Report) -> Iterable[Outcome]: ...
    def read(self, key: str) -> Array: ...
    def feed(self, key: str) -> Array | Buffer: ...
    def write(self, key: str, array: TensorData) -> None: ...


class BoundStep:
    """State that cannot be updated in place has two buffers, which swap roles after each run."""

    def __init__(self, session: Session, state: InitialState) -> None:
        self.session, self._memory = session, session.memory
        graph, added = session.model.graph, session.added
        self._given, state = set(state), {**added.state, **state}
        if COUNTER not in self._given and COUNTER in state:  # a fixed start would repeat masks after a restart
            state[COUNTER] = np.full_like(added.state[COUNTER], np.random.default_rng().integers(PRIME))
        self._homes = {key: x for key, x in state.items() if isinstance(x, Buffer)}
        self._mirrors = defaultdict(list)
        layouts = {key: (array.shape, array.dtype) for key, array in state.items()}
        for value in graph.inputs:
            if (key := value.name or "") in added.mirrors and value.dtype is not None:
                self._mirrors[added.mirrors[key]].append(key)
                layouts[key] = state[added.mirrors[key]].shape, value.dtype.numpy()
        # A second buffer for a scalar costs nothing, and keeps a run that fails from moving the counters.
        possible = updatable_in_place(graph) if session.provider.in_place else set()
        self._in_place = {key for key, (shape, _) in layouts.items() if key in possible and shape}
        first = self._memory.allocate_all({k: x for k, x in layouts.items() if k not in self._homes}) | self._homes
        doubled = [key for key in layouts if key + NEXT in session.outputs and key not in self._in_place]
        self._buffers = (first, first | self._memory.allocate_all({key: layouts[key] for key in doubled}))
        self._side, self._checker = 0, BatchChecker()
        # What a failed run may have left half written, until it is written again.
        self._spoilt: set[str] = set()
        for key, array in state.items():
            if not isinstance(array, Buffer):
                self.write(key, array)
        self.scalars = {name: np.zeros((), dtype.numpy()) for name, dtype in scalar_outputs(graph, layouts).items()}
        self._bindings = [self._bind(side) for side in (0, 1)]

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        """The batch as `run` takes it."""
        return self._checker(batch, inputs)

    def run(self, batch: Mapping[str, Array]) -> None:
        self._require_whole()
        binding, witness = self._bindings[self._side], self.scalars["loss_scale"]
        witness[()] = np.nan
        try:
            binding.take(batch)
            binding.run()
        except Failure as failure:
            self._assess(failure)
            raise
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
        return self._memory.read(self._buffer(key))

    def feed(self, key: str) -> Array | Buffer:
        """What the next run reads, for another session of this backend to read too. A GPU's stays where it is."""
        return self._buffer(key) if isinstance(self._memory, GpuMemory) else self.read(key)

    def _buffer(self, key: str) -> Buffer:
        if key in self._spoilt:
            self._require_whole()
        return self._buffers[self._side][key]

    def share(self, inputs: Mapping[str, Buffer]) -> None:
        """From now on, these are read from the caller's memory."""
        for binding in self._bindings:
            binding.take(inputs)

    def write(self, key: str, array: TensorData) -> None:
        buffers = self._buffers[self._side]
        array = np.asarray(array, buffers[key].dtype, order="C").reshape(buffers[key].shape)
        with np.errstate(over="ignore"):
            copies = {key: array} | {mirror: array.astype(buffers[mirror].dtype) for mirror in self._mirrors[key]}
        for name, copy in copies.items():
            self._memory.write(buffers[name], copy)
        self._memory.wait()
        self._spoilt.discard(key)

    def bring_home(self) -> None:
        """After a run, for the keys in the caller's memory that could not be updated in place."""
        for key, home in self._homes.items():
            if self._buffer(key) is not home:
                self._memory.put(home, self.read(key))

    def _bind(self, side: int) -> Binding:
        binding, new = self._new_binding(), self._buffers[1 - side]
        binding.take(self._buffers[side])
        binding.give({key + NEXT: buffer for key, buffer in new.items() if key + NEXT in self.session.outputs})
        return binding

    def _new_binding(self) -> Binding:
        binding = self.session.binding()
        binding.give(self.scalars)
        return binding

    def _assess(self, failure: Failure) -> None:
        """Raises if the run may have got as far as its first write in place, as it can when memory runs out."""
        exposed = self._in_place & self._given
        if not exposed or not failure.began:
            return
        graph = self.session.model.graph
        late = after_a_write(graph, exposed | (self._in_place & self.session.added.mirrors.keys()))
        if failure.node is not None:
            operator, name = failure.node
            named = [node for node in graph if node.name == name]
            # A node that the runtime has made itself is judged by its operator.
            kinds = {"MemcpyToHost", "MemcpyFromHost", *(node.op_type for node in late)}
            if set(named).isdisjoint(late) if named else operator not in kinds:
                return
        self._spoilt = exposed
        raise Error(
            "The step failed during the update, so the state may be partly updated. "
            f"Load a checkpoint, or make a new Trainer: {failure.problem}"
        ) from failure

    def _require_whole(self) -> None:
        if self._spoilt:
            raise Error("An earlier step failed during its update. Load a checkpoint, or make a new Trainer.")
