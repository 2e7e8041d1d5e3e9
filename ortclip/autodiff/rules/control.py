"""If.

The gradient is a second If on the same condition. Nothing is computed again, which would redraw random numbers:
whatever a backward branch reads of its forward branch becomes one more output of the first If.
"""

from collections.abc import Mapping

import numpy as np

from ortclip.autodiff.registry import gradient
from ortclip.autodiff.reverse_mode import Blocked, backward
from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import Call, Tensor


@gradient("If", several_outputs=True)
def conditional(
    op: Builder,
    dys: tuple[Tensor | None, ...],
    ys: tuple[Tensor, ...],
    condition: Tensor,
    *captures: Tensor,
    then_branch: Builder,
    else_branch: Builder,
    call: Call,
    wanted: Mapping[int, Tensor],
) -> list[Tensor | None]:
    bodies, obstacles = {}, []
    for name, branch, other in (("then_branch", then_branch, else_branch), ("else_branch", else_branch, then_branch)):
        try:
            bodies[name] = body = _backward_branch(op, branch, dys, list(wanted.values()))
        except Blocked as blocked:
            obstacles += list(blocked.obstacles)
            continue
        for inner in [tensor for tensor in body.captures if tensor.owner is branch]:
            body.recapture(inner, _hand_out(op, call, inner, branch, other))
    if obstacles:
        raise Blocked(obstacles)
    types = [Inferred(dx.value.type, x.known_dims) for dx, x in zip(body.outputs, wanted.values(), strict=True)]
    found = dict(zip(wanted, op.emit("If", [condition], bodies, types), strict=True))
    return [found.get(index) for index in range(len(call.operands))]


def _backward_branch(op: Builder, branch: Builder, dys: tuple[Tensor | None, ...], sources: list[Tensor]) -> Builder:
    with op.subgraph(f"{branch.graph.name}/backward") as body:
        given = ((y, dy) for y, dy in zip(branch.outputs, dys, strict=False) if dy is not None)
        # Within a branch, more is known of a result's shape than outside.
        seeds = {y: body.assume(body.Identity(dy), y.known_dims) for y, dy in given}
        for dx in backward(body, seeds, sources, branch.calls):
            body.output(body.unused_name(f"{op.namespace}/gradient"), dx)
    body.prune()
    return body


def _hand_out(op: Builder, call: Call, inner: Tensor, branch: Builder, other: Builder) -> Tensor:
    """Makes a value of one branch an output of the If. The other branch gives a placeholder that nothing reads."""
    if inner.is_sequence:
        placeholder = other.SequenceEmpty(dtype=inner.dtype)
    else:
        placeholder = other.constant(np.zeros((1,) * len(inner.known_dims or ()), inner.dtype.numpy()))
    for body, tensor in ((branch, inner), (other, placeholder)):
        body.output(op.unused_name(f"{inner.name}/kept"), body.Identity(tensor))
    dims = None if inner.known_dims is None else tuple(symbol() for _ in inner.dims)
    return op.add_output(call, Inferred(inner.value.type, dims))
