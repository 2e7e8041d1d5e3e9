"""One graph of Dynamo's, ready to serve calls: in ONNX Runtime, or else as Dynamo recorded it."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ortclip.errors import Error
from ortclip.torch import internals
from ortclip.torch.module.aliases import overlapping
from ortclip.torch.module.comparison import Function, compare
from ortclip.torch.module.lowering import device_of, lower
from ortclip.torch.module.partition import NAME, VARIES, mark_gradients
from ortclip.torch.module.random_draws import hoist_noise
from ortclip.torch.module.replay import FunctionCall, Replay
from ortclip.torch.module.segment import Context, Deferred, split
from ortclip.torch.module.sizes import Symbols, memory_order
from ortclip.torch.operators.expansion import OBSTACLE, is_random, name_of


class Program:
    """Raises Error if the graph cannot be lowered."""

    def __init__(self, source: fx.GraphModule, inputs: Sequence[Any], context: Context) -> None:
        self.recording, self._context = source, context
        placeholders = source.graph.find_nodes(op="placeholder")
        self._names = list(map(_name_of_input, placeholders))
        examples = [node.meta["example_value"] for node in placeholders]
        _check_inputs(self._names, inputs)
        self._symbols = Symbols(examples)
        self._lowered = lowered = lower(Replay(source).run, examples)

        graph, self.changed = lowered.module.graph, lowered.changed
        for node, name, x in zip(graph.find_nodes(op="placeholder"), self._names, examples, strict=True):
            node.meta |= {NAME: name, VARIES: getattr(x, "requires_grad", False)}
        self._is_random = any(map(is_random, graph.nodes))
        with graph.inserting_before():
            sizes = graph.placeholder("sizes")
        hoist_noise(graph, sizes)
        mark_gradients(graph)
        outputs: Any = graph.output_node().args[0]
        for node, wanted in zip(outputs, lowered.requires_grad, strict=True):
            node.meta[VARIES] = node.meta.get(VARIES) and (wanted or len(node.users) > 1 or outputs.count(node) > 1)
        self._orders = [_unusual_order(node.meta["val"]) for node in outputs]
        self._outside = {node: reason for node in graph.nodes if (reason := _obstacle(node)) is not None}
        for node in (node for node in self._outside if name_of(node).endswith("_functional")):
            node.target = _on_copies(node.target)
        self._run = Deferred(self._built)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if transform := internals.active_transform():
            self._context.tell(f"some calls: it is called under {transform}")
            return self.recording(*inputs)  # type: ignore[no-any-return]
        if self.changed and (pair := overlapping(inputs, self.changed)):
            first, second = (self._names[index] for index in pair)
            self._context.tell(f"some calls: it changes {first!r} in place, which shares memory with {second!r}")
            return self.recording(*inputs)  # type: ignore[no-any-return]
        return self._run(*inputs)

    def _built(self, inputs: Sequence[Any]) -> Function:
        """Only if the whole disagrees with the recording does each segment look for the operators at fault."""
        graph, changed = self._lowered.module.graph, self.changed
        for searching in (False, True):
            segments = split(self._lowered.module, graph, self._outside, replace(self._context, compares=searching))
            run = functools.partial(self._serve, segments)
            try:
                if self._context.compares:
                    # Our masks need not be PyTorch's. Then only the segments can compare numbers, on the same noise.
                    numbers = not (searching and self._is_random)
                    compare(graph, run, self.recording, inputs, changed=changed, numbers=numbers)
                return run
            except Error as error:
                difference = error
        self._context.tell(f"a graph of its forward pass: {difference}")
        return self.recording

    def _serve(self, segments: Function, *inputs: Any) -> Sequence[Any]:
        """Changes the inputs only once nothing can raise any more."""
        lowered, given, sizes = self._lowered, list(inputs), self._symbols.bound(inputs)
        for index in lowered.changed:
            given[index] = given[index].clone()  # the backward pass wants the old value
        with internals.without_autocast():  # the graph has its casts
            outputs = list(map(_as_traced, segments(sizes, *given), lowered.requires_grad, self._orders))
        for index, new in zip(reversed(lowered.changed), reversed(outputs), strict=False):
            old = inputs[index]
            with torch.set_grad_enabled(new.requires_grad and not (old.is_leaf and old.requires_grad)):
                old.copy_(new)
        values = [*inputs, *outputs]
        for index, view in lowered.views.items():
            base = values[view.base] if values[index].requires_grad else values[view.base].detach()
            if base.requires_grad == values[index].requires_grad:
                values[index] = view.of(base, sizes)
        return [lowered.constants.get(index, values[place]) for index, place in enumerate(lowered.results)]


def _name_of_input(node: fx.Node) -> str:
    """`layer.weight` for Dynamo's `L['self']._modules['layer']._parameters['weight']`."""
    source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
    return ".".join(word for word in re.findall(r"\w+", source) if word not in _UNSPOKEN) or node.name


_UNSPOKEN = {"L", "G", "self", "module", "args", "kwargs", "_modules", "_parameters", "_buffers", "__dict__"}


def _check_inputs(names: Sequence[str], inputs: Sequence[Any]) -> None:
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, int | torch.SymInt):
            continue
        if not isinstance(x, torch.Tensor) or internals.overrides_operators(type(x)):
            raise Error(f"{name!r} is a {type(x).__name__}, which computes in its own way.")
        if x.layout != torch.strided or x.is_nested or x.is_meta or x.is_quantized:
            raise Error(f"{name!r} is sparse, nested, quantized or without data, and ONNX Runtime takes none of those.")
        if x.device != device_of(inputs) and not x.is_cpu:
            raise Error(f"{name!r} is on {x.device}, but other tensors are on {device_of(inputs)}.")


def _unusual_order(x: Any) -> tuple[int, ...] | None:
    """The order of a result's axes in memory, unless it is the runtime's. Code after the graph may count on it."""
    order = memory_order(x) if isinstance(x, torch.Tensor) else ()
    return None if list(order) == sorted(order) else order


def _as_traced(y: Any, requires_grad: bool, order: tuple[int, ...] | None) -> Any:
    if order is not None:
        y = torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)
    return y.detach() if getattr(y, "requires_grad", False) and not requires_grad else y


def _obstacle(node: fx.Node) -> str | None:
    """Why a node stays in PyTorch. That is no news for a float on its way out, which the runtime would round."""
    if isinstance(node.target, FunctionCall):
        return f"{node.target.__name__}: it is an autograd Function, with a backward pass of its own"
    if OBSTACLE in node.meta:
        return f"{name_of(node)}: {node.meta[OBSTACLE]}"
    return "" if _is_float_on_its_way_out(node) else None


def _is_float_on_its_way_out(node: fx.Node) -> bool:
    is_float = isinstance(node.meta.get("val"), torch.SymFloat)
    return is_float and any(user.op == "output" or _is_float_on_its_way_out(user) for user in node.users)


def _on_copies(functional: Any) -> Callable[..., Any]:
    """The tracer's form of an operator that writes to its arguments lacks the original's gradient."""
    original = getattr(torch.ops.aten, functional.overloadpacket.__name__.removesuffix("_functional")).default
    written = [index for index, formal in enumerate(internals.schema_of(original).arguments) if formal.is_write]

    def on_copies(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        given = [x.clone() if index in written else x for index, x in enumerate(args)]
        return *internals.pytree.tree_leaves(original(*given, **kwargs)), *(given[index] for index in written)

    return on_copies
