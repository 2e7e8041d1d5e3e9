"""Keeps images channels-last from one convolution to the next, which is how tensor cores must read them.

Such an image stands in the trace as a Transpose to the model's own order. Work on it moves under that Transpose.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.trace import is_plain, operand, operator_of
from ortclip.graph import traits
from ortclip.graph.tensor import Operand, Tensor


def to_last(op: GpuTrace, x: Tensor) -> Tensor:
    return op.transposed(x, [0, *range(2, x.rank), 1])


def last_axis(axis: int, rank: int) -> int:
    """Where one of the model's axes lies."""
    return [0, rank - 1, *range(1, rank - 1)][axis]


class ChannelsLast:
    def __init__(self, op: GpuTrace) -> None:
        self._op = op
        self._views: set[Tensor] = set()

    def __contains__(self, x: object) -> bool:
        return isinstance(x, Tensor) and x in self._views

    def view(self, image: Tensor) -> Tensor:
        """A channels-last image in the model's order."""
        y = self._op.transposed(image, [last_axis(axis, image.rank) for axis in range(image.rank)])
        if operator_of(y) == "Transpose" and operand(y) is image:
            self._views.add(y)
        return y

    def sink(
        self, operator: str, operands: Sequence[Operand], attributes: Mapping[str, Any], _: object
    ) -> tuple[Tensor, ...] | None:
        """The builder's interceptor."""
        view = next((x for x in operands if isinstance(x, Tensor) and x in self._views), None)
        if view is None or operator == "Identity" or not (operator in traits.ELEMENTWISE or operator == "Concat"):
            return None
        op, rank = self._op, view.rank
        inputs = op.as_tensors(operator, operands)
        if any(x is not None and (x.known_dims is None or x.rank > rank or not op.knows(x.dims)) for x in inputs):
            return None
        if operator == "Cast":
            return (self.view(op.cast(operand(view), attributes["to"])),)
        moved = [x if x is None or not x.rank else self._moved(x, rank) for x in inputs]
        axis = {"axis": last_axis(attributes["axis"], rank)} if operator == "Concat" else {}
        y = op.emit(operator, moved, {**attributes, **axis})[0]
        op.measure(y)
        return (self.view(y),)

    def _moved(self, x: Tensor, rank: int) -> Tensor:
        op = self._op
        is_expanded = operator_of(x) == "Expand" and x.producer not in op.left_to_runtime
        if is_expanded and x.rank == rank and is_plain(op, operand(x)):
            return op.expanded(self._moved(operand(x), rank), (x.dims[0], *x.dims[2:], x.dims[1]))
        return to_last(op, op.reshaped(x, (1,) * (rank - x.rank) + x.dims))
