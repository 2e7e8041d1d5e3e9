"""The one way to open a model in ONNX Runtime, and to run it."""

import functools
import itertools
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.backends.backend import Backend, Fused, Request
from ortclip.backends.cpu.backend import Cpu
from ortclip.backends.graph_optimizers import unsafe_optimizers
from ortclip.backends.stream import Handle
from ortclip.errors import Error, first_line
from ortclip.files import REPLACES_MAPPED_FILES, Array
from ortclip.graph.io import is_large, write_model
from ortclip.graph.liveness import peak_bytes
from ortclip.runtime.memory import Buffer, GpuMemory, Memory, OpaqueMemory
from ortclip.runtime.providers import did_not_start, onnxruntime, plugin_device, runtime_version, stream_of
from ortclip.runtime.size_guard import ExtentGuard, Shapes
from ortclip.runtime.weights import lend_weights, serialized_without

_FATAL_ONLY = 4  # errors arrive as exceptions, and the log would print them a second time
_REGISTERING = threading.Lock()
_KEPT_BACKWARD = ". Its gradient operators need onnxruntime-training. For any other, transform without keep_backward."
_FAILED_NODE = re.compile(r"while running (\S+) node\. Name:'(.*?)' Status Message")
# One queued run in so many waits. Only then does the runtime give back the pinned memory that its kernels have taken.
_MOST_QUEUED = 64
_BFLOAT16 = ir.DataType.BFLOAT16
# An empty tensor may have no address, and the runtime wants one.
_NOWHERE = np.zeros(2)


class Failure(Error):
    """A run that the runtime did not finish."""

    def __init__(self, what: str, cause: Exception | str = "", *, began: bool = True) -> None:
        self.problem = first_line(cause) if isinstance(cause, Exception) else cause
        super().__init__(f"{what}: {self.problem}" if self.problem else what)
        # Whether any node may have run, and the operator and the name of the one that failed.
        self.began, self.node = began, found.groups() if (found := _FAILED_NODE.search(str(cause))) else None


class Session:
    """A model on one provider, with the rewrites and kernels that suit it.

    `fused` is None to use kernels where there are some, and True to insist. `carries_state` lets the backend add state.
    A model that calls a `library` of custom operators already is run as it is, and so is any with `as_is`.
    `failing` begins the message of a run that fails.
    """

    def __init__(
        self,
        model: ir.Model,
        provider: Backend,
        *,
        threads: int | None,
        fused: bool | None,
        carries_state: bool = False,
        library: str | None = None,
        as_is: bool = False,
        failing: str = "The model failed on this batch",
    ) -> None:
        self.provider, self.failing, self._threads, self._kernels = provider, failing, threads, fused
        self._stream = stream_of(provider)
        request = Request(threads=threads, fused=fused, carries_state=carries_state, run=self._run_once)
        with self._stream.selected() if self._stream else nullcontext():
            self.added = Fused(model, library) if library or as_is else provider.prepare(model, request)
            # The model as it runs: adapted, fused and inlined.
            self.model = self.added.model
            if provider.capture is None:
                captures = carries_state and provider.captures_unasked(self.model, runtime_version())
                self.provider = provider = replace(provider, capture=captures)
            self.runtime: Any = self._open(provider.provider_options(model))
        self.fused = self.added.library is not None
        self.inputs = {value.name or "" for value in self.model.graph.inputs}
        self.outputs = {value.name or "": value.dtype for value in self.model.graph.outputs}
        self.memory = self._memory()
        self.run_options, self._runs = self._run_options({}), itertools.count(1)
        limit = None if library or as_is else provider.most_elements
        self._guard = ExtentGuard(model, self.model, limit) if limit else None
        # The inputs whose shapes the guard and the arena depend on, with the most that each axis has had.
        self._largest: dict[str, tuple[int, ...]] = {
            value.name or "": ()
            for value in self.model.graph.inputs
            if (limit or provider.arena) and not (value.shape is not None and value.shape.is_static())
        }
        self._watches_sizes = bool(self._guard or self._largest)
        if (placed := self._placement()) is not None:
            provider.check_placement(placed[0].total(), placed[1])

    def run(self, feeds: Mapping[str, Array | Buffer], outputs: Sequence[str] | None = None) -> list[Any]:
        """Runs the model once, and returns arrays. Feeds that it does not take are ignored."""
        feeds = {name: x for name, x in feeds.items() if name in self.inputs}
        names = list(self.outputs if outputs is None else outputs)
        plain = not any(isinstance(x, Buffer) or x.dtype == _BFLOAT16.numpy() for x in feeds.values())
        if plain and all(self.outputs[name] != _BFLOAT16 for name in names):  # only this way has text and sequences
            return self.run_plain(feeds, names)
        self.memory.wait()  # for whatever still writes a buffer
        binding = Binding(self)
        binding.take(feeds)
        binding.leave(dict.fromkeys(names), on_host=True)
        binding.run()
        arrays = dict(zip(dict.fromkeys(names), binding.arrays(), strict=True))
        return [arrays[name] for name in names]

    def run_plain(self, feeds: Mapping[str, Any], outputs: list[str]) -> list[Any]:
        """`run` for a caller that knows its feeds to be the model's inputs, as arrays, and all types to be NumPy's."""
        if self._watches_sizes:
            self._admit({name: x.shape for name, x in feeds.items()})
        return self._attempt(self.runtime.run, outputs, feeds, self.run_options)  # type: ignore[no-any-return]

    def beside(self, model: ir.Model) -> "Session":
        """Another model on the same device, with kernels if this one may have them."""
        fused = False if self._kernels is False else None
        return Session(model, replace(self.provider, capture=False), threads=self._threads, fused=fused)

    def binding(self, *, queued: bool = False) -> "Binding":
        """A `queued` run may return before the device is done."""
        unsynchronized = {"disable_synchronize_execution_providers": "1"}
        return Binding(self, self._run_options(unsynchronized) if queued and self.provider.queues else None)

    def reserve_peak(self) -> None:
        """With fixed sizes, makes the runtime's pool start as one block that holds a whole run.

        Left alone it takes a block for each tensor, which the driver rounds up to 2 MiB and no neighbour can join.
        """
        allocate = getattr(self.runtime, "create_ortvalue_from_shape_and_type", None)  # older runtimes lack it
        if allocate and self.fused and self.provider.arena and not self._largest:
            with self.memory.selected(), suppress(Exception):  # the first run tells if memory is short
                allocate([peak_bytes(self.model.graph)], np.uint8, self.provider.device, self.provider.device_id)

    def nodes_on_host(self) -> dict[str, int] | None:
        """By operator. None on the CPU, and where the runtime does not tell."""
        placed = self._placement()
        return None if placed is None else dict(placed[1])

    def inputs_on_host(self) -> set[str] | None:
        """Those that a device's provider wants in the host's memory. None if the runtime is too old to say."""
        if self.provider.device == "cpu":
            return set()
        if not hasattr(self.runtime, "get_input_memory_infos"):
            return None
        used = {value.name for value in self.model.graph.inputs if value.uses()}
        places = zip(self.runtime.get_inputs(), self.runtime.get_input_memory_infos(), strict=True)
        return {x.name for x, memory in places if x.name in used and (memory is None or memory.name.lower() == "cpu")}

    def _attempt(self, run: Callable[..., Any], *arguments: Any, runs: bool = True) -> Any:
        try:
            if self._stream is None:
                return run(*arguments)
            with self.memory.selected():
                return run(*arguments)
        except Exception as error:  # the runtime's exceptions share no base
            raise Failure(self.failing, error, began=runs) from error

    def _admit(self, shapes: Shapes) -> bool:
        """Raises if the inputs are too large. Returns whether they have outgrown those of all earlier runs."""
        if self._guard:
            self._guard.check(shapes)
        outgrown = False
        for name in shapes.keys() & self._largest.keys():
            old = self._largest[name]
            self._largest[name] = new = tuple(map(max, itertools.zip_longest(old, shapes[name], fillvalue=0)))
            outgrown |= bool(old) and new != old
        return outgrown

    def _run_once(
        self, model: ir.Model, feeds: Sequence[Mapping[str, Array]], library: str | None
    ) -> list[list[Array]]:
        provider = replace(self.provider, capture=False) if library else Cpu()
        session = Session(model, provider, threads=1, fused=False, library=library, failing="A trial failed")
        return [session.run({name: np.asarray(x, order="C") for name, x in feed.items()}) for feed in feeds]

    def _open(self, settings: dict[str, str]) -> Any:
        provider, model = self.provider, self.model
        if self._stream and provider.queues:
            settings |= {"has_user_compute_stream": "1", "user_compute_stream": str(self._stream.address)}
        try:
            start = functools.partial(
                onnxruntime().InferenceSession,
                sess_options=(options := self._session_options()),
                providers=None if provider.plugin else [(provider.runtime_name, settings)],
                enable_fallback=0,
                disabled_optimizers=[
                    *unsafe_optimizers(model),
                    *provider.disabled_optimizers,
                    *self.added.disabled_optimizers,
                ],
            )
            if is_large(model) and (REPLACES_MAPPED_FILES or not provider.borrows_weights):
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    write_model(model, Path(folder, "model.onnx"))
                    runtime = start(str(Path(folder, "model.onnx")))
            else:
                lent = lend_weights(model, options, self.added.read_in_place) if provider.borrows_weights else {}
                runtime = start(serialized_without(model, lent))
                runtime.lent = lent  # it reads their memory for as long as it lives
        except Exception as error:  # the runtime's exceptions share no base
            kept = any(node.domain == "com.microsoft" and "Grad" in node.op_type for node in model.graph)
            problem = first_line(error) + (_KEPT_BACKWARD if kept else "")
            raise Error(f"ONNX Runtime cannot load the model on {provider.name}: {problem}") from error
        if provider.runtime_name not in runtime.get_providers():
            raise Error(did_not_start(provider))
        return runtime

    def _session_options(self) -> Any:
        provider, options = self.provider, onnxruntime().SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = self._threads or 0
        # Threads that spin between runs would starve whatever prepares the next batch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(provider.device != "cpu")))
        for name, value in provider.session_options(self.added).items():
            setattr(options, name, getattr(type(getattr(options, name)), value) if isinstance(value, str) else value)
        if provider.plugin:
            options.add_provider_for_devices([plugin_device(provider.name, provider.plugin)], {})
        if self.added.library:
            with _REGISTERING:
                options.register_custom_ops_library(self.added.library)
        return options

    def _run_options(self, entries: Mapping[str, str]) -> Any:
        options = onnxruntime().RunOptions()
        options.log_severity_level = _FATAL_ONLY
        # With -1 the runtime captures no graph itself. Unset, it would cost a C++ exception in every run, or 30 µs.
        for key, value in {"gpu_graph_id": "-1", **entries}.items():
            options.add_run_config_entry(key, value)
        return options

    def _memory(self) -> Memory:
        if self._stream:
            return GpuMemory(self._stream)
        return Memory() if self.provider.device == "cpu" else OpaqueMemory(self.runtime, self.provider.device)

    def _placement(self) -> tuple[Counter[str], Counter[str]] | None:
        """The operators on the device, and those on the host."""
        if self.provider.device == "cpu" or not hasattr(self.runtime, "get_provider_graph_assignment_info"):
            return None
        placed = Counter[str](), Counter[str]()
        for part in self.runtime.get_provider_graph_assignment_info():
            placed[part.ep_name == Cpu.runtime_name].update(node.op_type for node in part.get_nodes())
        return placed


class Binding:
    """Where a session reads its inputs and writes its outputs, until it is told otherwise."""

    def __init__(self, session: Session, options: Any = None) -> None:
        self._session, self._options = session, options or session.run_options
        self._inner = session.runtime.io_binding()
        knows_vendors = hasattr(onnxruntime().OrtDevice, "device_vendor_id")
        self._device = session.provider.memory(knows_vendors), session.provider.device_id
        self._held: tuple[dict[str, Buffer], dict[str, Buffer]] = {}, {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._graph: Handle | None = None

    def take(self, inputs: Mapping[str, Any]) -> None:
        """Arrays, buffers or the runtime's own values. One that is not where its readers are is copied there now."""
        self._session._attempt(self._take, inputs, runs=False)

    def give(self, outputs: Mapping[str, Buffer | Array]) -> None:
        for name, x in outputs.items():
            self._place(name, x, output=True)

    def leave(self, outputs: Iterable[str], *, on_host: bool = False) -> None:
        """The runtime allocates these, and `values` returns them. Such a binding is for one run."""
        for name in outputs:
            self._inner.bind_output(name, *(("cpu", 0) if on_host else self._device))

    def run(self) -> None:
        session = self._session
        if self._graph and session._stream:
            session._attempt(session._stream.replay, self._graph)
            return
        if session._watches_sizes and session._admit(self._shapes) and (arena := session.provider.arena):
            self._release(arena)
        options = self._options if next(session._runs) % _MOST_QUEUED else session.run_options
        session._attempt(session.runtime.run_with_iobinding, self._inner, options)

    def capture(self) -> None:
        """From now on, `run` replays a graph, with the addresses that are bound now. The binding is a queued one.

        Earlier runs must have grown the session's pool, which keeps its blocks since the sizes are fixed.
        The runtime's own capture would forbid every other thread to allocate, and would belong to this thread.
        """
        session = self._session
        if session._stream is None:  # Triton's interpreter, which goes on running each node
            return
        queue = functools.partial(session.runtime.run_with_iobinding, self._inner, self._options)
        try:
            self._graph = session._stream.capture(queue)
        except Exception as error:  # the runtime's exceptions share no base
            raise Failure("The step could not be captured as a graph", error, began=False) from error

    def values(self) -> list[Any]:
        """The runtime's own, in the order in which they were bound."""
        return list(self._inner.get_outputs())

    def arrays(self) -> list[Any]:
        """The outputs that were left on the host."""
        if _BFLOAT16 in self._session.outputs.values():  # which the runtime cannot give to NumPy
            return [Buffer.of_value(value).as_array() for value in self.values()]
        return list(self._inner.copy_outputs_to_cpu())

    def _take(self, inputs: Mapping[str, Any]) -> None:
        for name, x in inputs.items():
            if name in self._session._largest:
                self._shapes[name] = x.shape if isinstance(x, Buffer | np.ndarray) else tuple(x.shape())
            if type(x) is np.ndarray and x.dtype.kind != "V":
                self._inner.bind_cpu_input(name, x)
            elif isinstance(x, Buffer | np.ndarray):
                self._place(name, x, output=False)
            else:
                self._inner.bind_ortvalue_input(name, x)

    def _release(self, arena: str) -> None:
        """The pool's blocks are too small now. It frees them only at the end of a run, so stop one before it begins."""
        options = self._session._run_options({"memory.enable_memory_arena_shrinkage": arena})
        options.terminate = True
        with self._session.memory.selected(), suppress(Exception):
            self._session.runtime.run_with_iobinding(self._inner, options)

    def _place(self, name: str, x: Buffer | Array, *, output: bool) -> None:
        inner = self._inner
        buffer = self._held[output][name] = x if isinstance(x, Buffer) else Buffer.of_array(x)
        if buffer.address is None:
            (inner.bind_ortvalue_output if output else inner.bind_ortvalue_input)(name, buffer.owner)
            return
        # NumPy's types where it has them, since older runtimes take nothing else.
        kind = int(_BFLOAT16) if buffer.dtype == _BFLOAT16.numpy() else buffer.dtype
        device = ("cpu", 0) if buffer.on_host else self._device
        address = buffer.address or _NOWHERE.ctypes.data
        (inner.bind_output if output else inner.bind_input)(name, *device, kind, list(buffer.shape), address)
