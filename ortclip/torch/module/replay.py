"""Runs a graph from Dynamo or torch.export call by call, for the tracer that lowers it."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from ortclip.torch import internals
from ortclip.torch.module import markers
from ortclip.torch.module.gradient_stops import refuse

aten = torch.ops.aten

Rewrites = Mapping[Any, Callable[..., Any]]

UNCHECKED = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
# By the name of a function or method, what it does that no list of operators can hold.
REFUSED = {
    "register_hook": "registers a hook on a tensor",
    "retain_grad": "retains the gradient of an inner tensor",
    "detach_": "detaches a tensor in place",
    **dict.fromkeys(("grad", "backward", "_autograd_grad", "_make_dual"), "reads or computes a gradient"),
}


def mend(module: fx.GraphModule) -> None:
    """Makes a graph of Dynamo's do in PyTorch what the module does. As recorded, it is meant for AOTAutograd."""
    for part in _parts(module):
        for node in part.graph.nodes:
            if _higher_order_name(node.target) == "tag_activation_checkpoint":
                # Its backward pass would draw other random numbers.
                node.target, node.kwargs = _call_body, {}
            elif _higher_order_name(node.target) == "autograd_function_apply":
                # Its backward pass would run under no_grad, and lose a second derivative.
                backward = getattr(part, node.args[1].target).graph
                switches = [x for x in backward.nodes if getattr(x.target, "__name__", "") == "_set_grad_enabled"]
                for switch in switches[:1] + switches[1:][-1:]:
                    backward.erase_node(switch)
    for part in _parts(module):
        part.recompile()


class FunctionCall:
    """A node that calls an autograd Function, as Dynamo recorded it, under the autocast that the module had set."""

    def __init__(self, node: fx.Node, apply: Callable[..., Any], device: str) -> None:
        # Dynamo keeps no name, but only the line that called it.
        self.__name__ = ("Function", *re.findall(r"(\w+)\.apply\b", node.stack_trace or ""))[-1]
        self._apply = apply
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def __call__(self, *args: Any) -> Any:
        with torch.autocast(*self._autocast):
            return self._apply(*args)

    def sizes(self, *args: Any) -> Any:
        copies = [torch.empty_like(x) if isinstance(x, torch.Tensor) else x for x in args]
        results = self(*copies)
        if any(internals.version_of(x) for x in copies if isinstance(x, torch.Tensor)):
            refuse(f"calls {self.__name__}, which changes a tensor in place")
        if not all(isinstance(y, torch.Tensor) and not has_free_unbacked_symbols(y) for y in results):
            refuse(f"calls {self.__name__}, whose results cannot be foreseen")
        return results


class Replay(fx.Interpreter):
    """A rewrite stands in for its operator, unless it returns NotImplemented."""

    def __init__(self, module: fx.GraphModule, rewrites: Rewrites | None = None) -> None:
        super().__init__(module)
        self.extra_traceback, self._rewrites = False, rewrites or {}

    def run_node(self, n: fx.Node) -> Any:
        target: Any = n.target
        if n.op.startswith("call") and (name := getattr(target, "__name__", target)) in REFUSED:
            refuse(REFUSED[name])
        if isinstance(number := n.meta.get("example_value"), torch.SymFloat) and not free_symbols(number):
            return float(number)  # Dynamo has guarded on it
        if n.op != "call_function":
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if target is _call_body:
            return Replay(args[0]).run(*args[1:])
        if (name := _higher_order_name(target)) == "autograd_function_apply":
            device = next(x.device.type for x in args if isinstance(x, torch.Tensor))
            call = FunctionCall(n, functools.partial(target, *args[:2], **kwargs), device)
            return markers.as_one_node(call, call.sizes, *args[2:])
        if name and not name.startswith("wrap_with_") and any(map(_alters_gradients, args)):
            refuse(f"stops or alters a gradient inside torch.{name}")
        if target in self._rewrites and (result := self._rewrites[target](*args, **kwargs)) is not NotImplemented:
            return result
        return None if target in UNCHECKED else target(*args, **kwargs)


def _call_body(body: fx.GraphModule, *args: Any) -> Any:
    return body(*args)


def _higher_order_name(target: Any) -> str | None:
    return target.name() if getattr(target, "namespace", None) == "higher_order" else None


def _parts(module: Any) -> list[fx.GraphModule]:
    return [x for x in module.modules() if isinstance(x, fx.GraphModule)] if isinstance(module, fx.GraphModule) else []


def _alters_gradients(body: Any) -> bool:
    """The bodies of torch.cond and its kind are lowered out of our sight."""
    calls = (node for part in _parts(body) for node in part.graph.nodes if node.op.startswith("call"))
    return any(re.search("detach|grad|data", str(node.target)) for node in calls)
