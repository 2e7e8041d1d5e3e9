"""Lowers a graph from Dynamo or torch.export to ATen's operators.

The result changes nothing in place and needs neither autocast nor a gradient mode, so it can be cut anywhere. It runs
in PyTorch as it is. AOTAutograd would lower it too, but only together with PyTorch's backward pass, and not ours.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from ortclip.errors import Error, first_line
from ortclip.graph.gc_pause import without_collecting
from ortclip.torch import internals
from ortclip.torch.module import markers
from ortclip.torch.module.aliases import View, hidden_bases, views_among
from ortclip.torch.module.composites import KERNELS
from ortclip.torch.module.gradient_stops import GradientStops, refuse
from ortclip.torch.module.replay import UNCHECKED, Replay, Rewrites
from ortclip.torch.module.sizes import formula_of
from ortclip.torch.operators.expansion import expand, is_random

aten = torch.ops.aten

# PyTorch's tracer and exporter keep their state in globals.
_TRACING = threading.RLock()
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Lowered:
    """A graph whose outputs are the new values, then the inputs that it changes. A place counts inputs, then those."""

    module: fx.GraphModule = field(init=False)
    # The place of each result, unless it is among the constants.
    results: list[int] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    changed: list[int] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)
    views: dict[int, View] = field(default_factory=dict)


def lower(function: Callable[..., Sequence[Any]], examples: Sequence[Any], rewrites: Rewrites | None = None) -> Lowered:
    """`examples` are fake tensors and symbolic sizes. What the lowering assumes of them joins their tracer's guards."""
    lowered, autocast = Lowered(), _autocast_of(examples)

    def outputs(*inputs: Any) -> list[Any]:
        with autocast:
            return _run(function, inputs, examples, lowered)

    def rewritten(*inputs: Any) -> Any:
        with GradientStops().marking():
            return Replay(lowered.module, rewrites).run(*inputs)

    try:
        with tracing(), internals.faking(internals.detect_fake_mode(examples)):
            lowered.module = _traced(outputs, examples)
            if rewrites and any(node.target in rewrites for node in lowered.module.graph.nodes):
                lowered.module = _traced(rewritten, examples)
            expand(lowered.module)
    except Error:
        raise
    except Exception as error:  # PyTorch's operators raise anything
        raise Error(f"Lowering it to ATen failed. {type(error).__name__}: {first_line(error)}") from error
    finally:
        markers.forget()
    return lowered


def _traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    with internals.composite_kernels(KERNELS):
        module = make_fx(internals.functionalized(function))(*map(_stand_in, examples))
    _read_sizes_from_tensors(module.graph)
    for part in module.modules():  # with the bodies of torch.cond and its kind
        if isinstance(part, fx.GraphModule):
            _tidy(part.graph)
            part.recompile()
    return module


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """PyTorch's tracer warns of its own affairs, and collecting its many objects would take a third of its time."""
    with _TRACING, warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        grad_mode = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.enter_context(internals.without_autocast())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(without_collecting())
        yield


def device_of(values: Sequence[Any]) -> torch.device:
    """The accelerator, if any tensor lies on one."""
    return next((x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu), torch.device("cpu"))


def _autocast_of(examples: Sequence[Any]) -> torch.autocast:
    """The caller's, without the cache of casts, in which a stand-in must not stay."""
    kind = device_of(examples).type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def _stand_in(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)


def _run(function: Callable[..., Any], inputs: Sequence[Any], examples: Sequence[Any], lowered: Lowered) -> list[Any]:
    # Autograd lets nothing change a leaf in place.
    values = [x if getattr(given, "is_leaf", True) else x.clone() for x, given in zip(inputs, examples, strict=True)]
    tensors = {index: x for index, x in enumerate(values) if isinstance(x, torch.Tensor)}
    stops, grad_mode = GradientStops(), torch.is_grad_enabled()
    with stops.marking():
        results = function(*values)
    if torch.is_grad_enabled() != grad_mode:
        refuse("leaves the gradient mode changed")
    if any(map(internals.is_reshaped, tensors.values())):
        refuse("changes the shape or the memory of an argument or a buffer in place")

    known = {id(x): x for x in (*values, *(y for y in results if _is_computed(y)))}
    new = [x for x in (*known.values(), *hidden_bases(list(known.values()))) if not any(x is own for own in values)]
    if any(isinstance(y, torch.Tensor) and y.requires_grad and y.is_leaf and internals.base_of(y) is None for y in new):
        refuse("makes a tensor that gathers a gradient of its own")
    if not grad_mode and any(getattr(y, "requires_grad", False) for y in new):
        refuse("turns gradients on under no_grad")
    places = {id(x): place for place, x in enumerate((*values, *new))}
    lowered.results = [places.get(id(y), -1) for y in results]
    lowered.constants = {index: _constant(y) for index, y in enumerate(results) if id(y) not in places}
    lowered.changed = [index for index, x in tensors.items() if internals.is_changed(x)]
    lowered.views = views_among([stops.before_detach(x) for x in (*values, *new)], len(values))
    outputs = [*new, *(values[index] for index in lowered.changed)]
    lowered.requires_grad = [getattr(y, "requires_grad", False) for y in outputs]
    return outputs


def _is_computed(x: Any) -> bool:
    return isinstance(x, torch.Tensor) or (isinstance(x, _SYMBOLIC) and bool(free_symbols(x)))


def _constant(x: Any) -> Any:
    if isinstance(x, _SYMBOLIC):
        return x.node.pytype(x)
    if not isinstance(x, int | float | None):
        refuse(f"hands a {type(x).__name__} on from one graph to the next")
    return x


def _read_sizes_from_tensors(graph: fx.Graph) -> None:
    """Dynamo passes sizes as inputs. Read from a tensor's shape, they stay known to the fusions, and on the host."""
    inputs = graph.find_nodes(op="placeholder")
    tensors = [x for x in inputs if isinstance(x.meta.get("val"), torch.Tensor)]
    axes = {formula_of(size): (x, axis) for x in tensors for axis, size in enumerate(x.meta["val"].shape)}
    for node in inputs:
        if isinstance(size := node.meta.get("val"), torch.SymInt) and node.users and formula_of(size) in axes:
            with graph.inserting_after(inputs[-1]):
                read = graph.call_function(aten.sym_size.int, axes[formula_of(size)])
            node.replace_all_uses_with(read, propagate_meta=True)


def _tidy(graph: fx.Graph) -> None:
    markers.resolve(graph)
    for node in reversed(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # what comes out of the runtime is laid out its own way
        elif node.target is aten.as_strided.default and not _is_whole_and_in_order(node.args[0]):
            refuse("reads a tensor's memory by strides")
        elif node.target is aten.alias.default and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
        if not node.users and not _has_effects(node):
            graph.erase_node(node)


def _has_effects(node: fx.Node) -> bool:
    if node.target is aten._assert_scalar.default:
        return node.args[0] is not True
    if isinstance(node.target, internals.OpOverload) and node.target.namespace in ("aten", "prims"):
        return is_random(node) or (not internals.schema_of(node.target).returns and node.target not in UNCHECKED)
    is_arithmetic = getattr(node.target, "__module__", None) in ("_operator", "math", "torch")
    return node.op != "get_attr" and not is_arithmetic and getattr(node.target, "namespace", "") != "profiler"


def _is_whole_and_in_order(node: Any) -> bool:
    """Whether its strides mean the same for the copy that the runtime makes."""
    x = node.meta["val"]
    is_whole = x.storage_offset() == 0 and x.untyped_storage().nbytes() == x.numel() * x.itemsize
    return bool(x.is_contiguous() and is_whole)
