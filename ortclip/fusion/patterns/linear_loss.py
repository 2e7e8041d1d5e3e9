"""A wide linear layer, its loss and the gradients of both, which can run on some rows at a time.

The logits then never exist whole, and nothing is computed twice. Any loss will do whose rows do not meet before its
gradient is known.
"""

from collections.abc import Iterator

from ortclip.fusion.canonical.trace import is_plain, makers_of, operand
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, stage_of
from ortclip.graph.axes import inputs_along, reduced_axes
from ortclip.graph.dims import product
from ortclip.graph.replay import describe
from ortclip.graph.tensor import Call, Tensor
from ortclip.iterables import reachable

LINEAR_LOSS = "LinearLoss"
# With fewer, the logits are no larger than other activations.
FEWEST_CLASSES = 1024


def find_linear_losses(plan: Plan) -> Iterator["LinearLoss"]:
    for layer in (call for call in plan.calls if _is_wide_layer(plan, call)):
        found = LinearLoss(plan, layer)
        if found.is_last_layer():
            yield found


def _is_wide_layer(plan: Plan, call: Call) -> bool:
    y = call.outputs[0]
    if call.operator not in ("Gemm", "MatMul") or stage_of(call.node) != "forward" or not is_plain(plan.trace, y):
        return False
    is_linear = y.rank > 1 and len(operand(y, 1).known_dims or ()) == 2
    return is_linear and isinstance(classes := y.dims[-1], int) and classes >= FEWEST_CLASSES


class LinearLoss:
    """The calls that make or read tensors of rows × classes, with those between them. All are seen as matrices."""

    def __init__(self, plan: Plan, layer: Call) -> None:
        self._plan, self._readers, self.layer = plan, plan.readers, layer
        self.rows, self.classes = product(layer.outputs[0].dims[:-1]), layer.outputs[0].dims[-1]
        self._core = set(reachable([layer], self._joined_by_logits))

    def is_last_layer(self) -> bool:
        """Whether a gradient comes back, and no other layer reads the wide tensors first."""
        is_read = any(_is_matmul(call) and stage_of(call.node) == "forward" for call in self._core - {self.layer})
        return not is_read and any(stage_of(call.node) == "backward" for call in self._core)

    def close(self) -> None:
        """Finds its `calls` and `results`. Each row must go its own way, and sums over rows are for others to read."""
        readers = self._readers
        self.later = set(reachable(self._core, lambda call: (reader for y in call.outputs for reader in readers[y])))
        inside = self.later.intersection(reachable(self._core, makers_of))
        self.calls = sorted(inside, key=lambda call: self._plan.order[call.node])
        made = {y for call in self.calls for y in call.outputs}
        self.results = [y for call in self.calls for y in call.outputs if not inside.issuperset(readers[y])]
        for call in self.calls:
            y = call.outputs[0]
            if self.sums_rows(call):
                mixes = not inside.isdisjoint(readers[y])
            else:
                mixes = not self._keeps_rows(call) or (_is_matmul(call) and operand(y, 1) in made)
            if mixes:
                raise Declined(f"{describe(call.node)} lets the rows meet before their gradients are known")
            if self.is_wide(y) and y.value in self._plan.read:
                raise Declined(f"{y.name!r} is needed whole")
        self.results += [y for y in made if y.value in self._plan.read and y not in self.results]

    def has_rows(self, x: Tensor | None) -> bool:
        return x is not None and is_plain(self._plan.trace, x) and x.rank > 1 and product(x.dims[:-1]) == self.rows

    def is_wide(self, x: Tensor) -> bool:
        return self.has_rows(x) and x.dims[-1] == self.classes and not self.sums_rows(x.producer)

    def sums_rows(self, call: Call | None) -> bool:
        if call is None or not call.inputs or not self.has_rows(call.inputs[0]):
            return False
        if call.operator == "Gemm":
            flips = call.attributes.get("transA", 0), call.attributes.get("transB", 0)
            return flips == (1, 0) and len(call.inputs) == 2 and self.has_rows(call.inputs[1])
        x = operand(call.outputs[0])
        leading = {axis for axis in range(x.rank - 1) if x.dims[axis] != 1}
        return self._plan.trace.is_sum(call) and leading <= set(reduced_axes(call) or [-1])

    def _joined_by_logits(self, call: Call) -> Iterator[Call]:
        yield from (reader for y in call.outputs if self.is_wide(y) for reader in self._readers[y])
        yield from (maker for maker in makers_of(call) if self.is_wide(maker.outputs[0]) and self._keeps_rows(maker))

    def _keeps_rows(self, call: Call) -> bool:
        trace, y = self._plan.trace, call.outputs[0]
        if len(call.outputs) > 1 or call in trace.left_to_runtime or not self.has_rows(y):
            return False
        if call.operator == "Reshape":
            return trace.is_reshape(y) and self.has_rows(operand(y))
        may_repeat = call.operator not in ("GatherElements", "ScatterElements")
        for axis in range(y.rank - 1):
            if not (along := inputs_along(call, axis)) and call.operator != "Expand":
                return False
            for x, own in ((operand(y, index), own) for index, own in along.items()):
                fits = x.dims[own] == y.dims[axis] or (may_repeat and x.dims[own] == 1)
                if not (fits and is_plain(trace, x) and own - x.rank == axis - y.rank):
                    return False
        return True


def _is_matmul(call: Call) -> bool:
    return call.operator in ("Gemm", "MatMul")
