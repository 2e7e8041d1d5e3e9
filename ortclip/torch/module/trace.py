"""Traces one call of a module into an ONNX graph whose inputs are all the tensors that the call reads."""

import contextlib
import io
import logging
import random
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ortclip.autodiff.stops import STOP
from ortclip.errors import Error, first_line
from ortclip.graph.editor import Editor
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.tensor import qualified_name
from ortclip.torch.module.interception import Interception
from ortclip.torch.module.nesting import Plan, Tensors, rebuild
from ortclip.torch.module.size_conditions import Sizes
from ortclip.torch.module.surroundings import Surroundings
from ortclip.torch.module.translations import to_onnx

# The exporter keeps its state in globals.
_EXPORTING = threading.RLock()


class Call:
    """A call of a module, taken apart. Its tensors are those of the surroundings, then those of the arguments."""

    def __init__(self, module: torch.nn.Module, surroundings: Surroundings, arguments: dict[int | str, Any]) -> None:
        self.module, self.surroundings, self.arguments = module, surroundings, arguments
        numbered = Tensors(surroundings.tensors)
        self.plan = numbered.plan(arguments)
        self.tensors, self.argument_names = numbered.found, numbered.names
        self.device = self.tensors[0].device if self.tensors else torch.device("cpu")
        self.differentiable = torch.is_grad_enabled()
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None

    @property
    def names(self) -> list[str]:
        return [*self.surroundings.names, *self.argument_names.values()]

    @property
    def varying_shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors[self.surroundings.registered :])

    def run_on(self, tensors: Sequence[torch.Tensor]) -> tuple[Plan, Tensors]:
        """Runs the module's Python code on stand-ins, leaving no trace of that.

        The plan is of its result, of what it assigned in its surroundings, and of the arguments that it changed.
        """
        arguments = rebuild(self.plan, tensors)
        before = {key: Tensors(tensors).plan(value) for key, value in arguments.items()}
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        autocast = torch.autocast(self.device.type, self.autocast, cache_enabled=False) if self.autocast else None
        with self.surroundings.standing_in(tensors) as assigned, autocast or contextlib.nullcontext():
            result = self.module(*positional, **named)
        changed = {key: value for key, value in arguments.items() if Tensors(tensors).plan(value) != before[key]}
        for key, value in changed.items():
            if not isinstance(value, dict | list):
                raise Error(f"Its forward pass changes the argument {key!r}, a {type(value).__name__}, in place.")
        numbered = Tensors(tensors)
        numbered.plan(result)  # first, to name the tensors after their places in it
        return numbered.plan((result, assigned, changed)), numbered


@dataclass
class Export:
    """The graph's inputs are the call's tensors. Its outputs are the new tensors, then the inputs that it changes."""

    model: ir.Model = field(init=False)
    sizes: Sizes = field(init=False)
    # The plan from `Call.run_on`, over the call's tensors followed by the new ones.
    plan: Plan = ()
    names: list[str] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)
    # Tensors that the trace found elsewhere and baked in, with their versions.
    constants: list[tuple[torch.Tensor, int]] = field(default_factory=list)


class _Function(torch.nn.Module):
    """Hides the real module from the exporter, which would take its parameters for constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self.function(tensors)


def export(call: Call, *, writes_statistics: bool = True) -> Export:
    _check_tensors(call)
    result, traced = Export(), list[torch.Tensor]()
    fixed = call.surroundings.registered

    def function(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        traced[:] = tensors
        with torch.set_grad_enabled(call.differentiable):
            return _trace(call, tensors, result, Interception(writes_statistics=writes_statistics))

    with _EXPORTING, _quietly(), torch.inference_mode(False), torch.autocast(call.device.type, enabled=False):
        examples = [_example(tensor, call.differentiable) for tensor in call.tensors]
        dynamic = [
            None if index < fixed else dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
            for index, tensor in enumerate(examples)
        ]
        try:
            with torch.set_grad_enabled(call.differentiable):
                program = torch.export.export(_Function(function), (examples,), dynamic_shapes=(dynamic,), strict=False)
            converted = to_onnx(program)
        except Error:
            raise
        except Exception as error:  # the module's own code ran, and may raise anything
            raise Error(_explained(error)) from error
    constants = [value for value in program.constants.values() if isinstance(value, torch.Tensor)]
    if call.differentiable and any(tensor.requires_grad for tensor in constants):
        raise Error("It reads a tensor that requires a gradient and is no argument. Register that as a parameter.")
    result.constants = [(tensor, tensor._version) for tensor in constants if not tensor.is_inference()]
    result.model, result.sizes = converted.model, Sizes(traced[fixed:], converted.exported_program)
    _tidy(result.model)
    return result


def _trace(
    call: Call, inputs: Sequence[torch.Tensor], result: Export, interception: Interception
) -> list[torch.Tensor]:
    # Changes in place land on a copy, which then becomes an output.
    is_parameter = [isinstance(tensor, torch.nn.Parameter) for tensor in call.tensors]
    tensors = [x if parameter else x.clone() for x, parameter in zip(inputs, is_parameter, strict=True)]
    versions, generators = [x._version for x in tensors], _python_generators()
    with interception:
        result.plan, numbered = call.run_on(tensors)
    if _python_generators() != generators:
        raise Error("It draws from Python's or NumPy's random numbers, which a graph would freeze. Use torch.rand.")
    result.changed = [index for index, x in enumerate(tensors) if x._version != versions[index]]
    for index in (index for index in result.changed if is_parameter[index]):
        raise Error(f"Its forward pass changes the parameter {call.names[index]!r} in place. Do that outside it.")
    if not numbered.names:
        numbered.number(torch.zeros(()), "")  # a graph needs an output, though the module only passed its input on
    outputs = [*numbered.found[len(tensors) :], *(tensors[index] for index in result.changed)]
    interception.check(outputs)
    result.names, result.requires_grad = list(numbered.names.values()), [x.requires_grad for x in outputs]
    return outputs


def _check_tensors(call: Call) -> None:
    for name, tensor in zip(call.names, call.tensors, strict=True):
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{name!r} is not initialised yet. Run the module once before wrapping it.")
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_nested or tensor.is_meta:
            raise Error(f"{name!r} is sparse, nested, complex or without data, and ONNX Runtime takes none of those.")
        if tensor.device != call.device and not tensor.is_cpu:
            raise Error(f"{name!r} is on {tensor.device}, but other tensors are on {call.device}.")


def _example(tensor: torch.Tensor, differentiable: bool) -> torch.Tensor:
    plain = tensor.clone() if tensor.is_inference() else tensor
    return plain.detach().contiguous().requires_grad_(differentiable and tensor.requires_grad)


def _python_generators() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _tidy(model: ir.Model) -> None:
    op = Editor(model)
    for node in list(model.graph.all_nodes()):
        if qualified_name(node) == STOP:
            # Nothing knows this operator's type or shape. It takes the type of its input, and Reshape says the rest.
            stopped = node.outputs[0]
            with op.after(node, node.name):
                op.interpose(stopped, op.Reshape(stopped, op.Shape(node.inputs[0]), allowzero=1))
            stopped.type = stopped.shape = None
    remove_dead_nodes(model.graph)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of our wrapper, logs its progress, and prints partial graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _explained(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<", contextlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frames_in_forward = frames[next((i for i, f in enumerate(frames) if f.name == "run_on"), len(frames)) :]
    own = [frame for frame in frames_in_forward if not frame.filename.startswith(libraries)]
    where = f" At {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    if "DataDependent" in type(error).__name__:
        return f"Its Python code depends on the values in a tensor. Use torch.where or torch.cond instead.{where}"
    return f"{type(error).__name__}: {first_line(error)}{where}"
