"""The canonical graph, with what the GPU's lowering notes about it."""

from collections.abc import Sequence

from ortclip.backends.gpu.schedule.intrinsics import PARTIAL_SUMS
from ortclip.fusion.canonical.trace import Trace, operand
from ortclip.graph.dims import Dim, Dims
from ortclip.graph.tensor import Call, Tensor


class GpuTrace(Trace):
    def __init__(self, name: str, opset: int) -> None:
        super().__init__(name, opset)
        # What must lie in memory just as it is, because its readers gather from it.
        self.kept: set[Tensor] = set()
        # For each mean, its tensor and its axes.
        self.means: dict[Tensor, tuple[Tensor, Sequence[int]]] = {}

    def stored(self, x: Tensor) -> Tensor:
        whole = x
        while self.is_reshape(whole):
            whole = operand(whole)
        self.kept.add(whole)
        return x

    def number(self, size: Dim) -> Tensor:
        """The size as a scalar."""
        return self.reshaped(self.sizes((size,)), ())

    def expanded(self, x: Tensor, dims: Dims) -> Tensor:
        return self.assume(self.Expand(x, self.sizes(dims)), dims)

    def is_sum(self, call: Call) -> bool:
        return super().is_sum(call) or (call.operator == PARTIAL_SUMS and not call.attributes.get("centred"))
