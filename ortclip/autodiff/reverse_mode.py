"""Reverse-mode autodiff: walks the calls backwards, and applies each one's gradient rule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce

from ortclip.autodiff import gradient_types
from ortclip.autodiff.registry import GRADIENTS, REFUSALS, ZERO_GRADIENT
from ortclip.errors import Error, listing, printable
from ortclip.graph import shapes
from ortclip.graph.builder import NAMESPACE, Builder
from ortclip.graph.replay import OBSTACLE, origin
from ortclip.graph.tensor import Call, Tensor, Unsupported
from ortclip.iterables import reachable


class Blocked(Error):
    """Every node that the gradient cannot pass, as (operator, reason, node's name), in the model's order."""

    def __init__(self, obstacles: Sequence[tuple[str, str, str]]) -> None:
        self.obstacles = obstacles
        groups: dict[str, list[str]] = defaultdict(list)
        for operator, reason, node in dict.fromkeys(obstacles):
            groups[printable(f"{operator}: {reason}")].append(node)
        super().__init__(
            "The gradient cannot pass through these operators:\n"
            + "".join(f"  {what}. Nodes: {listing(nodes)}\n" for what, nodes in sorted(groups.items()))
            + "Freeze the parameters that come before them, or register a rule with ortclip.gradient."
        )


def backward(
    op: Builder, seeds: Mapping[Tensor, Tensor], sources: Sequence[Tensor], calls: Iterable[Call] | None = None
) -> list[Tensor]:
    """The gradient of each source, given those of the tensors in `seeds`. It is zero where no path leads."""
    forward = list(op.calls if calls is None else calls)
    varying, needed = differentiable_descendants(forward, sources), set(seeds)
    parts: dict[Tensor, list[Tensor]] = defaultdict(list, {tensor: [seed] for tensor, seed in seeds.items()})
    obstacles: list[tuple[str, str, str]] = []

    def summed(tensor: Tensor) -> Tensor | None:
        parts[tensor] = [reduce(partial(gradient_types.add, op), parts[tensor])] if parts[tensor] else []
        return next(iter(parts[tensor]), None)

    for call in reversed(forward):
        wanted = {} if needed.isdisjoint(call.outputs) else {i: x for i, x in _gradient_inputs(call) if x in varying}
        if not wanted:
            continue
        needed.update(wanted.values())
        place = call.node.metadata_props[NAMESPACE].removeprefix("forward/").removeprefix("backward/")
        with op.scope(f"backward/{place}"):
            try:
                for tensor, part in _pull_back(op, call, [summed(y) for y in call.outputs], wanted):
                    parts[tensor].append(part)
            except Blocked as inner:
                obstacles.extend(reversed(inner.obstacles))
            except Unsupported as reason:
                operator, name = origin(call.node)
                obstacles.append((operator, str(reason), name))
    if obstacles:
        raise Blocked(obstacles[::-1])
    results = []
    for source in sources:
        with op.scope(op.namespace if op.namespace.startswith("backward/") else f"backward/{source.name}"):
            found = summed(source)
            results.append(gradient_types.zeros(op, source) if found is None else found)
    return results


def through(op: Builder, dy: Tensor, formula: Callable[..., Tensor], *inputs: Tensor | None) -> list[Tensor | None]:
    """For a rule: the gradients of `formula(*inputs)`, which computes the node's result from simpler operators."""
    own = [None if x is None else op.Identity(x) for x in inputs]  # one tensor may fill two places
    first = len(op.calls)
    y = formula(*own)
    seeds = {y: op.assume(op.Identity(dy), y.known_dims)}
    found = iter(backward(op, seeds, [x for x in own if x is not None], op.calls[first:]))
    return [None if x is None else next(found) for x in own]


def _pull_back(
    op: Builder, call: Call, dys: Sequence[Tensor | None], wanted: Mapping[int, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    rule = GRADIENTS.get(call.operator)
    if OBSTACLE in call.node.meta:
        raise Unsupported(call.node.meta[OBSTACLE])
    if rule is None:
        raise Unsupported(REFUSALS.get(call.operator, "it has no gradient rule"))
    keywords = rule.keywords(call.operator, op.opset, call.attributes, call=call, wanted=wanted)
    if all(dy is None for dy in dys):
        return  # behind another obstacle
    if rule.several_outputs:
        results = rule(op, tuple(dys), call.outputs, *call.operands, **keywords)
    elif any(dy is not None for dy in dys[1:]):
        raise Unsupported("only its first output has a gradient rule")
    else:
        results = rule(op, dys[0], call.outputs[0], *call.operands, **keywords)
    results = list(results) if isinstance(results, Iterable) else [results]
    for index, x in wanted.items():
        dx = results[index] if index < len(results) else None
        if dx is None:
            raise Unsupported(f"its input {index} has no gradient rule")
        if not isinstance(dx, Tensor) or (dx.dtype, dx.is_sequence) != (gradient_types.gradient_type(x), x.is_sequence):
            raise Unsupported(f"its rule gave {dx!r} for {x}")
        yield x, shapes.sum_to(op, dx, x) if rule.broadcasts else op.assume(dx, x.known_dims)


def _gradient_inputs(call: Call) -> list[tuple[int, Tensor]]:
    rule = GRADIENTS.get(call.operator)
    if rule is None and call.operator in ZERO_GRADIENT:
        return []
    operands = ((i, x) for i, x in enumerate(call.operands) if rule is None or i not in rule.settings)
    return [(i, x) for i, x in operands if x is not None and gradient_types.has_gradient(x)]


def differentiable_ancestors(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors themselves, and all that a gradient would flow to from them."""
    return set(reachable(tensors, lambda y: [x for _, x in _gradient_inputs(y.producer)] if y.producer else ()))


def differentiable_descendants(calls: Iterable[Call], sources: Iterable[Tensor]) -> set[Tensor]:
    """The sources themselves, and all that these calls make of them in a way that has a gradient."""
    found = set(sources)
    for call in calls:
        if any(x in found for _, x in _gradient_inputs(call)):
            found.update(call.outputs)
    return found
