"""One trace of a module, ready to serve calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ortclip.torch.module.call import Call
from ortclip.torch.module.interception import Assumption, Diverged, FunctionCall
from ortclip.torch.module.nesting import rebuild
from ortclip.torch.module.partition import NAME, VARIES, mark_gradients
from ortclip.torch.module.random_draws import hoist_noise
from ortclip.torch.module.segment import Context, split
from ortclip.torch.module.size_conditions import Values
from ortclip.torch.module.trace import Trace
from ortclip.torch.operators.expansion import OBSTACLE, is_random, name_of

_SHAPES_REMEMBERED = 4096


class Raised(Exception):
    """An operator has refused its values. The module's own code may catch that, and will give the better traceback."""


class Program:
    def __init__(self, call: Call, trace: Trace, context: Context) -> None:
        self.trace, graph = trace, trace.module.graph
        self._sizes = functools.lru_cache(_SHAPES_REMEMBERED)(trace.sizes.bind)
        inputs = graph.find_nodes(op="placeholder")
        for node, name, tensor in zip(inputs, call.names, call.tensors, strict=True):
            node.meta |= {NAME: name, VARIES: call.differentiable and tensor.requires_grad}
        self.used = [index for index, node in enumerate(inputs) if node.users or index in trace.changed]
        self._restores_generators = any(isinstance(node.target, Assumption) for node in graph.nodes) and any(
            map(is_random, graph.nodes)
        )
        with graph.inserting_before():
            sizes = graph.placeholder("sizes")
        hoist_noise(graph, sizes)
        mark_gradients(graph)
        outputs: Any = graph.output_node().args[0]
        for node, wanted in zip(outputs, trace.requires_grad, strict=True):
            node.meta[VARIES] &= wanted or len(node.users) > 1 or outputs.count(node) > 1
        outside = dict(filter(None, map(_obstacle, graph.nodes)))
        for node in (node for node in outside if name_of(node).endswith("_functional")):
            node.target = _on_copies(node.target)
        self._run = split(trace.module, graph, outside, context)

    def serves(self, call: Call) -> bool:
        trace, tensors = self.trace, call.tensors
        unchanged = all(tensor._version == version for tensor, version in trace.constants)
        return unchanged and trace.suits_strides_of(tensors) and self._sizes(trace.measures(tensors)) is not None

    def __call__(self, call: Call) -> Any:
        """Returns what the module would, and leaves behind what it would. After Diverged or Raised, it left nothing."""
        trace, inputs = self.trace, list(call.tensors)
        for index in trace.changed:
            inputs[index] = inputs[index].clone()  # the backward pass wants the old value
        sizes: Any = self._sizes(trace.measures(call.tensors))
        found = self._outputs(call, sizes, inputs)
        pairs = zip(found, trace.requires_grad, strict=True)
        outputs = [y.detach() if y.requires_grad and not wanted else y for y, wanted in pairs]
        for index, new in zip(trace.changed, outputs[len(trace.names) :], strict=True):
            old = call.tensors[index]
            with torch.set_grad_enabled(new.requires_grad and not (old.is_leaf and old.requires_grad)):
                old.copy_(new)
        tensors = [*call.tensors, *outputs]
        for index, view in trace.views.items():
            base = tensors[view.base] if tensors[index].requires_grad else tensors[view.base].detach()
            if base.is_contiguous() and base.requires_grad == tensors[index].requires_grad:
                tensors[index] = view.of(base, sizes)
        result, assigned, changed = rebuild(trace.plan, tensors)
        call.surroundings.assign(assigned)
        for key, new in changed.items():
            argument = call.arguments[key]
            argument.clear()
            argument.extend(new) if isinstance(argument, list) else argument.update(new)
        return result

    def _outputs(self, call: Call, sizes: Values, inputs: list[torch.Tensor]) -> Any:
        generators = _generators(call.device) if self._restores_generators else []
        states = [generator.get_state() for generator in generators]
        try:
            with torch._C._DisableAutocast():  # the graph has its casts
                return self._run(sizes, *inputs)
        except (Diverged, RuntimeError, IndexError) as error:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            if isinstance(error, Diverged):
                raise
            raise Raised from error


def _obstacle(node: fx.Node) -> tuple[fx.Node, str] | None:
    if isinstance(node.target, Assumption):
        return node, f"the test of a branch{node.target.where}: it depends on the values in a tensor"
    if isinstance(node.target, FunctionCall):
        return node, f"{node.target.__name__}: it is an autograd Function, with a backward pass of its own"
    return (node, f"{name_of(node)}: {node.meta[OBSTACLE]}") if OBSTACLE in node.meta else None


def _on_copies(functional: Any) -> Callable[..., Any]:
    """The tracer's form of an operator that writes to its arguments lacks the original's gradient."""
    original = getattr(torch.ops.aten, functional.overloadpacket.__name__.removesuffix("_functional")).default
    written = [index for index, formal in enumerate(original._schema.arguments) if formal.is_write]

    def on_copies(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        given = [x.clone() if index in written else x for index, x in enumerate(args)]
        return *tree_leaves(original(*given, **kwargs)), *(given[index] for index in written)

    return on_copies


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]
