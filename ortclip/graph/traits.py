"""What kind of thing each standard operator does. Every pass asks here, and keeps no list of its own."""

import onnx_ir as ir

from ortclip.files import Array


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read an input's shape, never its elements.
SHAPE_READERS = _named("Shape Size")
# The result is the first input with another shape, and may share its memory.
RESHAPES = _named("Identity Reshape Flatten Squeeze Unsqueeze")
# The result has each element of the first input once, perhaps in another order or type.
VIEWS = RESHAPES | _named("Transpose Cast CastLike")

COMPARISONS = _named("Less LessOrEqual Greater GreaterOrEqual Equal")
LOGIC = _named("And Or Xor Not")
# Each element of the result comes from the same position of the inputs, which are broadcast against one another.
BROADCASTING = COMPARISONS | _named("Add Sub Mul Div Pow Mod Min Max Sum Mean Where And Or Xor BitwiseAnd BitwiseXor")
ELEMENTWISE = BROADCASTING | _named("""
    Identity Cast Not Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sin Cos Floor Ceil Round IsNaN IsInf Clip
    Relu LeakyRelu Elu Selu Gelu Tanh Sigmoid HardSigmoid Softplus Softsign
""")
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in _named("Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare"))

# Dropout only in training mode: see `draws_random_numbers`.
RANDOM = _named("Dropout Bernoulli Multinomial RandomUniform RandomUniformLike RandomNormal RandomNormalLike")


def constant_of(value: ir.Value | None, most: int | None = None) -> Array | None:
    """The elements of a numeric constant that no caller can override, if it has at most `most` of them."""
    data = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    if data is None or data.dtype == ir.DataType.STRING or data.dtype.bitwidth < 8:
        return None
    return data.numpy() if most is None or data.size <= most else None


def draws_random_numbers(node: ir.Node) -> bool:
    if node.domain or node.op_type not in RANDOM:
        return False
    if node.op_type != "Dropout":
        return True
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    training = constant_of(node.inputs[2])
    return training is None or bool(training.item())
