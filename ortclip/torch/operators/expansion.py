"""Decides how each traced node reaches ONNX: by a translation, through simpler operators, or not at all.

The node itself stays as it was traced, so that PyTorch can still run it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ortclip.errors import first_line
from ortclip.torch.internals import decomposition_table, pytree, schema_of
from ortclip.torch.operators import elementwise as elementwise  # importing them registers their formulas
from ortclip.torch.operators import layers as layers
from ortclip.torch.operators import reductions as reductions
from ortclip.torch.operators import resizing as resizing
from ortclip.torch.operators import tables as tables
from ortclip.torch.operators.faults import ASSERTIONS, FAULTS, NEEDING_ELEMENTS, without_elements
from ortclip.torch.operators.formulas import FORMULAS, Untranslatable
from ortclip.torch.operators.translations import registry

aten = torch.ops.aten

# Keys of a node's metadata: the graph that stands for it, the graphs that count the values which PyTorch would refuse,
# why ONNX cannot hold it, and the tensor or the subgraph that it reads from its module.
EXPANSION, FAULT_COUNTS, OBSTACLE, HELD = "ortclip.expansion", "ortclip.faults", "ortclip.obstacle", "ortclip.held"


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Our formulas, and PyTorch's for the operators that have no translation."""
    lacking = {target: rule for target, rule in decomposition_table.items() if not registry().get_decomps(target)}
    return lacking | FORMULAS


def expand(module: fx.GraphModule) -> None:
    """Fills in the metadata of each node. The trace's fake mode must be active."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            node.meta[HELD] = held = operator.attrgetter(node.target)(module)
            if isinstance(held, fx.GraphModule):
                expand(held)
        elif node.op == "call_function":
            try:
                _expand(node)
            except Untranslatable as reason:
                node.meta[OBSTACLE] = str(reason)
            except Exception as error:  # PyTorch's decompositions raise anything
                node.meta[OBSTACLE] = f"it cannot be written in simpler operators ({first_line(error)})"


def _expand(node: fx.Node) -> None:
    if (rule := _decompositions().get(node.target)) and (graph := _graph_of(rule, node)):
        node.meta[EXPANSION] = graph
        inner = [x for x in graph.nodes if x.op == "call_function"]
    else:
        inner = [] if node.target in ASSERTIONS else [node]
    if not all(registry().get_decomps(x.target) for x in inner):
        raise Untranslatable("ONNX has no such operator")
    counters = [FAULTS[node.target]] if node.target in FAULTS else []
    packets = (getattr(x.target, "overloadpacket", None) for x in (node, *inner))
    if not NEEDING_ELEMENTS.isdisjoint(packets) and _has_picked_input(node):
        counters.append(without_elements)
    node.meta[FAULT_COUNTS] = {counter: graph for counter in counters if (graph := _graph_of(counter, node))}
    if rule := _nothing_like(node):
        node.meta[EXPANSION] = _graph_of(rule, node)
    for x in _subgraph_nodes(node):
        if OBSTACLE in x.meta:
            raise Untranslatable(f"it holds {x.target}, and {x.meta[OBSTACLE]}")


def _has_picked_input(node: fx.Node) -> bool:
    return any(has_free_unbacked_symbols(x.meta["val"]) for x in node.all_input_nodes)


def _nothing_like(node: fx.Node) -> Callable[..., Any] | None:
    """For a node whose results have no elements. Translations take a size of 0 for a size to be copied."""
    results = node.meta.get("val")
    if not node.all_input_nodes or node.target is operator.getitem or not is_empty(results):
        return None
    if any(y.is_complex() for y in pytree.tree_leaves(results)):  # no translation makes complex zeros
        return None
    return lambda *_, **__: pytree.tree_map(lambda y: torch.zeros(y.shape, dtype=y.dtype, device=y.device), results)


def is_empty(value: Any) -> bool:
    parts = pytree.tree_leaves(value)
    return bool(parts) and all(isinstance(y, torch.Tensor) and statically_known_true(y.numel() == 0) for y in parts)


def _graph_of(function: Any, node: fx.Node) -> fx.Graph | None:
    """Its inputs are the nodes that `node` reads. None if the function has nothing to say of this node."""
    inputs = node.all_input_nodes

    def applied(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        result = function(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)  # fx freezes lists
        if isinstance(result, tuple):
            return tuple(result)  # the tracer would record the making of a named one
        return None if result is NotImplemented else result

    with torch.no_grad():
        module = make_fx(applied, _decompositions())(*(x.meta["val"] for x in inputs))
    if module.graph.output_node().args[0] is None:
        return None
    calls = (x for x in module.graph.nodes if x.op == "call_function" and x.meta.get("val") is not None)
    if any(x.is_impure(impure_random=False) for x in calls):
        raise Untranslatable("ONNX has no such operator")  # the decomposition writes in place
    module.graph.eliminate_dead_code(lambda x: x.op in ("placeholder", "output"))
    for x in module.graph.find_nodes(op="get_attr"):
        x.meta[HELD] = getattr(module, x.target)
    return module.graph


def _subgraph_nodes(node: fx.Node) -> list[fx.Node]:
    held = (x.meta.get(HELD) for x in node.all_input_nodes)
    return [x for module in held if isinstance(module, fx.GraphModule) for x in module.graph.nodes]


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """With the defaults filled in."""
    formals = schema_of(node.target).arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return any(map(is_random, _subgraph_nodes(node)))
    given = named_arguments(node)  # attention and recurrent layers bear the tag whether or not they drop anything
    return bool(given.get("dropout_p", given.get("dropout", given.get("training", True))))
