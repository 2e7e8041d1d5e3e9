"""Sequences and optional values.

A sequence whose length is fixed is lowered to one SequenceConstruct, which its readers then look through,
so that exports of `split`, `chunk` and `unbind` leave no sequence behind. The rest have gradient rules.
"""

from ortclip.autodiff import gradient_types
from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor, Unsupported


def elements_of(sequence: Tensor) -> list[Tensor] | None:
    """The elements, if they are known while the graph is built."""
    source = sequence.producer
    if source is None or source.operator not in ("SequenceConstruct", "SequenceEmpty"):
        return None
    return [x for x in source.inputs if x is not None]


def _fixed_index(position: Tensor | None, default: int, length: int, *, inserting: bool = False) -> int | None:
    if position is not None and position.constant is None:
        return None
    index = default if position is None else position.integers()[0]
    if not -length <= index < length + inserting:
        raise Unsupported(f"its position {index} lies outside a sequence of {length}")
    return index


@lowering("SplitToSequence")
def split_into_elements(
    op: Builder, x: Tensor, lengths: Tensor | None = None, *, axis: int, keepdims: int
) -> Tensor | None:
    size = x.dims[axis]
    if lengths is not None and lengths.rank == 1:
        count, sizes = lengths.dims[0], op.cast(lengths, INT64)
    elif isinstance(size, int) and (lengths is None or lengths.constant is not None):
        step = 1 if lengths is None else max(lengths.integers()[0], 1)
        count, sizes = -(-size // step), op.constant([min(step, size - start) for start in range(0, size, step)])
    else:
        return None
    if not isinstance(count, int) or not count:
        return None
    parts = op.emit("Split", [x, sizes], {"axis": axis}, count)
    return op.SequenceConstruct(*(op.Squeeze(p, [axis]) if lengths is None and not keepdims else p for p in parts))


@lowering("SequenceAt")
def known_element(op: Builder, sequence: Tensor, position: Tensor) -> Tensor | None:
    if (elements := elements_of(sequence)) is not None:
        index = _fixed_index(position, 0, len(elements))
        return None if index is None else elements[index]
    source = sequence.producer
    if source is None or source.operator != "SplitToSequence" or source.inputs[0] is None:
        return None
    x, length, axis = source.inputs[0], (*source.inputs, None)[1], source.attributes.get("axis", 0)
    at = op.Reshape(op.cast(position, INT64), [1])
    if length is None:
        return op.Gather(x, at if source.attributes.get("keepdims", 1) else op.Squeeze(at), axis=axis)
    if length.rank:
        return None
    length = op.Reshape(op.cast(length, INT64), [1])
    start = length * op.Where(at < 0, (shapes.size(op, x, axis) + length - 1) / length + at, at)
    return op.Slice(x, start, start + length, [axis])


@lowering("SequenceInsert")
def with_element(op: Builder, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor | None:
    elements = elements_of(sequence)
    if elements is None or (index := _fixed_index(position, len(elements), len(elements), inserting=True)) is None:
        return None
    return op.SequenceConstruct(*elements[:index], x, *elements[index:])


@lowering("SequenceErase")
def without_element(op: Builder, sequence: Tensor, position: Tensor | None = None) -> Tensor | None:
    elements = elements_of(sequence)
    if elements is None or (index := _fixed_index(position, -1, len(elements))) is None:
        return None
    del elements[index]
    return op.SequenceConstruct(*elements) if elements else op.SequenceEmpty(dtype=sequence.dtype)


@lowering("SequenceLength")
def known_length(op: Builder, sequence: Tensor) -> Tensor | None:
    return None if (elements := elements_of(sequence)) is None else op.constant(len(elements))


@lowering("ConcatFromSequence")
def concat_elements(op: Builder, sequence: Tensor, *, axis: int, new_axis: int) -> Tensor | None:
    if not (elements := elements_of(sequence)):
        return None
    return op.Concat(*(op.Unsqueeze(x, [axis]) if new_axis else x for x in elements), axis=axis)


@lowering("OptionalGetElement")
def optional_element(op: Builder, optional: Tensor) -> Tensor | None:
    source = optional.producer
    if source is not None and source.operator == "Optional":
        return next(iter(source.inputs), None)
    return None if optional.is_optional else optional


def _from_start(op: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    at = op.Reshape(op.cast(position, INT64), [])
    return op.Where(at < 0, at + op.SequenceLength(sequence), at)


@gradient("SequenceConstruct")
def construct(op: Builder, dy: Tensor, y: Tensor, *elements: Tensor) -> list[Tensor]:
    return [op.SequenceAt(dy, index) for index in range(len(elements))]


@gradient("SequenceAt")
def element(op: Builder, dy: Tensor, y: Tensor, sequence: Tensor, position: Tensor) -> Tensor:
    at = _from_start(op, sequence, position)
    return op.SequenceInsert(op.SequenceErase(gradient_types.zeros(op, sequence), at), dy, at)


@gradient("SequenceInsert")
def insert(
    op: Builder, dy: Tensor, y: Tensor, sequence: Tensor, x: Tensor, position: Tensor | None = None
) -> tuple[Tensor, ...]:
    at = op.SequenceLength(sequence) if position is None else _from_start(op, sequence, position)
    return op.SequenceErase(dy, at), op.SequenceAt(dy, at)


@gradient("SequenceErase")
def erase(op: Builder, dy: Tensor, y: Tensor, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    at = _from_start(op, sequence, op.constant(-1) if position is None else position)
    return op.SequenceInsert(dy, shapes.zeros_like(op, op.SequenceAt(sequence, at)), at)


@gradient("SplitToSequence")
def split(
    op: Builder, dy: Tensor, y: Tensor, x: Tensor, lengths: Tensor | None = None, *, axis: int, keepdims: int
) -> Tensor:
    return op.ConcatFromSequence(dy, axis=axis % x.rank, new_axis=lengths is None and not keepdims)


@gradient("ConcatFromSequence")
def concat(op: Builder, dy: Tensor, y: Tensor, sequence: Tensor, *, axis: int, new_axis: int) -> Tensor:
    if new_axis:
        return op.SplitToSequence(dy, axis=axis, keepdims=0)

    def length(body: Builder, x: Tensor) -> Tensor:
        return body.Gather(body.Shape(x), [axis])

    return op.SplitToSequence(
        dy, op.ConcatFromSequence(gradient_types.for_each(op, length, sequence), axis=0), axis=axis
    )
