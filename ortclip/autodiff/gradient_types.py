"""What a gradient is for each kind of value: a tensor, a quantized tensor or a sequence."""

from collections.abc import Callable

import onnx_ir as ir

from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor

_QUANTIZING = ("QuantizeLinear", "MatMulInteger", "ConvInteger", "QGemm", "MatMulInteger16")


def has_gradient(x: Tensor) -> bool:
    """Floats do, and so do the integers that a quantized model keeps its activations in.

    Taking those for indices would silently cut the gradient off.
    """
    while not x.dtype.is_floating_point():
        if (call := x.producer) is None or not call.inputs or call.inputs[0] is None:
            return False
        if call.node.op_type.endswith(_QUANTIZING) or call.node.op_type.startswith("QLinear"):
            return x is call.outputs[0]
        if call.inputs[0].dtype != x.dtype or x.dtype == ir.DataType.INT64:
            return False
        x = call.inputs[0]
    return True


def gradient_type(x: Tensor) -> ir.DataType:
    return x.dtype if x.is_float else FLOAT


def widened(op: Builder, x: Tensor) -> Tensor:
    """A 16-bit tensor in float32. Any other value stays as it is."""
    return op.cast(x, FLOAT) if x.dtype in HALF_TYPES and not x.is_sequence else x


def zeros(op: Builder, like: Tensor) -> Tensor:
    if like.is_sequence:
        return for_each(op, shapes.zeros_like, like)
    return op.assume(shapes.full(op, shapes.shape(op, like), 0, gradient_type(like)), like.known_dims)


def add(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    return for_each(op, add, a, b) if a.is_sequence else op.Add(a, b)


def for_each(op: Builder, formula: Callable[..., Tensor], *sequences: Tensor) -> Tensor:
    """The sequence of `formula(op, *elements)`."""
    with op.subgraph("element") as body:
        elements = [body.input(body.unused_name("element"), sequence.dtype, None) for sequence in sequences]
        result = body.output(body.unused_name("result"), formula(body, *elements))
    kind = Inferred(ir.SequenceType(ir.TensorType(result.dtype)), None)
    return op.emit("SequenceMap", sequences, {"body": body}, [kind])[0]
