"""A run of traced nodes in ONNX Runtime, as one node of PyTorch's autograd."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from ortclip.autodiff.reverse_mode import Blocked
from ortclip.errors import Error, first_line
from ortclip.graph.tensor import INT64
from ortclip.runtime.session import Failure
from ortclip.torch import internals, memory
from ortclip.torch.module.comparison import COMPARING, Function, compare, gradients_of, leaf
from ortclip.torch.module.forward_backward import Passes
from ortclip.torch.module.lowering import tracing
from ortclip.torch.module.partition import NAME, VARIES, extracted, partitioned, sources_of
from ortclip.torch.operators.conversion import to_onnx
from ortclip.torch.operators.expansion import is_empty, name_of


@dataclass(frozen=True)
class Context:
    device: torch.device
    compares: bool
    # Is told of each model, with a name for it, before that first runs.
    observe: Callable[[str, ir.Model], None]
    # Is told what stays in PyTorch, and why. It may raise.
    tell: Callable[[str], None]


class Deferred:
    """A function that is built at its first call, whose values show whether the runtime gives PyTorch's numbers."""

    __name__ = "segment"

    def __init__(self, build: Callable[[Sequence[Any]], Function]) -> None:
        self._build, self._building = build, threading.Lock()
        self._run: Function | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._run is None:
            with self._building:
                self._run = self._run or self._build(inputs)
        return self._run(*inputs)


def split(root: torch.nn.Module, graph: fx.Graph, outside: Mapping[fx.Node, str], context: Context) -> Function:
    """A function that runs the nodes `outside` in PyTorch, and all others in ONNX Runtime."""
    for reason in filter(None, dict.fromkeys(outside.values())):
        context.tell(reason)
    return partitioned(root, graph, outside, lambda part: Deferred(functools.partial(_segment, root, part, context)))


def _segment(root: torch.nn.Module, graph: fx.Graph, context: Context, inputs: Sequence[Any]) -> Function:
    try:
        return _in_runtime(root, graph, inputs, context)
    except Error as error:
        # If the inputs are at fault, PyTorch raises here.
        if culprits := _culprits(root, graph, inputs, context):
            return split(root, graph, culprits, context)
        context.tell(f"a part of its forward pass: {_reason(error)}")
        return fx.GraphModule(root, graph).forward


def _in_runtime(root: torch.nn.Module, graph: fx.Graph, inputs: Sequence[Any], context: Context) -> "Runtime":
    with tracing(), torch.enable_grad():
        runtime = Runtime(root, graph, context)
        if context.compares:
            pairs = zip(inputs, graph.find_nodes(op="placeholder"), strict=True)
            leaves = [leaf(x, node.meta.get(VARIES, False)) for x, node in pairs]
            compare(graph, runtime, runtime.in_pytorch, leaves)
    return runtime


def _culprits(root: torch.nn.Module, graph: fx.Graph, inputs: Sequence[Any], context: Context) -> dict[fx.Node, str]:
    """Tries each kind of node alone, on the values that it gets in PyTorch."""
    run = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
    run.extra_traceback = False
    with torch.no_grad():
        run.run(*inputs)
    quiet, verdicts, found = replace(context, observe=lambda *_: None), dict[str, str | None](), {}
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        kind = str((node.target, fx.map_arg((node.args, node.kwargs), _description)))
        if kind not in verdicts:
            part, given, outputs = extracted([node, *(x for x in node.users if x.target is operator.getitem)])
            try:
                if outputs:
                    _in_runtime(root, part, [run.env[x] for x in given], quiet)
                verdicts[kind] = None
            except Error as error:
                verdicts[kind] = _reason(error)
        if verdicts[kind]:
            found[node] = f"{name_of(node)}: {verdicts[kind]}"
    return found


def _description(node: fx.Node) -> str:
    x = node.meta.get("val")
    return str((x.dtype, x.shape, node.meta.get(VARIES)) if isinstance(x, torch.Tensor) else x)


def _reason(error: Error) -> str:
    if isinstance(error, Blocked):
        return f"no gradient passes ONNX's {error.obstacles[0][0]}, as {error.obstacles[0][1]}"
    return first_line(error).rstrip(".")


class _Pass:
    """One model, which reads PyTorch's tensors and the runtime's own values by name."""

    def __init__(
        self, what: str, model: ir.Model, device: torch.device, as_arrays: bool, on_host: Sequence[str] = ()
    ) -> None:
        self._as_arrays = as_arrays
        self._session, self._device = memory.open_session(model, device, what), device
        self.inputs, self.outputs = self._session.inputs, list(self._session.outputs)
        self._places = [(host, list(names)) for host, names in itertools.groupby(self.outputs, on_host.__contains__)]

    def run(self, tensors: Iterable[tuple[str, torch.Tensor]], values: Mapping[str, Any]) -> list[Any]:
        shared = memory.as_array if self._as_arrays else memory.as_buffer
        feeds, held = {name: x for name, x in values.items() if name in self.inputs} if values else {}, []
        for name, tensor in tensors:
            if name in self.inputs:
                held.append(tensor := memory.laid_out(tensor))
                feeds[name] = shared(tensor)
        if self._as_arrays:
            return self._session.run_plain(feeds, self.outputs)
        binding = self._session.binding()
        for on_host, names in self._places:
            binding.leave(names, on_host=on_host)
        memory.run(binding, feeds, self._device)
        return binding.values()


class _Refused(Exception):
    """The values are such that PyTorch raises, as for an index out of range."""


class Runtime:
    """The forward and the backward model of a graph. Numbers cross as tensors, and complex ones as pairs."""

    def __init__(self, root: torch.nn.Module, graph: fx.Graph, context: Context) -> None:
        self._root, self._graph, self._context, self.tell = root, graph, context, context.tell
        inputs = graph.find_nodes(op="placeholder")
        outputs: Any = graph.output_node().args[0]
        self._kinds = [[_kind(node.meta["val"]) for node in nodes] for nodes in (inputs, outputs)]
        self._is_plain = all(kind is torch.Tensor for kinds in self._kinds for kind in kinds)
        self.wanted = [bool(node.meta.get(VARIES)) for node in outputs]
        self._sources: dict[tuple[int, ...], list[int]] = {}
        model = to_onnx(graph)
        context.observe("torch_exported", model)
        self._passes = passes = Passes(
            model,
            [node.meta.get(NAME, node.name) for node in inputs],
            [index for index, node in enumerate(inputs) if node.meta.get(VARIES) and not is_empty(node.meta["val"])],
            [index for index, wanted in enumerate(self.wanted) if wanted],
        )
        self._names = [x.name for x in passes.inputs]
        self.sources = self._sources_of(tuple(passes.seeds))
        context.observe("forward", model := passes.forward_model())
        sizes = [v.name or "" for v in passes.saved if v.dtype == INT64 and _is_vector(v)]
        # NumPy's arrays share memory as bindings do, and cost less for each call.
        types = {x.dtype for x in (*model.graph.inputs, *model.graph.outputs)} | {x.dtype for x in passes.inputs}
        self._as_arrays = context.device.type == "cpu" and ir.DataType.BFLOAT16 not in types
        self._forward = _Pass("the forward pass", model, context.device, self._as_arrays, sizes)
        self._backward: dict[tuple[int, ...], tuple[_Pass, list[int]]] = {}
        self._building = threading.Lock()
        read = self._backward_for(tuple(passes.seeds))[0].inputs if passes.sources else set()
        # The inputs that must not change between the two passes.
        self._kept = [index for index, name in enumerate(self._names) if name in read]

    def _sources_of(self, seeded: tuple[int, ...]) -> list[int]:
        if seeded not in self._sources:
            outputs: Any = self._graph.output_node().args[0]
            found = sources_of(outputs[index] for index in seeded)
            self._sources[seeded] = [i for i, x in enumerate(self._graph.find_nodes(op="placeholder")) if x in found]
        return self._sources[seeded]

    @functools.cached_property
    def in_pytorch(self) -> Function:
        return fx.GraphModule(self._root, self._graph).forward

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        forgiving = not COMPARING.get()
        tensors = inputs if self._is_plain else [_as_real(x, self._context.device) for x in inputs]
        try:
            outputs = ORTFunction.apply(self, forgiving, *tensors) if self.sources else self.forward(tensors)[0]  # type: ignore[no-untyped-call]
        except _Refused:
            return self.in_pytorch(*inputs)
        except Failure as failure:
            if not forgiving:
                raise
            results = self.in_pytorch(*inputs)  # it may raise, as it would without ORTModule
            self.excuse(failure)
            return results
        return outputs if self._is_plain else list(map(_from_real, outputs, self._kinds[1]))

    def excuse(self, failure: Failure) -> None:
        self._context.tell(f"some calls: {_reason(failure)}")

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[str, Any]]:
        """The outputs, and the values that the backward pass will read."""
        values, count = self._forward.run(zip(self._names, inputs, strict=True), {}), len(self._passes.outputs)
        outputs = [memory.as_tensor(value, self._context.device) for value in values[:count]]
        if count > len(self.wanted) and outputs.pop():
            raise _Refused
        return outputs, dict(zip(self._forward.outputs[count:], values[count:], strict=True))

    def backward(
        self, inputs: Sequence[Any], saved: Mapping[str, Any], seeds: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """By input. As in PyTorch, a source gets none from unused outputs, and zeros through a step function."""
        seeded, tensors = tuple[int, ...](), []
        for index, seed in enumerate(seeds):
            if seed is not None and index in self._passes.seeds:
                seeded += (index,)
                tensors.append((self._passes.seeds[index].name, seed))
        found: list[torch.Tensor | None] = [None] * len(inputs)
        if seeded in self._backward or self._passes.reached(seeded):
            model, reached = self._backward.get(seeded) or self._backward_for(seeded)
            for index in self._kept:  # one by one, since only those that are read must be unchanged
                tensors.append((self._names[index], inputs[index].unpack()))
            for index, value in zip(reached, model.run(tensors, saved), strict=True):
                found[index] = memory.as_tensor(value, self._context.device)
        for index in self._sources_of(seeded):
            if found[index] is None:
                found[index] = torch.zeros_like(inputs[index].unpack())
        return found

    def backward_in_pytorch(self, inputs: Sequence[torch.Tensor], seeds: Sequence[Any]) -> list[torch.Tensor | None]:
        """Runs the forward pass again. Its gradients can be differentiated in turn."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), internals.without_autocast():
            own = [x.view_as(x) for x in inputs]  # so that no gradient goes from one input on to another
            outputs = self.in_pytorch(*map(_from_real, own, self._kinds[0]))
            sources = {index: own[index] for index in self.sources if own[index].requires_grad}
            reals = [_as_real(y, self._context.device) for y in outputs]
            found = gradients_of(reals, list(sources.values()), seeds, create_graph=again)
        return list(map(dict(zip(sources, found, strict=True)).get, range(len(inputs))))

    def _backward_for(self, seeded: tuple[int, ...]) -> tuple[_Pass, list[int]]:
        with self._building:
            if seeded not in self._backward:
                self._context.observe("backward", model := self._passes.backward_model(seeded))
                session = _Pass("the backward pass", model, self._context.device, self._as_arrays)
                self._backward[seeded] = session, self._passes.reached(seeded)
        return self._backward[seeded]


class ORTFunction(torch.autograd.Function):
    """Each forward pass has a context of its own, so any number of them may wait for their backward pass."""

    @staticmethod
    def forward(ctx: Any, runtime: Runtime, forgiving: bool, *inputs: torch.Tensor) -> Any:
        outputs, ctx.saved = runtime.forward(inputs)
        ctx.runtime, ctx.forgiving = runtime, forgiving
        if any(map(torch.Tensor.is_inference, inputs)):
            inputs = tuple(x.clone() if x.is_inference() else x for x in inputs)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        if not all(runtime.wanted):
            ctx.mark_non_differentiable(*(y for y, needs in zip(outputs, runtime.wanted, strict=True) if not needs))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        runtime = ctx.runtime
        if ctx.saved is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True.")
        if torch.is_grad_enabled():
            runtime.tell("a backward pass with create_graph=True: the runtime's gradients have no gradients")
            gradients = runtime.backward_in_pytorch(ctx.saved_tensors, seeds)
        elif not all(seed is None or internals.has_storage(seed) for seed in seeds):
            runtime.tell("a backward pass of batched gradients: the runtime takes only plain tensors")
            gradients = runtime.backward_in_pytorch(ctx.saved_tensors, seeds)
        else:
            try:
                gradients = runtime.backward(internals.saved_inputs(ctx), ctx.saved, seeds)
            except Failure as failure:
                if not ctx.forgiving:
                    raise
                runtime.excuse(failure)
                gradients = runtime.backward_in_pytorch(ctx.saved_tensors, seeds)
        if not internals.retains_graph():
            ctx.saved = None  # the context itself lives as long as the loss
        return None, None, *gradients


def _kind(x: Any) -> type:
    return (complex if x.is_complex() else torch.Tensor) if isinstance(x, torch.Tensor) else float


def _as_real(x: Any, device: torch.device) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        return torch.tensor(x, device=device)
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()


def _from_real(x: torch.Tensor, kind: type) -> Any:
    return x.item() if kind is float else torch.complex(*x.unbind(-1)) if kind is complex else x


def _is_vector(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()
