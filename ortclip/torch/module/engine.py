"""Drives torch.compile for ORTModule, so that nothing stays in PyTorch without the user's hearing of it."""

import enum
import functools
import itertools
import logging
import re
import threading
import types
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

import torch

from ortclip.errors import first_line
from ortclip.torch import internals
from ortclip.torch.internals import dynamo_config
from ortclip.torch.module.backend import Notes, compile_graph
from ortclip.torch.module.comparison import COMPARING
from ortclip.torch.module.composites import SIZING_KERNELS
from ortclip.torch.module.debug import DebugOptions
from ortclip.torch.module.diversion import diverted, undiverted
from ortclip.torch.module.program import Program
from ortclip.torch.module.recording_check import checked
from ortclip.torch.versions import why_unsupported

# Beyond these, compiling would cost more than it gains: graphs of one function, and calls in a row that each made one.
_MOST_GRAPHS, _MOST_WASTED = 64, 8
# They hold in the calling thread, and only during a call.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "rewrite_assert_with_torch_assert": False,  # or `assert` would raise a RuntimeError
    "specialize_float": True,  # or each would be an input, and no fusion would know its value
    "allow_unspec_int_on_nn_module": True,  # a counter of steps needs no graph for each
    "use_numpy_random_stream": True,  # or NumPy's seed would count for nothing
    "allow_rnn": True,
    "capture_dynamic_output_shape_ops": True,
    "optimize_ddp": False,  # it would cut the graph at each bucket
    "accumulated_recompile_limit": 2**31,  # it would count the graphs of all modules of a class
}
_LOG_LEVELS = ("debug", "info", "warning", "info_once", "warning_once")  # transformers adds the last two
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
# The module, arguments and keyword arguments of the compiled call in progress.
_CALL = ContextVar[tuple[Any, ...]]("call", default=())
# Dynamo compiles one frame at a time.
_WHILE_COMPILING = ExitStack()
_SERIALS = itertools.count()


class _Way(enum.Enum):
    ONE_GRAPH = enum.auto()
    GRAPH_BREAKS = enum.auto()
    # The module's code runs in PyTorch, and each layer that it calls is compiled by itself.
    BY_LAYER = enum.auto()


class _Unfit(Exception):
    """The module's one graph cannot be lowered."""


class Engine:
    def __init__(self, module: torch.nn.Module, options: DebugOptions, fallback: bool) -> None:
        self.module, self.notes = module, Notes("ORTModule", type(module).__name__, options, fallback)
        self._compiled: dict[tuple[torch.nn.Module, bool], _Compiled] = {}
        self._lock, self._unsupported = threading.RLock(), why_unsupported()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.notes.gathering(self._call, self.module, True, args, kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs Python code as it is. Wherever that calls the module or one of its layers, the runtime takes over."""
        return self.notes.gathering(self._by_layer, self.module, True, functools.partial(function, *args, **kwargs))

    def _by_layer(self, module: torch.nn.Module, itself: bool, function: Callable[[], Any]) -> Any:
        # A layer without parameters or layers of its own does too little to repay a graph.
        layers = [m for m in module.modules() if m is not module and [*m.children(), *m.parameters(False)]]
        with self._lock, diverted([module] * itself + layers, self._forward):
            return function()

    def _forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with undiverted(module):
            return self._call(module, False, args, kwargs)

    def _call(self, module: torch.nn.Module, hooks: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        eager, name = functools.partial(module if hooks else module.forward, *args, **kwargs), type(module).__name__
        if COMPARING.get():  # an outer ORTModule wants PyTorch's answer
            return eager()
        if transform := internals.active_transform():
            self.notes.tell(f"some calls of {name}: it is called under {transform}")
            return eager()
        if self._unsupported:
            self.notes.tell(f"all of it: {self._unsupported}")
            return eager()
        if (compiled := self._compiled.get((module, hooks))) is None:
            compiled = self._compiled[module, hooks] = _Compiled(self.notes, hooks)
        mode, note = (module.training, torch.is_grad_enabled()), None
        way = compiled.ways.get(mode, _Way.ONE_GRAPH)
        if way is _Way.ONE_GRAPH:
            try:
                return compiled.as_one_graph(module, args, kwargs)
            except Exception as error:
                way, note = self._way_round(module, error)
                if mode not in compiled.ways and _sets_itself_up(error):
                    way, note, compiled.ways[mode] = _Way.ONE_GRAPH, None, _Way.ONE_GRAPH
        if way is not _Way.ONE_GRAPH and note and not self.notes.fallback:
            self.notes.tell(note)
        if way is _Way.GRAPH_BREAKS:
            result = compiled.with_graph_breaks(module, args, kwargs)
        else:
            result = self._by_layer(module, False, eager) if way is _Way.BY_LAYER else eager()
        if note:  # only now, since a call that PyTorch refuses too says nothing of the module
            compiled.ways[mode] = way
            self.notes.tell(note)
        return result

    def _way_round(self, module: torch.nn.Module, error: Exception) -> tuple[_Way, str | None]:
        """How to serve a call that one graph has failed, and what to tell the user."""
        name = type(module).__name__
        if not isinstance(error, _Unfit | internals.RecompileLimit) and not internals.is_from_compiling(error):
            # Nothing has changed yet. The call runs again in PyTorch, where the module's own code may catch this.
            return _Way.ONE_GRAPH, f"some calls of {name}: an operator raised {type(error).__name__}"
        # Dynamo resumes in no code of torch.nn, so after a graph break it would leave all of a Sequential to PyTorch.
        resumes = isinstance(error, internals.GRAPH_BREAKS) and not type(module).forward.__module__.startswith("torch.")
        way = _Way.GRAPH_BREAKS if resumes else _Way.BY_LAYER
        return way, f"The Python code of {name}. {_explained(error, self.notes)}"


class _Compiled:
    """A module's call, or its `forward` alone, under torch.compile."""

    def __init__(self, notes: Notes, hooks: bool) -> None:
        self.ways: dict[tuple[bool, bool], _Way] = {}
        self._notes, self._wasted = notes, 0
        logs = {getattr(logging.Logger, level) for level in _LOG_LEVELS if hasattr(logging.Logger, level)}
        settings = _SETTINGS | {"ignore_logging_functions": logs}
        # After a graph break, part of the call has happened, so a failure of Dynamo's must not end it.
        self._strict, self._lenient = (dynamo_config.patch(settings | {"suppress_errors": x}) for x in (False, True))
        self._whole = _compile(hooks, functools.partial(_compile_whole, notes, hooks), fullgraph=True)
        self._piecewise = _compile(hooks, functools.partial(compile_graph, notes, notes.tell), fullgraph=False)

    def as_one_graph(self, *call: Any) -> Any:
        """Dynamo raises here where it would break the graph, or give up, and does so before the call has any effect."""
        if self._wasted >= _MOST_WASTED:
            self._wasted = 0
            raise internals.RecompileLimit
        graphs = self._notes.graphs
        result = _under(self._strict, self._whole, call)
        self._wasted = self._wasted + 1 if self._notes.graphs > graphs else 0
        return result

    def with_graph_breaks(self, *call: Any) -> Any:
        return _under(self._lenient, self._piecewise, call)


def _compile_whole(notes: Notes, hooks: bool, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    program = compile_graph(notes, _give_up, graph, inputs)
    if not (isinstance(program, Program) and notes.options.compare and torch.is_grad_enabled()):
        return program
    module, args, kwargs = _CALL.get()
    return checked(program, module, functools.partial(module if hooks else module.forward, *args, **kwargs), _give_up)


def _under(settings: Any, compiled: Callable[..., Any], call: tuple[Any, ...]) -> Any:
    outer, fast_path = _CALL.set(call), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # in inference, it would hide a whole transformer layer from us
    try:
        with settings:
            return compiled(*call)
    finally:
        _CALL.reset(outer)
        if fast_path:  # or else another thread's call may be the one to restore it
            torch.backends.mha.set_fastpath_enabled(True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_our_compile() -> bool:
    return bool(_CALL.get())


def _with_hooks(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def _without_hooks(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


def _compile(hooks: bool, backend: Any, *, fullgraph: bool) -> Any:
    """Dynamo keeps graphs, and what it has learnt of sizes, with a function's code. So each module gets its own."""
    code = (_with_hooks if hooks else _without_hooks).__code__.replace(co_name=f"ortmodule_{next(_SERIALS)}")
    limits: dict[str, Any] = {"recompile_limit": _MOST_GRAPHS, "isolate_recompiles": True}
    internals.around_compilations(_start_compiling, lambda _: _WHILE_COMPILING.close())
    with internals.distributions_checked_as_before():
        return torch.compile(types.FunctionType(code, globals()), backend=backend, fullgraph=fullgraph, **limits)


def _start_compiling(_: object) -> None:
    if _CALL.get():
        _WHILE_COMPILING.enter_context(internals.breaking_at_python_random())
        _WHILE_COMPILING.enter_context(internals.composite_kernels(SIZING_KERNELS))


def _give_up(reason: str) -> NoReturn:
    raise _Unfit(reason)


def _sets_itself_up(error: Exception) -> bool:
    """Code that takes a lock may do so only in its first call, as transformers does to install its hooks."""
    return first_line(error).startswith("Unsupported context manager") and "lock" in str(error).lower()


def _explained(error: Exception, notes: Notes) -> str:
    if isinstance(error, _Unfit):
        return str(error)
    if isinstance(error, internals.RecompileLimit):
        return f"It needs a new graph for nearly every call, because this keeps changing: {notes.last_change}"
    frames = getattr(error, "real_stack", None) or ()
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    where = f" at {own[-1].filename}:{own[-1].lineno} (`{(own[-1].line or '').strip()}`)" if own else ""
    if not isinstance(error, internals.GRAPH_BREAKS):
        return f"Compiling it fails{where}: {first_line(getattr(error, 'inner_exception', error))}"
    by_values = re.search("data.dependent", str(error)[:300], re.IGNORECASE)
    cause = "a branch depends on the values in a tensor" if by_values else first_line(error)
    return f"The graph breaks{where}: {cause}"
