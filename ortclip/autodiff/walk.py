"""The reverse walk."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

from ortclip.autodiff.registry import GRADIENTS, ZERO_GRADIENT
from ortclip.errors import Error, listing
from ortclip.graph import shapes
from ortclip.graph.builder import NAMESPACE, Builder
from ortclip.graph.replay import OBSTACLE, label
from ortclip.graph.tensor import Call, Tensor, Unsupported


def backward(
    op: Builder, seeds: Mapping[Tensor, Tensor], sources: Sequence[Tensor], calls: Iterable[Call] | None = None
) -> list[Tensor]:
    """The gradient of each source, given those of the tensors in `seeds`. It is zero where no path leads."""
    forward = list(op.calls if calls is None else calls)
    on_path = _descendants(forward, sources) & differentiable_ancestors(seeds)
    parts: dict[Tensor, list[Tensor]] = defaultdict(list, {tensor: [seed] for tensor, seed in seeds.items()})
    obstacles: dict[tuple[str, str], list[str]] = defaultdict(list)

    def summed(tensor: Tensor) -> Tensor | None:
        parts[tensor] = [reduce(op.Add, parts[tensor])] if parts[tensor] else []
        return next(iter(parts[tensor]), None)

    for call in reversed(forward):
        wanted = [index for index, tensor in _differentiable_inputs(call) if tensor in on_path]
        if not wanted or on_path.isdisjoint(call.outputs):
            continue
        with op.scope(
            "backward/" + call.node.metadata_props[NAMESPACE].removeprefix("forward/").removeprefix("backward/")
        ):
            try:
                for tensor, part in _pull_back(op, call, [summed(y) for y in call.outputs], wanted):
                    parts[tensor].append(part)
            except Unsupported as reason:
                obstacles[call.operator, str(reason)].append(label(call.node))
    if obstacles:
        lines = (f"  {operator}: {why}. Nodes: {listing(nodes[::-1])}" for (operator, why), nodes in obstacles.items())
        raise Error(
            "The gradient cannot pass through these operators:\n" + "\n".join(sorted(lines)) + "\n"
            "Freeze the parameters that come before them, or register a rule with ortclip.gradient."
        )
    gradients = []
    for source in sources:
        with op.scope(f"backward/{source.name}"):
            found = summed(source)
            gradients.append(shapes.zeros_like(op, source) if found is None else found)
    return gradients


def _pull_back(
    op: Builder, call: Call, dys: Sequence[Tensor | None], wanted: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    rule = GRADIENTS.get(call.operator)
    if rule is None or OBSTACLE in call.node.meta:
        raise Unsupported(call.node.meta.get(OBSTACLE, "it has no gradient rule"))
    keywords = rule.keywords(call.operator, op.opset, call.attributes, call=call)
    if all(dy is None for dy in dys):
        return  # behind another obstacle
    if rule.several_outputs:
        results = rule.formula(op, tuple(dys), call.outputs, *call.operands, **keywords)
    elif any(dy is not None for dy in dys[1:]):
        raise Unsupported("only its first output has a gradient rule")
    else:
        results = rule.formula(op, dys[0], call.outputs[0], *call.operands, **keywords)
    results = [results] if isinstance(results, Tensor) else list(results)
    for index in wanted:
        x, dx = call.operands[index], results[index] if index < len(results) else None
        if x is None or dx is None:
            raise Unsupported(f"its input {index} has no gradient rule")
        if dx.dtype != x.dtype:
            raise Unsupported(f"its rule gave {dx} for {x}")
        yield x, shapes.sum_to(op, dx, x) if rule.broadcasts else op.assume(dx, x.known_dims)


def _differentiable_inputs(call: Call) -> list[tuple[int, Tensor]]:
    if call.operator in ZERO_GRADIENT:
        return []
    settings = GRADIENTS[call.operator].settings if call.operator in GRADIENTS else ()
    return [(i, x) for i, x in enumerate(call.operands) if x is not None and x.is_float and i not in settings]


def differentiable_ancestors(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors themselves, and all that a gradient would flow to from them."""
    found = set(tensors)
    pending = list(found)
    while pending:
        if (call := pending.pop().producer) is not None:
            new = {x for _, x in _differentiable_inputs(call)} - found
            found |= new
            pending.extend(new)
    return found


def _descendants(calls: Iterable[Call], sources: Iterable[Tensor]) -> set[Tensor]:
    found = set(sources)
    for call in calls:
        if any(x in found for _, x in _differentiable_inputs(call)):
            found.update(call.outputs)
    return found
