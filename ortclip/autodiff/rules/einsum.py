"""Einsum, as transposes, sums and matmuls, which run in 16 bits on every provider."""

from collections import Counter
from typing import NamedTuple

from ortclip.autodiff.registry import lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor, Unsupported


class _Indexed(NamedTuple):
    tensor: Tensor
    # A letter for each axis. Those under an ellipsis are numbered from its end: "0", "1"...
    labels: list[str]

    def arranged(self, op: Builder, order: list[str]) -> Tensor:
        return shapes.transpose(op, self.tensor, [self.labels.index(label) for label in order])

    def size(self, op: Builder, label: str) -> Tensor:
        return shapes.size(op, self.tensor, self.labels.index(label))


@lowering("Einsum")
def einsum(op: Builder, *operands: Tensor, equation: str) -> Tensor | None:
    if not operands[0].is_float:
        return None
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise Unsupported(f"its equation {equation!r} does not fit its {len(operands)} inputs")
    terms = [_Indexed(x, _labels(text, x.rank)) for text, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    hidden = sum(label.isdigit() for label in counts) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + hidden)

    result, *rest = (_diagonal(op, term) for term in terms)
    while rest:
        other = rest.pop(0)
        needed = {*wanted, *(label for term in rest for label in term.labels)}
        a, b = _summed(op, result, needed | {*other.labels}), _summed(op, other, needed | {*result.labels})
        result = _matmul(op, a, b, needed)
    return _summed(op, result, set(wanted)).arranged(op, wanted)


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise Unsupported(f"the term {text!r} of its equation does not fit {rank} axes")
    return [*before, *map(str, reversed(range(hidden))), *after]


def _diagonal(op: Builder, term: _Indexed) -> _Indexed:
    """Leaves one axis for each label."""
    x, labels = term
    repeated = next((label for label in labels if labels.count(label) > 1), None)
    if repeated is None:
        return term
    pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
    others = [axis for axis in range(x.rank) if axis not in pair]
    length, squares = term.size(op, repeated), shapes.transpose(op, x, others + pair)
    flat = shapes.reshape(op, squares, shapes.shape(op, squares, 0, -2), length * length)
    diagonal = op.Gather(flat, shapes.positions(op, length) * (length + 1), axis=-1)
    return _diagonal(op, _Indexed(diagonal, [*(labels[axis] for axis in others), repeated]))


def _summed(op: Builder, term: _Indexed, needed: set[str]) -> _Indexed:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Indexed(shapes.total(op, term.tensor, axes), [label for label in term.labels if label in needed])


def _matmul(op: Builder, a: _Indexed, b: _Indexed, needed: set[str]) -> _Indexed:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(op, batch + rows + inner), b.arranged(op, batch + columns + inner)
    if inner and left.dims[-len(inner) :] != right.dims[-len(inner) :]:  # a size of 1 broadcasts here too
        left = op.Expand(left, shapes.shape(op, right, -len(inner)))
        right = op.Expand(right, shapes.shape(op, left, -len(inner)))

    def matrices(x: Tensor, free: list[str]) -> Tensor:
        start, end = len(batch), len(batch) + len(free)
        if len(free) == len(inner) == 1:
            return x
        sizes = shapes.shape(op, x, 0, start), shapes.volume(op, x, start, end), shapes.volume(op, x, end)
        return shapes.reshape(op, x, *sizes)

    y = op.MatMul(matrices(left, rows), shapes.swap_axes(op, matrices(right, columns)))
    if not len(rows) == len(columns) == 1:
        free = [*(a.size(op, label) for label in rows), *(b.size(op, label) for label in columns)]
        y = shapes.reshape(op, y, shapes.shape(op, y, 0, -2), *free)
    return _Indexed(y, batch + rows + columns)
