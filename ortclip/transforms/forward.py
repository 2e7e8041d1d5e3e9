"""A model's lowered forward pass, and how it is given other inputs than the model's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.frontends.feeding import note_feeding
from ortclip.graph import shapes
from ortclip.graph.builder import NAMESPACE, Builder
from ortclip.graph.dims import Dim, Dims, symbol
from ortclip.graph.replay import Replay
from ortclip.graph.tensor import Tensor
from ortclip.losses.terms import Total


@dataclass
class Forward:
    """A lowered forward pass. All tensors are by their names in the model."""

    op: Builder
    batch: dict[str, Tensor]
    # Of each input that has rows, their axis. The first gives the size of the batch.
    axes: dict[str, int]
    weights: dict[str, Tensor]
    new_statistics: dict[str, Tensor]
    outputs: dict[str, Tensor]
    inner: dict[str, Tensor]
    # As in `LossContext`.
    members: Tensor | None = None
    parts: Mapping[Tensor, list[Total]] = field(default_factory=dict)

    @property
    def rows(self) -> Dim | None:
        return next((self.batch[name].dims[axis] for name, axis in self.axes.items()), None)

    def begun_again(self, dims: Mapping[str, Dims]) -> tuple[Builder, dict[ir.Value, Tensor]]:
        """A new builder that has the inputs and weights, with other sizes for some inputs."""
        op = Builder("objective", self.op.opset)
        op.graph.opset_imports.update(self.op.graph.opset_imports)
        op.functions.update(self.op.functions)
        return op, {x.value: op.input(x.name, x.dtype, dims.get(x.name, x.known_dims)) for x in self.op.inputs}

    def moved_to(self, op: Builder, find: Callable[[Tensor], Tensor]) -> "Forward":
        """`find` gives what stands for a computed tensor in `op`."""
        inputs = dict(zip(self.op.inputs, op.inputs, strict=True))
        given = ({name: inputs[x] for name, x in table.items()} for table in (self.batch, self.weights))
        tables = self.new_statistics, self.outputs, self.inner
        statistics, outputs, inner = ({name: find(x) for name, x in table.items()} for table in tables)
        return Forward(op, next(given), self.axes, next(given), statistics, outputs, inner)


class Rebuild(Replay):
    """Copies a graph that the builder made."""

    def namespace(self, node: ir.Node) -> str:
        return node.metadata_props[NAMESPACE]


def in_groups(forward: Forward) -> Forward:
    """Each row holds several examples along a new second axis, so that shuffling and sharding keep them together."""
    rows = forward.rows
    if rows is None or any(forward.axes.values()) or (isinstance(rows, int) and rows % 2):
        raise Error("loss: contrastive needs inputs whose first axis is the batch, of any size or of an even one.")
    dims: dict[str, Dims] = {}
    for name in forward.axes:
        own, *others = forward.batch[name].dims
        dims[name] = (own // 2, 2, *others) if isinstance(own, int) else (own, symbol("members"), *others)
    op, bound = forward.begun_again(dims)
    with op.scope("forward/members"):
        for value in (forward.batch[name].value for name in dims):
            note_feeding((x := bound[value]).value, members=2)
            bound[value] = shapes.reshape(op, x, shapes.volume(op, x, 0, 2), shapes.shape(op, x, 2))
        members = shapes.size(op, x, 1)
    replay = Rebuild(op, bound)
    replay.run(forward.op.graph)
    return replace(forward.moved_to(op, lambda x: replay[x.value]), members=members)
