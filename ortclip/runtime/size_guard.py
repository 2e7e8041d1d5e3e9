"""Refuses a batch that would make a tensor with more elements than the provider's own kernels can count."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import onnx_ir as ir

from ortclip.backends.gpu.lowering.chunked_loss import CHUNKS
from ortclip.errors import Error
from ortclip.fusion.patterns.linear_loss import FEWEST_CLASSES
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dims import Dims
from ortclip.graph.functions import DOMAIN
from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.graph.traits import RESHAPES, SHAPE_READERS

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# No tensor grows faster than this power of its inputs' sizes. Attention's scores take the second.
_DEGREE = 3


class ExtentGuard:
    """`source` is the model in standard operators, and `running` the same with kernels, which count in 64 bits.

    Working out every size takes about a second, so it is done only for batches far larger than one that has passed.
    """

    def __init__(self, source: ir.Model, running: ir.Model, limit: int) -> None:
        self._source, self._running, self._limit = source, running, limit
        own = (n for n in running.graph if n.domain != DOMAIN and n.op_type not in RESHAPES | SHAPE_READERS)
        self._watched = {
            value.name or "" for node in own for value in (*node.inputs, *node.outputs) if value is not None
        }
        values = (*source.graph.inputs, *(value for node in source.graph for value in node.outputs))
        # The shapes that have passed, each with its largest tensor. In the first, every dynamic size is 1.
        least = {value.name or "": _least(value) for value in source.graph.inputs}
        self._passed: list[tuple[Shapes, int]] = [(least, max(map(math.prod, map(_least, values)), default=1))]

    def check(self, shapes: Shapes) -> None:
        if any(largest * _growth(old, shapes) ** _DEGREE <= self._limit for old, largest in self._passed):
            return
        name, dims = max(self._sizes(shapes).items(), key=lambda item: math.prod(item[1]), default=("", ()))
        if math.prod(dims) > self._limit:
            raise Error(
                f"With this batch, {name!r} would have the shape {list(dims)}: {math.prod(dims):,} elements. "
                f"The provider's kernels count only to {self._limit:,}. Use a smaller batch, and accumulate."
            )
        self._passed.append((dict(shapes), max(math.prod(dims), 1)))

    def _sizes(self, shapes: Shapes) -> Shapes:
        """The source tells the sizes of what kernels write, and those the sizes of what was added between them."""
        source = _Sizes(self._source, shapes).found
        known = source | _Sizes(self._running, source).found
        watched = {name: _of_chunk(known[name], source.values()) for name in known.keys() & self._watched}
        return {name: tuple(n for n in dims if isinstance(n, int)) for name, dims in watched.items()}


def _of_chunk(dims: Dims, source: Iterable[Dims]) -> Dims:
    """A chunk of logits is no value of the source, and kernels hide its rows. They are a share of the logits'."""
    if len(dims) != 2 or isinstance(dims[0], int) or not isinstance(dims[1], int) or dims[1] < FEWEST_CLASSES:
        return dims
    rows = (math.prod(n for n in whole[:-1] if isinstance(n, int)) for whole in source if whole[-1:] == dims[1:])
    return -(-max(rows, default=1) // CHUNKS), dims[1]


class _Sizes(Replay):
    """Infers a model's sizes from those that are `given` by name."""

    def __init__(self, model: ir.Model, given: Mapping[str, Dims]) -> None:
        super().__init__(Builder("sizes", model.opset_imports[""]), {})
        self._given = given
        self.bound |= {value: self._source_of(value) for value in model.graph.inputs}
        with suppress(Error):  # the runtime will say what is wrong with such a batch
            self.run(model.graph)
        found = ((value.name or "", x) for value, x in self.bound.items())
        self.found: dict[str, Dims] = {
            name: x.dims for name, x in found if x.static_dims is not None or (x.known_dims and name not in given)
        }

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        return [*map(self._source_of, node.outputs)] if node.domain == DOMAIN else super().apply(node, inputs)

    def _source_of(self, value: ir.Value) -> Tensor:
        name = value.name or ""
        return self.op.input(
            self.op.unused_name(name), value.dtype or FLOAT, self._given.get(name, declared_dims(value))
        )


def _least(value: ir.Value) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else 1 for dim in value.shape or ())


def _growth(old: Shapes, new: Shapes) -> float:
    """Of the input that grows most. An axis that shrinks makes up for nothing."""

    def of_input(before: tuple[int, ...], after: tuple[int, ...]) -> float:
        before = before if len(before) == len(after) else (1,) * len(after)
        return math.prod(max(b / max(a, 1), 1) for a, b in zip(before, after, strict=True))

    return max((of_input(old.get(name, ()), shape) for name, shape in new.items()), default=1)
