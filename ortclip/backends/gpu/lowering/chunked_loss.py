"""Chunked linear cross-entropy: the last layer, its loss and their gradients, on a quarter of the rows at a time."""

import functools
from collections.abc import Sequence

from ortclip.autodiff.gradient_types import widened
from ortclip.backends.gpu.schedule.intrinsics import PARTIAL_SUMS
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.intrinsics import intrinsic
from ortclip.fusion.canonical.trace import Share, maker_of, operand, typical, volume
from ortclip.fusion.patterns.linear_loss import LINEAR_LOSS, LinearLoss, find_linear_losses
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Decision, Declined, place_of
from ortclip.graph import shapes, traits
from ortclip.graph.axes import reduced_axes
from ortclip.graph.dims import Dim, product, symbol
from ortclip.graph.replay import describe
from ortclip.graph.tensor import Call, Tensor

CHUNKS = 4
_FEWEST_ROWS = 1024
_CHUNKED = traits.ELEMENTWISE | {
    *("Reshape", "Expand", "Gemm", "ReduceSum", "ReduceMax", "GatherElements", "ScatterElements", PARTIAL_SUMS)
}


def chunk_losses(trace: GpuTrace) -> list[Decision]:
    plan, chunked = Plan(trace), []
    for layer in [found.layer for found in find_linear_losses(plan)]:
        with plan.attempt(LINEAR_LOSS, layer):
            if layer in plan.calls:
                loss = LinearLoss(plan, layer)
                _require_support(plan, loss)
                _replace(trace, plan, loss)
                chunked.append(Decision(LINEAR_LOSS, place_of(layer.node), tuple(x.node.op_type for x in loss.calls)))
                plan = Plan(trace)
    return chunked


def _require_support(plan: Plan, loss: LinearLoss) -> None:
    rows, classes = typical(loss.rows), typical(loss.classes)
    if rows < _FEWEST_ROWS or classes <= 4 * typical(operand(loss.layer.outputs[0]).dims[-1]):
        raise Declined("the logits are small beside the layer's weight")
    loss.close()
    for call in loss.calls:
        if call.operator not in _CHUNKED or (call.operator == "Gemm" and len(call.inputs) != 2):
            raise Declined(f"{describe(call.node)} has no form for a chunk of rows")
    for y in loss.results:
        if y.value in plan.read or any(y in reader.captures for reader in plan.readers[y]):
            raise Declined(f"{y.name!r} is read outside the graph")
    # Each chunk has a gradient of its own for the weight.
    if sum(typical(volume(y)) * (CHUNKS if loss.sums_rows(y.producer) else 1) for y in loss.results) >= rows * classes:
        raise Declined("the chunks' results would take more memory than the logits")


def _replace(op: GpuTrace, plan: Plan, loss: LinearLoss) -> None:
    old = list(op.calls)
    with op.scope(place_of(loss.calls[-1].node)):
        size, chunks = _chunk_size(op, loss.rows), []
        for index in range(CHUNKS):
            chunks.append(chunk := _Chunk(op, loss.rows, size, index))
            for call in loss.calls:
                chunk.parts[call.outputs[0]] = chunk.summed(call) if loss.sums_rows(call) else chunk.kept(call)
        joined = {y: _joined(op, loss, y, [chunk.parts[y] for chunk in chunks], size) for y in loss.results}
    for y, new in joined.items():
        for reader in (reader for reader in plan.readers[y] if reader not in loss.calls):
            reader.inputs = tuple(new if x is y else x for x in reader.inputs)
            for index in (index for index, value in enumerate(reader.node.inputs) if value is y.value):
                reader.node.replace_input_with(index, new.value)
    first = [call for call in old[: old.index(loss.calls[-1])] if call not in loss.later]
    op.reorder([*first, *op.calls[len(old) :], *old])


def _chunk_size(op: GpuTrace, rows: Dim) -> Dim:
    if isinstance(rows, int):
        return -(-rows // CHUNKS)
    size = symbol(Share(rows, CHUNKS))
    op.measure(op.assume(shapes.positions(op, (op.sizes((rows,)) + (CHUNKS - 1)) / CHUNKS), [size]))
    return size


def _joined(op: GpuTrace, loss: LinearLoss, y: Tensor, parts: Sequence[Tensor], size: Dim) -> Tensor:
    if loss.sums_rows(y.producer):
        wide = (widened(op, part) for part in parts)
        return op.reshaped(op.cast(functools.reduce(op.Add, wide), y.dtype), y.dims)
    whole = op.assume(op.Concat(*parts, axis=0), [product([CHUNKS, size]), y.dims[-1]])
    op.left_to_runtime.add(maker_of(whole))  # or its readers' kernels would compute the parts, from all the logits
    return op.reshaped(_rows_at(op, whole, _positions(op, loss.rows)), y.dims)


class _Chunk:
    """Some of the rows. The last chunk is filled up with copies of the last row, which no sum counts."""

    def __init__(self, op: GpuTrace, rows: Dim, size: Dim, index: int) -> None:
        self._op, self._rows, self._size = op, rows, size
        self._places = _positions(op, size) + op.number(product([index, size]))
        self._is_real = op.reshaped(self._places < op.number(rows), [size, 1])
        self.parts: dict[Tensor, Tensor] = {}

    def kept(self, call: Call) -> Tensor:
        op, y = self._op, call.outputs[0]
        match call.operator:
            case "Reshape":
                return self._part(operand(y))
            case "Expand":
                return _expanded(op, self._spread(operand(y), y), (self._size, y.dims[-1]))
            case "Gemm":
                return op.Gemm(self._part(operand(y)), operand(y, 1), **call.attributes)
            case "ReduceSum" | "ReduceMax":
                return op.emit(call.operator, [self._part(operand(y)), [1]])[0]
        inputs = [None if x is None else self._spread(x, y) for x in call.inputs]
        part = op.emit(call.operator, inputs, call.attributes | ({"axis": 1} if "axis" in call.attributes else {}))[0]
        return _expanded(op, part, (self._size, y.dims[-1]))

    def summed(self, call: Call) -> Tensor:
        op, y = self._op, call.outputs[0]
        parts = [self._part(x) for x in call.inputs[: 2 if call.operator == "Gemm" else 1] if x is not None]
        narrower = min(parts, key=lambda part: typical(part.dims[1]))
        parts[parts.index(narrower)] = op.Where(self._is_real, narrower, 0)
        if call.operator == "Gemm":
            return op.Gemm(*parts, **call.attributes)
        axes = [0, 1] if operand(y).rank - 1 in reduced_axes(call) else [0]
        if call.operator == PARTIAL_SUMS:  # other stretches, but only their sum is read
            return intrinsic(op, PARTIAL_SUMS, parts, y.dtype, y.dims, **call.attributes | {"axes": axes})
        return op.ReduceSum(parts[0], axes)

    def _part(self, x: Tensor) -> Tensor:
        if x not in self.parts:
            self.parts[x] = _rows_at(self._op, self._op.reshaped(x, [self._rows, x.dims[-1]]), self._places)
        return self.parts[x]

    def _spread(self, x: Tensor, y: Tensor) -> Tensor:
        """This chunk's part of an operand that may be broadcast over the rows of `y`."""
        if product(x.dims[:-1]) == 1:
            return self._op.reshaped(x, x.dims[-1:])
        return self._part(x if x in self.parts else _expanded(self._op, x, (*y.dims[:-1], x.dims[-1])))


def _positions(op: GpuTrace, size: Dim) -> Tensor:
    return op.assume(op.Range(0, op.number(size), 1), [size])


def _expanded(op: GpuTrace, x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
    return x if x.dims == dims else op.expanded(x, dims)


def _rows_at(op: GpuTrace, x: Tensor, places: Tensor) -> Tensor:
    """The last row stands in for any beyond it."""
    return op.Gather(x, op.Min(places, op.number(x.dims[0]) - 1))
