"""Pooling."""

from typing import Any

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@lowering("GlobalAveragePool")
def global_average_pool(op: Builder, x: Tensor) -> Tensor:
    return op.ReduceMean(x, list(range(2, x.rank)))


@gradient("MaxPool")
def max_pool(op: Builder, dy: Tensor, y: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    _, winners = op.emit("MaxPool", [x], attributes | {"storage_order": None}, outputs=2)
    zeros, winners, dy = (op.Reshape(tensor, [-1]) for tensor in (shapes.zeros_like(op, x), winners, dy))
    return shapes.reshape_like(op, op.ScatterElements(zeros, winners, dy, reduction="add"), x)
