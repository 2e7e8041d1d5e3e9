"""Activations and dropout."""

import math

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import BOOL, Tensor


@gradient("Relu")
def relu(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return op.Where(y > 0, dy, 0)


@gradient("Sigmoid")
def sigmoid(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (y * (1 - y))


@gradient("Tanh")
def tanh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (1 - y * y)


@gradient("Softplus")
def softplus(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Sigmoid(x)


@gradient("Gelu")
def gelu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    square = x * x
    if approximate == "tanh":
        a, b = math.sqrt(2 / math.pi), 0.044715
        t = op.Tanh(x * (a + a * b * square))
        return dy * (0.5 * (1 + t + x * (1 - t * t) * (a + 3 * a * b * square)))
    density = op.Exp(-0.5 * square) / math.sqrt(2 * math.pi)
    return dy * (0.5 + 0.5 * op.Erf(x / math.sqrt(2)) + x * density)


@gradient("Softmax")
def softmax(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return y * (dy - op.ReduceSum(dy * y, [axis], keepdims=1))


@gradient("LogSoftmax")
def log_softmax(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return dy - op.Exp(y) * op.ReduceSum(dy, [axis], keepdims=1)


@lowering("Dropout")
def dropout(
    op: Builder, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None
) -> tuple[Tensor, Tensor]:
    """The result is computed from the mask, because the runtime deletes a Dropout whose mask nobody reads.

    The seed is dropped: it would replay the same masks after every restart.
    """
    ratio = op.constant(0.5) if ratio is None else ratio
    if training is None or any(t.constant is not None and not t.constant.item() for t in (training, ratio)):
        return x, shapes.full(op, shapes.shape(op, x), True, BOOL)
    _, kept = op.emit("Dropout", [x, ratio, training], outputs=2)
    scale = 1 / (1 - op.cast(ratio, x.dtype) * op.cast(training, x.dtype))
    return x * (op.cast(kept, x.dtype) * scale), kept
