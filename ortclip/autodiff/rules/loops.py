"""Loop and Scan.

The forward loop also hands out the states before each step, and the random numbers that it drew. The gradient is a
Loop over the same steps backwards, which computes the body again from those, and differentiates it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortclip.autodiff import gradient_types
from ortclip.autodiff.registry import gradient
from ortclip.autodiff.reverse_mode import backward, differentiable_ancestors, differentiable_descendants
from ortclip.autodiff.rules.indexing import gather
from ortclip.graph import loops, shapes
from ortclip.graph.builder import NAMESPACE, Builder
from ortclip.graph.dataflow import is_read
from ortclip.graph.replay import Replay
from ortclip.graph.tensor import INT64, Call, Tensor, Unsupported
from ortclip.graph.traits import SHAPE_READERS, draws_random_numbers


class _Recompute(Replay):
    """Computes a body again, as a part of the backward pass."""

    def namespace(self, node: ir.Node) -> str:
        return "backward/" + node.metadata_props[NAMESPACE].removeprefix("forward/").removeprefix("backward/")


class _Steps:
    """A finished loop, with what is needed to take any of its steps again."""

    def __init__(self, op: Builder, call: Call) -> None:
        self.layout = layout = loops.Layout(call.node)
        self.call, self.body = call, call.attributes["body"]
        self.initial = [x for x in call.inputs[layout.states] if x is not None]
        self.states: list[Tensor] = self.body.inputs[layout.states]
        self.results: list[Tensor] = self.body.outputs[layout.is_loop :]
        first = len(call.inputs) - layout.scanned
        # By their places among the node's inputs.
        self.rows: dict[int, Tensor] = dict(enumerate(self.body.inputs[first:], first)) if layout.scanned else {}
        if layout.is_loop:
            self.count = op.Size(loops.stacked(op, call, self.body.inputs[0]))
        else:
            self.count = op.Squeeze(shapes.size(op, self._scanned(first), layout.along("input", 0)[0]))
        if any(draws_random_numbers(node) for graph in self.body.graph.subgraphs() for node in graph):
            raise Unsupported(
                "it draws random numbers in a branch or a loop within its body; export it without dropout"
            )
        draws = (y for c in self.body.calls if draws_random_numbers(c.node) for y in c.outputs if is_read(y.value))
        self._kept = {y: loops.stacked(op, call, y) for y in draws}
        self._keep_states(op)

    def _keep_states(self, op: Builder) -> None:
        """States of changing sizes cannot be stacked. A second run of the loop puts them in sequences."""
        tensors = [i for i, state in enumerate(self.states) if not state.is_sequence]
        if all(
            self.states[i].known_dims is not None and self.states[i].dims == self.initial[i].known_dims for i in tensors
        ):
            self._kept |= {self.states[i]: loops.stacked(op, self.call, self.states[i]) for i in tensors}
            return

        def record(body: Builder, index: Tensor, carried: Sequence[Tensor]) -> list[Tensor]:
            now, lists = carried[: len(tensors)], carried[len(tensors) :]
            again = self.again(body, index, {self.states[i]: x for i, x in zip(tensors, now, strict=True)})
            return [*(again[self.results[i].value] for i in tensors), *map(body.SequenceInsert, lists, now)]

        empty = [op.SequenceEmpty(dtype=self.states[i].dtype) for i in tensors]
        dims = [*(self.states[i].known_dims for i in tensors), *(None for _ in empty)]
        found = loops.counted(op, self.count, [*(self.initial[i] for i in tensors), *empty], record, dims)
        self._kept |= {self.states[i]: kept for i, kept in zip(tensors, found[len(tensors) :], strict=True)}

    def appended(self, index: int) -> Tensor:
        """What a step adds to a carried sequence. Sequences cannot be kept for each step, so it may do nothing else."""
        state, result = self.states[index], self.results[index]
        call = result.producer
        inserts = call is not None and call.operator == "SequenceInsert" and len(call.inputs) == 2
        first, added = call.inputs if call is not None and inserts else (None, None)
        if first is state and added is not None and len(state.value.uses()) == 1 and not result.value.uses():
            return added
        raise Unsupported("it carries a sequence and does more than append to it; carry a tensor instead")

    def position(self, op: Builder, step: Tensor, side: str, index: int) -> tuple[Tensor, int]:
        """Where a step's row lies in a scanned input or a stacked output, and along which axis."""
        axis, is_reversed = self.layout.along(side, index)
        return self.count - 1 - step if is_reversed else step, axis

    def again(self, op: Builder, step: Tensor, states: Mapping[Tensor, Tensor]) -> Replay:
        """Adds the body's nodes for one step to `op`. States that are not given come from what was kept."""
        bound = {x: x for x in self.call.captures}
        for inner, kept in self._kept.items():
            bound[inner] = op.SequenceAt(kept, step) if kept.is_sequence else op.Gather(kept, step)
        for index, (place, row) in enumerate(self.rows.items()):
            at, axis = self.position(op, step, "input", index)
            bound[row] = op.Gather(self._scanned(place), at, axis=axis)
        for counter, value in zip(self.body.inputs[: 2 * self.layout.is_loop], (step, op.constant(True)), strict=False):
            bound[counter] = op.Unsqueeze(value, list(range(counter.rank))) if counter.rank else value
        bound |= {state: op.SequenceEmpty(dtype=state.dtype) for state in self.states if state.is_sequence}
        replay = _Recompute(op, {x.value: op.assume(y, x.known_dims) for x, y in (bound | dict(states)).items()})
        replay.run(node for node in self.body.graph if not draws_random_numbers(node))
        return replay

    def lookups(self, x: Tensor) -> list[Call]:
        """The calls that pick one row of an outer tensor, if the body reads its elements in no other way."""
        readers = [call for call in self.body.calls if x in call.operands and call.operator not in SHAPE_READERS]
        picks = [
            c for c in readers if c.operator == "Gather" and c.inputs[1] is not None and c.inputs[1].known_dims == ()
        ]
        return picks if picks == readers and x.known_dims is not None else []

    def _scanned(self, place: int) -> Tensor:
        x = self.call.inputs[place]
        assert x is not None
        return x


def _carrying(steps: _Steps, dys: Sequence[Tensor | None], sources: set[Tensor]) -> list[int]:
    """The states that a gradient passes: they depend on a source, and the loss on them, through any number of steps."""
    following = dict(zip(steps.states, steps.results, strict=False))
    varying = differentiable_descendants(steps.body.calls, sources)
    while new := {state for state, result in following.items() if result in varying} - varying:
        varying = differentiable_descendants(steps.body.calls, varying | new)
    ends = {y for y, dy in zip(steps.results, dys, strict=False) if dy is not None}
    while new := {following[state] for state in differentiable_ancestors(ends) & following.keys()} - ends:
        ends |= new
    return [i for i, (state, y) in enumerate(following.items()) if state.is_float and state in varying and y in ends]


def _scattered(op: Builder, rows: Tensor, indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """The gradient of `x`, from those of the rows that the steps picked."""
    axis %= x.rank
    # After no steps at all, the runtime does not know the size of a row.
    rows = shapes.reshape(
        op, rows, shapes.size(op, indices, 0), shapes.shape(op, x, 0, axis), shapes.shape(op, x, axis + 1)
    )
    rows = shapes.transpose(op, rows, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    return op.assume(gather(op, rows, rows, x, indices, axis=axis), x.dims)


@gradient(*loops.OPERATORS, several_outputs=True)
def loop(
    op: Builder,
    dys: tuple[Tensor | None, ...],
    ys: tuple[Tensor, ...],
    *operands: Tensor | None,
    call: Call,
    wanted: Mapping[int, Tensor],
    **_: Any,
) -> list[Tensor | None]:
    steps = _Steps(op, call)
    first_state, state_count = 2 * steps.layout.is_loop, len(steps.states)
    appended = {i: steps.appended(i) for i, state in enumerate(steps.states) if state.is_sequence}
    if any(first_state + i in wanted for i in appended):
        raise Unsupported("it carries a sequence that starts with trained values; join those to it after the loop")
    inner = dict(enumerate(steps.states, first_state)) | steps.rows | dict(enumerate(call.captures, len(call.inputs)))
    carried = [i for i in _carrying(steps, dys, {inner[place] for place in wanted}) if i not in appended]
    # A gradient as large as a whole sequence in every step would take quadratic time, so rows are handed out instead.
    outer = {place: x for place, x in wanted.items() if place >= len(call.inputs)}
    picks = [(place, pick) for place, x in outer.items() for pick in steps.lookups(x)]
    summed = {place: x for place, x in outer.items() if not steps.lookups(x)}
    scanned = {place: index for index, place in enumerate(steps.rows) if place in wanted}

    def retreat(body: Builder, index: Tensor, later: Sequence[Tensor]) -> list[Tensor]:
        step = steps.count - 1 - index
        again = steps.again(body, step, {})
        pairs = [(steps.results[i], body.Identity(dy)) for i, dy in zip(carried, later, strict=False)]
        for i, dy in enumerate(dys):
            if dy is not None and i in appended:
                pairs.append((appended[i], body.SequenceAt(dy, step - steps.count)))
            elif dy is not None and i >= state_count:
                at, axis = steps.position(body, step, "output", i - state_count)
                pairs.append((steps.results[i], body.Gather(dy, at, axis=axis)))
        seeds = {body.Identity(again[y.value]): body.assume(dy, again[y.value].known_dims) for y, dy in pairs}
        rows = [*(pick.outputs[0] for _, pick in picks), *(steps.rows[place] for place in scanned)]
        sources = [again[x.value] for x in (*(steps.states[i] for i in carried), *summed.values(), *rows)]
        found = backward(body, seeds, sources)
        for place in range(len(carried), len(later)):
            found[place] = gradient_types.add(body, later[place], gradient_types.widened(body, found[place]))
        positions = [body.cast(again[pick.node.inputs[1]], INT64) for _, pick in picks]  # type: ignore[index]
        return [*found, *positions, *(steps.position(body, step, "input", i)[0] for i in scanned.values())]

    start = [gradient_types.zeros(op, ys[i]) if (dy := dys[i]) is None else dy for i in carried]
    start += [gradient_types.widened(op, gradient_types.zeros(op, x)) for x in summed.values()]
    dims = [
        *(loops.lasting(steps.states[i].known_dims, steps.initial[i]) for i in carried),
        *(x.known_dims for x in summed.values()),
    ]
    axes = [(place, pick.attributes.get("axis", 0)) for place, pick in picks]
    axes += [(place, steps.layout.along("input", index)[0]) for place, index in scanned.items()]
    results = loops.counted(op, steps.count, start, retreat, dims) if start or axes else ()

    found = dict(zip((*(first_state + i for i in carried), *summed), results, strict=False))
    stacks = results[len(start) :]
    for (place, axis), rows, indices in zip(axes, stacks, stacks[len(axes) :], strict=False):
        part = _scattered(op, rows, indices, wanted[place], axis)
        found[place] = found[place] + part if place in found else part
    gradients: list[Tensor | None] = [None] * len(operands)
    for place, x in wanted.items():
        dx = found[place] if place in found else gradient_types.zeros(op, x)
        gradients[place] = dx if dx.is_sequence else op.cast(dx, gradient_types.gradient_type(x))
    return gradients
