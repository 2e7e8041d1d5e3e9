"""Makes the forward pass of a model that is fixed at one row take any number of rows.

Each tensor that differs from row to row holds all the rows, end to end along one of its axes. A node that is proved to
treat the positions of some axis apart runs once for the whole batch. All others, and whatever lies between them, run
for each row in turn inside one Loop. Sizes that the model computes stay those of one row.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortclip.autodiff import Lower
from ortclip.errors import listing
from ortclip.graph import loops, shapes
from ortclip.graph.axes import inputs_along, passage
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import subgraphs
from ortclip.graph.dims import Dim, Dims, product
from ortclip.graph.modes import normalizes_by_batch
from ortclip.graph.replay import Inputs, describe, origin
from ortclip.graph.tensor import BOOL, Call, Tensor, Unsupported
from ortclip.graph.traits import BROADCASTING, RECURRENT, RESHAPES, SHAPE_READERS, draws_random_numbers
from ortclip.losses.terms import Total, total, totals_in
from ortclip.transforms.forward import Forward, Rebuild

# In place of an axis: the rows lie along a new first one.
_STACKED = -1
# The sizes of their results may depend on floats. Those of any operator may depend on integers.
_SIZED_BY_FLOATS = {"NonZero", "Unique", "NonMaxSuppression", "Range", "Resize", "OneHot", "If", "Loop"}


def with_any_batch(one: Forward, rows: Dim, averaged: Collection[str], notes: list[str]) -> Forward:
    """`averaged` names the outputs that are losses. Raises Unsupported, with the reason, if it cannot be done."""
    means = {one.outputs[name]: totals_in(one.op, one.outputs[name]) for name in averaged}
    wanted = [x for x in (*one.outputs.values(), *one.inner.values()) if x not in means]
    wanted += [x for parts in means.values() for part in parts for x in part]
    plan = _RowPlan(one.op.calls, [one.batch[name] for name in one.axes], [*wanted, *one.new_statistics.values()])
    op, bound = one.begun_again({n: _with_rows(one.batch[n].dims, axis, rows) for n, axis in one.axes.items()})
    with op.scope("forward/rows"):
        batched = _Batched(op, bound, plan, {one.batch[name]: axis for name, axis in one.axes.items()})
        batched.build()
        parts = {x: [batched.summed(part) for part in own] for x, own in means.items()}
        averages = {x: total(a / op.Where(n > 0, n, 1) for a, n in own) for x, own in parts.items()}
        forward = one.moved_to(op, lambda x: averages[x] if x in averages else batched.result(x))
    note = "The model is fixed at one row, and the step takes any number."
    if names := list(dict.fromkeys(origin(call.node)[1] for call in plan.unproved)):
        note += f" It runs them in turn through {listing(names, most=3)}, and any nodes between those."
    notes.append(note)
    return replace(forward, parts={averages[x]: own for x, own in parts.items()})


def _with_rows(dims: Dims, axis: int, rows: Dim) -> Dims:
    return (rows, *dims) if axis == _STACKED else (*dims[:axis], product([rows, dims[axis]]), *dims[axis + 1 :])


def _operands(call: Call) -> list[Tensor]:
    """The call's operands, or none at all if its result is known."""
    return [x for x in call.operands if x is not None and call.outputs[0].constant is None]


class _RowPlan:
    """Which tensors differ from row to row, and which calls run before, in and after the loop."""

    def __init__(self, calls: Sequence[Call], inputs: Collection[Tensor], results: Sequence[Tensor]) -> None:
        self.results, self.varying, self.unproved = results, set(inputs), list[Call]()
        # Their sizes may differ from row to row too, so they exist only inside the loop.
        self.ragged: set[Tensor] = set()
        calls = _ancestors(calls, results)
        # The results that are known already, as fixed sizes are.
        self.known = {y: y.constant for call in calls if (y := call.outputs[0]).constant is not None}
        calls = [call for call in calls if call.outputs[0] not in self.known]
        for call in calls:
            self._visit(call)
        unproved, later = set(self.unproved), set[Call | None]()
        for call in calls:
            if call in unproved or any(x.producer in later for x in _operands(call)):
                later.add(call)
        earlier = set(_ancestors(calls, [call.outputs[0] for call in unproved]))
        self.before = [call for call in calls if call not in later]
        self.looped = [call for call in calls if call in later and call in earlier]
        self.after = [call for call in calls if call in later and call not in earlier]
        self._refuse_what_no_loop_can_do()

    def ways(self, call: Call) -> Iterator[tuple[int, dict[int, int]]]:
        """Each axis of the result that can hold the rows, with the axes along which inputs must then hold them."""
        y, varying = call.outputs[0], {i for i, x in enumerate(call.operands) if x in self.varying}
        for axis, size in enumerate(y.known_dims or ()):
            # BatchNorm is meant to see the whole batch.
            is_batch = call.operator == "BatchNormalization" and axis == 0
            along = passage(call, axis).inputs if is_batch else inputs_along(call, axis)
            sizes = {i: x.dims[along[i]] for i, x in enumerate(call.inputs) if x is not None and i in along}
            along = {i: own for i, own in along.items() if i in varying or sizes[i] != 1 or not _broadcasts(call, i)}
            if along and varying <= along.keys() and all(sizes[i] == size for i in along):
                yield axis, along

    def _visit(self, call: Call) -> None:
        varying = [x for x in _operands(call) if x in self.varying]
        reads_ragged = not self.ragged.isdisjoint(varying)
        if not (varying or draws_random_numbers(call.node)) or (call.operator in SHAPE_READERS and not reads_ragged):
            return
        is_known = all(y.known_dims is not None and not y.is_sequence for y in call.outputs)
        is_view = call.operator in RESHAPES and varying == [call.inputs[0]]
        is_proved = is_known and not reads_ragged and (is_view or any(True for _ in self.ways(call)))
        self.varying.update(call.outputs[:1] if normalizes_by_batch(call.node) else call.outputs)
        if not is_proved:
            self.unproved.append(call)
            may_differ = reads_ragged or call.operator in _SIZED_BY_FLOATS or not all(x.is_float for x in varying)
            even = {dim for x in _operands(call) if x not in self.ragged for dim in x.known_dims or ()}
            for y in call.outputs:
                if not is_known or (may_differ and any(not isinstance(d, int) and d not in even for d in y.dims)):
                    self.ragged.add(y)

    def _refuse_what_no_loop_can_do(self) -> None:
        for call in self.looped:
            if normalizes_by_batch(call.node):
                raise Unsupported(f"{describe(call.node)} needs all rows at once, between nodes that take one")
            if any(draws_random_numbers(node) for graph in subgraphs(call.node) for node in graph.all_nodes()):
                raise Unsupported(f"{describe(call.node)} draws random numbers")
        for x in self.results:
            if x in self.varying and (x.is_sequence or x.known_dims is None):
                raise Unsupported(f"{x.name!r} is no tensor of a known rank")


def _ancestors(calls: Sequence[Call], results: Collection[Tensor]) -> list[Call]:
    needed = {x.producer for x in results}
    for call in reversed(calls):
        if call in needed:
            needed.update(x.producer for x in _operands(call))
    return [call for call in calls if call in needed]


class _Batched(Rebuild, Lower):
    """Its methods take tensors of the graph for one row, and return those of the new graph."""

    def __init__(self, op: Builder, bound: dict[ir.Value, Tensor], plan: _RowPlan, axes: dict[Tensor, int]) -> None:
        super().__init__(op, bound)
        # Where the rows lie in each tensor that differs from row to row.
        self._plan, self._axes, self._has_states = plan, dict(axes), 1 in axes.values()
        self._calls = {call.node: call for call in (*plan.before, *plan.after)}
        leader, axis = next(iter(axes.items()))
        self._count, self._rows = shapes.size(op, self[leader.value], axis), self[leader.value].dims[axis]

    def build(self) -> None:
        plan, looped = self._plan, set(self._plan.looped)
        self.bound |= {x.value: self.op.constant(data) for x, data in plan.known.items()}
        self.run(call.node for call in plan.before)
        read = [*(x for call in plan.after for x in _operands(call)), *plan.results]
        exits = [x for x in dict.fromkeys(read) if x.producer in looped]
        # Rows of different sizes cannot be stacked. In a loop of its own, such a result fails only where it is needed.
        for group in ([x for x in exits if x not in plan.ragged], *([x] for x in exits if x in plan.ragged)):
            if group:
                self._in_turn(group)
        self.run(call.node for call in plan.after)

    def result(self, x: Tensor) -> Tensor:
        """The rows take the place of an axis of 1, or else get a new one."""
        if x not in self._axes:
            return self[x.value]
        ones = [axis for axis, dim in enumerate(x.dims) if dim == 1]
        is_state = self._has_states and x.rank == 3 and self._axes[x] == 1
        if self._axes[x] in ones and (is_state or 0 not in ones):
            return self[x.value]
        is_time_first = ones[:1] == [1] and x.rank == 3
        return self._along(x, 0 if 0 in ones else 1 if is_time_first else _STACKED)

    def summed(self, mean: Total) -> Total:
        sums = (self.op.ReduceSum(self._along(x, _STACKED), keepdims=0) for x in mean)
        return Total(next(sums), next(sums))

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        call = self._calls[node]
        x, y = next(iter(call.inputs), None), call.outputs[0]
        if y not in self._plan.varying:
            reads_rows = x is not None and x in self._axes
            results = self._emitted(node, [self._like_one_row(x)] if x is not None and reads_rows else inputs)
        elif call.operator in RESHAPES and x is not None:
            results = [self._view(call, x, inputs)]
        else:
            results = self._for_all_rows(call, inputs)
        for own, result in zip(call.outputs, results, strict=False):
            self._assume(own, result)
        return results

    def _emitted(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        """Only the batch normalisations are not lowered yet."""
        return super().apply(node, inputs) if normalizes_by_batch(node) else self.copy(node, inputs)

    def _assume(self, x: Tensor, result: Tensor) -> Tensor:
        dims = _with_rows(x.dims, self._axes[x], self._rows) if x in self._axes else x.known_dims
        return self.op.assume(result, dims)

    def _view(self, call: Call, x: Tensor, inputs: Inputs) -> Tensor:
        y = call.outputs[0]
        if call.operator == "Identity":
            self._axes[y] = self._axes[x]
            return self.op.Identity(self[x.value])
        self._axes[y] = axis = 0 if y.rank else _STACKED
        [one] = self.copy(call.node, [self._like_one_row(x), *inputs[1:]])
        in_order = self[x.value] if _leads(x, self._axes[x]) else self._along(x, _STACKED)
        return shapes.reshape(self.op, in_order, self._all_sizes(self.op.assume(one, y.dims), axis))

    def _for_all_rows(self, call: Call, inputs: Inputs) -> Sequence[Tensor]:
        operands, y = {i: x for i, x in enumerate(call.inputs) if x is not None}, call.outputs[0]

        def cost(way: tuple[int, dict[int, int]]) -> tuple[int, bool]:
            return sum(self._axes.get(operands[i]) != own for i, own in way[1].items()), y.dims[way[0]] != 1

        axis, along = min(self._plan.ways(call), key=cost)
        given = [self._along(operands[i], along[i]) if i in along else x for i, x in enumerate(inputs)]
        if call.operator == "Expand":
            [one] = self.copy(call.node, [self._like_one_row(operands[0]), *inputs[1:]])
            given[1] = self._all_sizes(self.op.assume(one, y.dims), axis)
        elif call.operator == "Resize" and given[3:] and (sizes := given[3]) is not None and not shapes.is_empty(sizes):
            given[3] = sizes * shapes.vector(self.op, self._count, [1] * (y.rank - 1))
        for result in self._plan.varying.intersection(call.outputs):
            self._axes[result] = 1 if call.operator in RECURRENT and result is not y else axis
        return self._emitted(call.node, given)

    def _in_turn(self, exits: Sequence[Tensor]) -> None:
        calls = _ancestors(self._plan.looped, exits)
        made = {y for call in calls for y in call.outputs}
        read = dict.fromkeys(x for call in calls for x in call.operands if x is not None and x not in made)
        outer = {x: self._along(x, _STACKED) if x in self._axes else self[x.value] for x in read}

        def one_row(body: Builder, index: Tensor, _: Sequence[Tensor]) -> list[Tensor]:
            rows = {x: body.assume(body.Gather(y, index), x.dims) for x, y in outer.items() if x in self._axes}
            again = Rebuild(body, {x.value: y for x, y in (outer | rows).items()})
            again.run(call.node for call in calls)
            return [again[x.value] for x in exits]

        for x, stack in zip(exits, loops.counted(self.op, self.op.Squeeze(self._count), [], one_row), strict=True):
            if x in self._plan.varying:
                self._axes[x] = _STACKED
                stack = self.op.assume(stack, _with_rows(x.dims, _STACKED, self._rows))
                self.bound[x.value] = shapes.reshape(self.op, stack, self._count, shapes.shape(self.op, stack, 1))
            else:
                self.bound[x.value] = self._assume(x, self.op.Gather(stack, 0))

    def _along(self, x: Tensor, axis: int) -> Tensor:
        """`x` with its rows along this axis. One that all rows share is repeated."""
        op, held = self.op, self._axes.get(x)
        if held == axis:
            return self[x.value]
        one = self._like_one_row(x)
        if held is None:
            stack = op.Expand(self[x.value], self._all_sizes(one, _STACKED))
        elif held == _STACKED or _leads(x, held):
            stack = self[x.value]
        else:
            sizes = shapes.shape(op, one, 0, held), self._count, shapes.shape(op, one, held)
            apart = shapes.reshape(op, self[x.value], *sizes)
            stack = shapes.transpose(op, apart, [held, *range(held), *range(held + 1, x.rank + 1)])
        if not _leads(x, axis):
            stack = shapes.reshape(op, stack, self._all_sizes(one, _STACKED))
            stack = shapes.transpose(op, stack, [*range(1, axis + 1), 0, *range(axis + 1, x.rank + 1)])
        return op.assume(shapes.reshape(op, stack, self._all_sizes(one, axis)), _with_rows(x.dims, axis, self._rows))

    def _like_one_row(self, x: Tensor) -> Tensor:
        """A tensor of no meaning, with the sizes that `x` has in the model. It runs only if they are not fixed."""
        op, held, whole = self.op, self._axes.get(x), self[x.value]
        if held is None:
            return whole
        if x.static_dims is not None:
            sizes = op.constant(list(x.static_dims))
        elif held == _STACKED:
            sizes = shapes.shape(op, whole, 1)
        else:
            own = dim if isinstance(dim := x.dims[held], int) else shapes.size(op, whole, held) / self._count
            sizes = shapes.vector(op, shapes.shape(op, whole, 0, held), own, shapes.shape(op, whole, held + 1))
        return op.assume(shapes.full(op, sizes, 0, BOOL), x.dims)

    def _all_sizes(self, one: Tensor, axis: int) -> Tensor:
        op = self.op
        if axis == _STACKED:
            return shapes.vector(op, self._count, shapes.shape(op, one))
        rows = self._count if one.dims[axis] == 1 else self._count * shapes.size(op, one, axis)
        return shapes.vector(op, shapes.shape(op, one, 0, axis), rows, shapes.shape(op, one, axis + 1))


def _leads(x: Tensor, axis: int) -> bool:
    """Whether rows along this axis lie one after another in memory."""
    return all(dim == 1 for dim in x.dims[: max(axis, 0)])


def _broadcasts(call: Call, index: int) -> bool:
    """Whether this input may keep the size 1 where the result has more."""
    is_added = index > 0 and call.operator in ("Gemm", "PRelu", "LayerNormalization")
    return is_added or call.operator in BROADCASTING or call.operator == "MatMul"
