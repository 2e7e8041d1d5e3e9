"""Runs a wide layer, its loss and their gradients on a part of the rows at a time, so the logits never exist whole.

Any loss will do whose rows do not meet before its gradient is known. Nothing is computed twice.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ortclip.backends.gpu.schedule.inlining import broadcasts, is_plain, reduced_axes
from ortclip.backends.gpu.schedule.storage import needed_for
from ortclip.fusion.canonical.intrinsics import PARTIAL_SUMS, intrinsic
from ortclip.fusion.canonical.trace import Share, Trace, makers_of, operand, typical, volume
from ortclip.fusion.regions import stage_of
from ortclip.graph import shapes, traits
from ortclip.graph.builder import NAMESPACE
from ortclip.graph.dims import Dim, product, symbol
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Call, Tensor

CHUNKS = 4
# With fewer, the logits are no larger than other activations.
FEWEST_CLASSES = 1024
_FEWEST_ROWS = 1024

_Readers = Mapping[Tensor | None, Sequence[Call]]


def chunk_classifiers(trace: Trace) -> None:
    for layer in [call for call in trace.calls if _is_wide_layer(trace, call)]:
        readers = defaultdict(list)
        for call in (live := needed_for(trace, trace.outputs)):
            for x in call.operands:
                readers[x].append(call)
        if layer in live and (head := _Head(trace, layer, readers)).is_closed() and head.saves_memory():
            head.replace()


def _is_wide_layer(trace: Trace, call: Call) -> bool:
    y = call.outputs[0]
    if call.operator != "Gemm" or stage_of(call.node) != "forward" or not is_plain(trace, y):
        return False
    (rows, classes), depth = y.dims, (operand(y).known_dims or (0,))[-1]
    is_wide = isinstance(classes, int) and classes >= FEWEST_CLASSES and classes > 4 * typical(depth)
    return is_wide and typical(rows) >= _FEWEST_ROWS


class _Head:
    """The calls that make or read tensors of rows × classes, with those between them. All are seen as matrices."""

    def __init__(self, trace: Trace, layer: Call, readers: _Readers) -> None:
        self._trace, self._readers = trace, readers
        self._rows, self._classes = layer.outputs[0].dims
        core = _closure([layer], self._joined_by_logits)
        self._later = _closure(core, lambda call: (reader for y in call.outputs for reader in readers.get(y, ())))
        self._inside = self._later & _closure(core, makers_of)
        self._calls = [call for call in trace.calls if call in self._inside]
        self._results = [
            y for call in self._calls for y in call.outputs if not self._inside.issuperset(readers.get(y, ()))
        ]

    def _joined_by_logits(self, call: Call) -> Iterator[Call]:
        yield from (reader for y in call.outputs if self._is_wide(y) for reader in self._readers.get(y, ()))
        yield from (maker for maker in makers_of(call) if self._keeps_rows(maker) and self._is_wide(maker.outputs[0]))

    def is_closed(self) -> bool:
        """Whether each row goes its own way, and sums over the rows are only for others to read."""
        made = {y for call in self._calls for y in call.outputs}
        products = (call for call in self._calls if call.operator == "Gemm")
        sums = [y for call in self._calls if self._sums_rows(call) for y in call.outputs]
        return (
            all(self._keeps_rows(call) or self._sums_rows(call) for call in self._calls)
            and not any(operand(call.outputs[0], 1) in made for call in products if not self._sums_rows(call))
            and all(self._inside.isdisjoint(self._readers.get(y, ())) for y in sums)
            and not any(y.value.is_graph_output() for y in made)
            and not any(y in reader.captures for y in self._results for reader in self._readers[y])
        )

    def saves_memory(self) -> bool:
        """Each chunk has a gradient of its own for the weight."""
        kept = (typical(volume(y)) * (CHUNKS if self._sums_rows(y.producer) else 1) for y in self._results)
        return sum(kept) < typical(self._rows) * typical(self._classes)

    def _has_rows(self, x: Tensor | None) -> bool:
        return x is not None and is_plain(self._trace, x) and x.rank > 1 and product(x.dims[:-1]) == self._rows

    def _is_wide(self, x: Tensor) -> bool:
        return self._has_rows(x) and x.dims[-1] == self._classes and not self._sums_rows(x.producer)

    def _keeps_rows(self, call: Call) -> bool:
        y, inputs = call.outputs[0], [x for x in call.inputs if x is not None]
        if len(call.outputs) > 1 or call in self._trace.left_to_runtime or not self._has_rows(y):
            return False
        match call.operator:
            case "Reshape":
                return self._trace.is_reshape(y) and self._has_rows(inputs[0])
            case "Expand":
                return is_plain(self._trace, inputs[0]) and broadcasts(inputs[0].dims, y.dims)
            case "Gemm":
                return not call.attributes.get("transA") and len(inputs) == 2 and self._has_rows(inputs[0])
            case "ReduceSum" | "ReduceMax":
                return self._has_rows(inputs[0]) and inputs[0].rank == y.rank and _axes(call) == [y.rank - 1]
            case "GatherElements" | "ScatterElements":
                is_along = call.attributes.get("axis", 0) in (-1, y.rank - 1)
                return is_along and all(self._has_rows(x) and x.dims[:-1] == y.dims[:-1] for x in inputs)
        fits = all(is_plain(self._trace, x) and broadcasts(x.dims, y.dims) for x in inputs)
        return call.operator in traits.ELEMENTWISE and fits

    def _sums_rows(self, call: Call | None) -> bool:
        if call is None or not call.inputs or not self._has_rows(x := call.inputs[0]):
            return False
        assert x is not None
        if call.operator == "Gemm":
            flips = call.attributes.get("transA", 0), call.attributes.get("transB", 0)
            return flips == (1, 0) and len(call.inputs) == 2 and self._has_rows(call.inputs[1])
        leading = {axis for axis in range(x.rank - 1) if x.dims[axis] != 1}
        is_sum = call.operator in ("ReduceSum", PARTIAL_SUMS) and not call.attributes.get("centred")
        return is_sum and leading <= set(_axes(call) or [-1])

    def replace(self) -> None:
        op, old = self._trace, list(self._trace.calls)
        with op.scope(self._calls[-1].node.metadata_props[NAMESPACE]):
            size = self._chunk_size()
            chunks = [self._through(_Chunk(op, self._rows, size, index)) for index in range(CHUNKS)]
            joined = {y: self._joined(y, [chunk[y] for chunk in chunks], size) for y in self._results}
        for y, new in joined.items():
            for reader in (reader for reader in self._readers[y] if reader not in self._inside):
                reader.inputs = tuple(new if x is y else x for x in reader.inputs)
                for index in (index for index, value in enumerate(reader.node.inputs) if value is y.value):
                    reader.node.replace_input_with(index, new.value)
        first = [call for call in old[: old.index(self._calls[-1])] if call not in self._later]
        op.reorder([*first, *op.calls[len(old) :], *old])

    def _chunk_size(self) -> Dim:
        if isinstance(self._rows, int):
            return -(-self._rows // CHUNKS)
        op, size = self._trace, symbol(Share(self._rows, CHUNKS))
        op.measure(op.assume(shapes.positions(op, (op.sizes((self._rows,)) + (CHUNKS - 1)) / CHUNKS), [size]))
        return size

    def _through(self, chunk: "_Chunk") -> Mapping[Tensor, Tensor]:
        for call in self._calls:
            chunk.parts[call.outputs[0]] = chunk.summed(call) if self._sums_rows(call) else chunk.kept(call)
        return chunk.parts

    def _joined(self, y: Tensor, parts: Sequence[Tensor], size: Dim) -> Tensor:
        op = self._trace
        if self._sums_rows(y.producer):
            wide = (op.cast(part, FLOAT) if part.dtype in HALF_TYPES else part for part in parts)
            return op.reshaped(op.cast(functools.reduce(op.Add, wide), y.dtype), y.dims)
        whole = op.assume(op.Concat(*parts, axis=0), [product([CHUNKS, size]), y.dims[-1]])
        assert whole.producer is not None
        op.left_to_runtime.add(whole.producer)  # or its readers' kernels would compute the parts, from all the logits
        return op.reshaped(_rows_at(op, whole, _positions(op, self._rows)), y.dims)


class _Chunk:
    """Some of the rows. The last chunk is filled up with copies of the last row, which no sum counts."""

    def __init__(self, op: Trace, rows: Dim, size: Dim, index: int) -> None:
        self._op, self._rows, self._size = op, rows, size
        self._places = _positions(op, size) + _number(op, product([index, size]))
        self._is_real = op.reshaped(self._places < _number(op, rows), [size, 1])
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
        axes = [0, 1] if operand(y).rank - 1 in (_axes(call) or ()) else [0]
        if call.operator == PARTIAL_SUMS:  # other stretches, but only their sum is read
            return intrinsic(op, PARTIAL_SUMS, parts, y.dtype, y.dims, **call.attributes | {"axes": axes})
        return op.ReduceSum(parts[0], axes)

    def _part(self, x: Tensor) -> Tensor:
        if x not in self.parts:
            self.parts[x] = _rows_at(self._op, self._op.reshaped(x, [self._rows, x.dims[-1]]), self._places)
        return self.parts[x]

    def _spread(self, x: Tensor, y: Tensor) -> Tensor:
        """For an operand that may be broadcast over the rows of `y`."""
        if product(x.dims[:-1]) == 1:
            return self._op.reshaped(x, x.dims[-1:])
        return self._part(x if x in self.parts else _expanded(self._op, x, (*y.dims[:-1], x.dims[-1])))


def _axes(call: Call) -> list[int] | None:
    """Of a reduction, if they are given and fixed."""
    is_fixed = call.operator == PARTIAL_SUMS or (
        len(call.inputs) > 1 and operand(call.outputs[0], 1).constant is not None
    )
    return reduced_axes(call) if is_fixed and not call.attributes.get("noop_with_empty_axes") else None


def _number(op: Trace, size: Dim) -> Tensor:
    return op.reshaped(op.sizes((size,)), ())


def _positions(op: Trace, size: Dim) -> Tensor:
    return op.assume(op.Range(0, _number(op, size), 1), [size])


def _expanded(op: Trace, x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
    return x if x.dims == dims else op.assume(op.Expand(x, op.sizes(dims)), dims)


def _rows_at(op: Trace, x: Tensor, places: Tensor) -> Tensor:
    """The last row stands in for any beyond it."""
    return op.Gather(x, op.Min(places, _number(op, x.dims[0]) - 1))


def _closure(calls: Iterable[Call], neighbours: Callable[[Call], Iterable[Call]]) -> set[Call]:
    found, pending = set[Call](), list(calls)
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += neighbours(call)
    return found
