"""Traces one call of a module into a graph of PyTorch's operators, whose inputs are all the tensors that it reads.

The graph changes nothing in place and needs neither autocast nor a gradient mode, so it can be cut anywhere. It runs
in PyTorch as it is, which is what each part of it is held to.
"""

import contextlib
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ortclip.errors import Error, first_line
from ortclip.torch.module import markers
from ortclip.torch.module.aliases import View, views_among
from ortclip.torch.module.call import IMAGE_RANK, Call, exporting
from ortclip.torch.module.composites import composites_kept
from ortclip.torch.module.interception import (
    Answers,
    Interception,
    Intricate,
    Unanswered,
    is_changed,
)
from ortclip.torch.module.nesting import Plan
from ortclip.torch.module.size_conditions import Sizes
from ortclip.torch.operators.expansion import expand, is_random

aten = torch.ops.aten

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<", contextlib.__file__)
# From here on the tracer sees no call of an autograd Function, so linear layers would lose their gradients.
_UNTRACEABLE = "2.14.0.dev0"
_UNCHECKED = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass(frozen=True)
class TraceOptions:
    """Where a trace departs from stand-ins that are contiguous and of any size."""

    has_real_strides: bool = False
    has_real_image_sizes: bool = False
    # It raises Intricate.
    is_impatient: bool = False


@dataclass
class Trace:
    """The graph's inputs are the call's tensors. Its outputs are the new tensors, then the inputs that it changes."""

    # How many of the first inputs have fixed sizes.
    fixed: int
    options: TraceOptions
    # Without real strides, the trace holds only while these inputs are contiguous.
    contiguous: Sequence[int] = ()
    module: fx.GraphModule = field(init=False)
    sizes: Sizes = field(init=False)
    # The plan from `Call.run_on`, over the call's tensors followed by the new ones.
    plan: Plan = ()
    names: list[str] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)
    # By their places among the tensors of the plan.
    views: dict[int, View] = field(default_factory=dict)
    # Tensors that the trace found elsewhere and baked in, with their versions.
    constants: list[tuple[torch.Tensor, int]] = field(default_factory=list)

    def measures(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[int], ...]:
        """What `sizes` is about."""
        if self.options.has_real_strides:
            return tuple((*x.shape, *x.stride()) for x in tensors)
        return tuple(map(torch.Tensor.size, tensors[self.fixed :]))

    def suits_strides_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(tensors[index].is_contiguous() for index in self.contiguous)


def trace(call: Call, *, may_fix_images: bool = False) -> Trace:
    """As general as is cheap. Most code cannot tell how its tensors lie in memory, so one trace serves all strides."""
    if torch.__version__ >= _UNTRACEABLE:
        raise Error(f"ortclip cannot trace modules on PyTorch {torch.__version__}. Install 'torch<2.14'.")
    _check_tensors(call)
    try:
        result = _explaining(call, TraceOptions(is_impatient=may_fix_images))
    except Intricate:
        result = _explaining(call, TraceOptions(has_real_image_sizes=True))
    if result.suits_strides_of(call.tensors):
        return result
    return _explaining(call, replace(result.options, has_real_strides=True, is_impatient=False))


def _explaining(call: Call, options: TraceOptions) -> Trace:
    with exporting(), torch.set_grad_enabled(call.differentiable), _compiling_state_context():
        try:
            try:
                return _traced(call, None, options)
            except Unanswered:
                with Answers() as answers:
                    call.rehearse()
                return _traced(call, answers.given, options)
        except (Error, Intricate):
            raise
        except Exception as error:  # the module's own code ran, and may raise anything
            raise Error(_explained(error)) from error
        finally:
            markers.forget()


def _traced(call: Call, answers: Sequence[bool] | None, options: TraceOptions) -> Trace:
    result = Trace(call.surroundings.registered, options)
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True, export=True)
    inputs = [_stand_in(mode, call, index, options) for index in range(len(call.tensors))]

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        interception = Interception(answers, call.surroundings.effects, _place, options.is_impatient)
        return _run(call, tensors, result, interception)

    with mode, enable_python_dispatcher():
        with composites_kept(), _ignore_backend_decomps():
            result.module = make_fx(dispatch_functionalize(function, FunctionalTensorMode()))(*inputs)
        for part in result.module.modules():  # with the bodies of torch.cond and its kind
            if isinstance(part, fx.GraphModule):
                _tidy(part.graph)
                part.recompile()
        expand(result.module)
    result.sizes = Sizes(result.measures(inputs))  # only now, since an expansion may look at sizes too
    constants = [x for x in (*vars(result.module).values(), *result.module.buffers()) if isinstance(x, torch.Tensor)]
    if call.differentiable and any(x.requires_grad for x in (*constants, *result.module.parameters())):
        raise Error("It reads a tensor that requires a gradient and is neither an argument nor an attribute.")
    result.constants = [(tensor, tensor._version) for tensor in constants if not tensor.is_inference()]
    return result


def _stand_in(mode: FakeTensorMode, call: Call, index: int, options: TraceOptions) -> torch.Tensor:
    tensor = call.tensors[index]
    strides = tensor.stride() if options.has_real_strides else make_contiguous_strides_for(tensor.shape)
    blank = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    kind = DimDynamic.STATIC if index < call.surroundings.registered else DimDynamic.DYNAMIC
    free = 2 if options.has_real_image_sizes and tensor.ndim >= IMAGE_RANK else tensor.ndim
    context: Any = StatelessSymbolicContext(dynamic_sizes=[kind] * free + [DimDynamic.STATIC] * (tensor.ndim - free))
    fake = mode.from_tensor(blank, source=ConstantSource(f"input{index}"), symbolic_context=context)
    return fake.requires_grad_(call.differentiable and tensor.requires_grad)


def _run(call: Call, inputs: Sequence[torch.Tensor], result: Trace, interception: Interception) -> list[torch.Tensor]:
    is_parameter = [isinstance(tensor, torch.nn.Parameter) for tensor in call.tensors]
    # Autograd lets nothing change a leaf in place.
    tensors = [
        x.clone() if x.requires_grad and not given.is_leaf else x for x, given in zip(inputs, call.tensors, strict=True)
    ]
    for x, parameter in zip(tensors, is_parameter, strict=True):
        x._is_param = parameter
    with _NonStrictTorchFunctionHandler(), interception.watching():
        result.plan, numbered = call.run_on(tensors)
    result.changed = [index for index, x in enumerate(tensors) if is_changed(x)]
    if any(torch._functionalize_has_metadata_mutation(x.elem) for x in tensors):  # type: ignore[attr-defined]
        raise Error("Its forward pass changes the shape of an argument or a buffer in place.")
    if not result.options.has_real_strides:
        # A change may have come through `reshape` or `contiguous`, which copy at other strides.
        result.contiguous = range(len(tensors)) if interception.reads_strides else result.changed
    result.views = views_among(list(map(interception.before_detach, numbered.found)), len(tensors))
    outputs = [*numbered.found[len(tensors) :], *(tensors[index] for index in result.changed)]
    result.names, result.requires_grad = list(numbered.names.values()), [x.requires_grad for x in outputs]
    return outputs


def _tidy(graph: fx.Graph) -> None:
    markers.resolve(graph)

    def has_effects(node: fx.Node) -> bool:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims"):
            return is_random(node) or (not node.target._schema.returns and node.target not in _UNCHECKED)
        is_arithmetic = getattr(node.target, "__module__", None) in ("_operator", "math", "torch")
        return node.op != "get_attr" and not is_arithmetic and getattr(node.target, "namespace", "") != "profiler"

    for node in reversed(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # what comes out of the runtime is laid out its own way
        elif node.target is aten.as_strided.default and not _is_whole_and_in_order(node.args[0]):
            raise Error("Its forward pass reads a tensor's memory by strides.")
        elif node.target is aten.alias.default and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
        if not node.users and not has_effects(node):
            graph.erase_node(node)


def _is_whole_and_in_order(node: fx.Node) -> bool:
    """Whether its strides mean the same for the copy that the runtime makes."""
    x = node.meta["val"]
    return bool(
        x.is_contiguous() and x.storage_offset() == 0 and x.untyped_storage().nbytes() == x.numel() * x.itemsize
    )


def _check_tensors(call: Call) -> None:
    for name, tensor in zip(call.names, call.tensors, strict=True):
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{name!r} is not initialised yet.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            raise Error(f"{name!r} is sparse, nested, quantized or without data, and ONNX Runtime takes none of those.")
        if _computes_in_its_own_way(type(tensor)):
            raise Error(f"{name!r} is a {type(tensor).__name__}, which computes in its own way.")
        for mark in call.surroundings.marks_on([tensor]):
            raise Error(f"{name!r} has the Python attribute {mark!r}, which a trace would not have.")
        if tensor.device != call.device and not tensor.is_cpu:
            raise Error(f"{name!r} is on {tensor.device}, but other tensors are on {call.device}.")


def _computes_in_its_own_way(kind: type[torch.Tensor]) -> bool:
    own = (base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    inert = (None, torch._C._disabled_torch_function_impl)
    return any("__torch_dispatch__" in vars(base) or vars(base).get("__torch_function__") not in inert for base in own)


def _place(frames: Sequence[traceback.FrameSummary] | None = None) -> str:
    """The last line of the module's own code, as the end of a sentence."""
    frames = traceback.extract_stack() if frames is None else frames
    inside = frames[next((i for i, frame in enumerate(frames) if frame.name == "run_on"), len(frames)) :]
    own = [frame for frame in inside if not frame.filename.startswith(_LIBRARIES)]
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _explained(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    where = _place(traceback.extract_tb(error.__traceback__))
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return f"Its Python code depends on the values in a tensor{where}."
    return f"Tracing it failed{where}. {type(error).__name__}: {first_line(error)}"
