"""The preprocessing that scikit-learn's converter puts around a network."""

from ortclip.autodiff.registry import lowering
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT, Tensor


@lowering("ai.onnx.ml::Scaler")
def scaler(op: Builder, x: Tensor, *, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)) -> Tensor:
    x = x if x.is_float else op.cast(x, FLOAT)
    return op.cast((x - list(offset)) * list(scale), FLOAT)


@lowering("ai.onnx.ml::Normalizer")
def normalizer(op: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = op.cast(x, FLOAT)
    size = op.emit({"L1": "ReduceL1", "L2": "ReduceL2"}.get(norm, "ReduceMax"), [x, [-1]])[0]
    return x / op.Where(op.Equal(size, 0), 1, size)
