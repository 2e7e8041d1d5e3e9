"""Activations and dropout."""

import math

import onnx_ir as ir

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.semantics import operand, source_of
from ortclip.graph.tensor import BOOL, Tensor
from ortclip.graph.traits import COPIES


@gradient("Relu")
def relu(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    positive = op.cast(y, BOOL) if y.dtype == ir.DataType.BFLOAT16 else y > 0  # CUDA cannot compare bfloat16
    return op.Where(positive, dy, 0)


@gradient("Sigmoid")
def sigmoid(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (y * (1 - y))


@gradient("Tanh")
def tanh(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * (1 - y * y)


@gradient("Softplus")
def softplus(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * op.Sigmoid(x)


@gradient("Softsign")
def softsign(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    denominator = 1 + op.Abs(x)
    return dy / denominator / denominator


@gradient("LeakyRelu")
def leaky_relu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > 0, dy, dy * alpha)


@gradient("PRelu", broadcasts=True)
def parametric_relu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, ...]:
    positive = x > 0
    return op.Where(positive, dy, dy * slope), op.Where(positive, 0, dy * x)


@gradient("ThresholdedRelu")
def thresholded_relu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > alpha, dy, 0)


@gradient("Shrink")
def shrink(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return op.Where(op.Abs(x) > lambd, dy, 0)


@gradient("Elu", "Selu")
def elu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, alpha: float, gamma: float = 1.0) -> Tensor:
    return dy * op.Where(x > 0, gamma, gamma * alpha * op.Exp(x))


@gradient("Celu")
def celu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return dy * op.Where(x > 0, 1, op.Exp(x / alpha))


@gradient("HardSigmoid")
def hard_sigmoid(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return op.Where((y > 0) & (y < 1), dy * alpha, 0)


@lowering("HardSwish")
def hard_swish(op: Builder, x: Tensor) -> Tensor:
    return x * op.HardSigmoid(x, alpha=1 / 6)


@lowering("Mish")
def mish(op: Builder, x: Tensor) -> Tensor:
    return x * op.Tanh(op.Softplus(x))


@lowering("Swish")
def swish(op: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return x * op.Sigmoid(x if alpha == 1 else x * alpha)


@lowering("SwiGLU")
def swish_gate(op: Builder, gate: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return swish(op, gate, alpha=alpha) * x


@lowering("GeGLU")
def gelu_gate(op: Builder, gate: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return op.Gelu(gate, approximate=approximate) * x


@gradient("Gelu")
def gelu(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    square = x * x
    if approximate == "tanh":
        a, b = math.sqrt(2 / math.pi), 0.044715
        t = op.Tanh(x * (a + a * b * square))
        return dy * (0.5 * (1 + t + x * (1 - t * t) * (a + 3 * a * b * square)))
    density = op.Exp(-0.5 * square) * (1 / math.sqrt(2 * math.pi))
    return dy * (0.5 + 0.5 * op.Erf(x * math.sqrt(0.5)) + x * density)


@gradient("Softmax")
def softmax(op: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    dx = y * (dy - op.ReduceSum(dy * y, [axis], keepdims=1))
    # A query that sees no key has a row of NaN, which the model replaces. The NaN of an overflow must stay.
    return op.Where(op.Equal(_mask_in(x), -math.inf), 0, dx) if _is_tested_for_nan(y.value) else dx


def _is_tested_for_nan(value: ir.Value) -> bool:
    return any(
        node.op_type == "IsNaN" or (node.op_type in COPIES and _is_tested_for_nan(node.outputs[0]))
        for node in value.consumers()
    )


def _mask_in(scores: Tensor) -> Tensor:
    """The mask that was added to them, which is smaller to keep, or else the scores themselves."""
    if (call := scores.producer) is None or call.operator != "Add":
        return scores
    masks = [x for x in call.inputs if x is not None and operand(source_of(x), "Where") is not None]
    return masks[0] if len(masks) == 1 else scores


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
