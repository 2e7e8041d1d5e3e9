"""What kind of thing each standard operator does. Every pass asks here, and keeps no list of its own."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.tensor import FLOAT_TYPES, qualified_name


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read an input's shape, never its elements.
SHAPE_READERS = _named("Shape Size")
# The result is the input, perhaps in another type.
COPIES = _named("Identity Cast")
# The result is the first input with another shape, and may share its memory.
RESHAPES = _named("Identity Reshape Flatten Squeeze Unsqueeze")
# The result has each element of the first input once, perhaps in another order or type.
VIEWS = RESHAPES | _named("Transpose Cast CastLike")
# The second input says which elements of the first are taken.
GATHERS = _named("Gather GatherElements GatherND")
# The result has some elements of the first input, perhaps several times.
SELECTIONS = GATHERS | _named("Expand Tile Slice Split Compress")

# Float32 with the digits of a 16-bit type. It exists only while a backend plans its kernels.
ROUNDED = "ortclip::Rounded"
COMPARISONS = _named("Less LessOrEqual Greater GreaterOrEqual Equal")
LOGIC = _named("And Or Xor Not")
# Each element of the result comes from the same position of the inputs, which are broadcast against one another.
BROADCASTING = COMPARISONS | _named("Add Sub Mul Div Pow Mod Min Max Sum Mean Where And Or Xor BitwiseAnd BitwiseXor")
ELEMENTWISE = BROADCASTING | _named(f"""{ROUNDED}
    Identity Cast Not Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sin Cos Floor Ceil Round IsNaN IsInf Clip
    Relu LeakyRelu Elu Selu Gelu Tanh Sigmoid HardSigmoid Softplus Softsign
""")
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in _named("Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare"))

# Sums of products. An input after the second, except in Einsum, is added to the result.
MATMULS = _named("MatMul Gemm Conv ConvTranspose Einsum")
# The runtime's own products of an activation and a matrix of a few bits for each weight.
QUANTIZED_MATMULS = _named("com.microsoft::MatMulNBits com.microsoft::MatMulBnb4")
# Layers that go through a whole sequence, with the same inputs in the same order.
RECURRENT = _named("LSTM GRU RNN")

# The result is nothing but a draw.
GENERATORS = _named("Bernoulli Multinomial RandomUniform RandomUniformLike RandomNormal RandomNormalLike")
# Dropout only in training mode: see `draws_random_numbers`.
RANDOM = GENERATORS | {"Dropout"}

# The inputs in which an operator is linear, all taken together: see `linear_inputs`.
_LINEAR = {
    **dict.fromkeys(VIEWS | SELECTIONS | _named("Neg Div Dropout Trilu CumSum ReduceSum ReduceMean"), slice(1)),
    **dict.fromkeys(
        _named("AveragePool GlobalAveragePool MaxUnpool Col2Im Resize DepthToSpace SpaceToDepth"), slice(1)
    ),
    **dict.fromkeys(_named("Add Sub Sum Mean Concat"), slice(None)),
    **dict.fromkeys(_named("Pad ScatterElements ScatterND"), slice(0, 3, 2)),
    "Where": slice(1, 3),
}

# Passes its input on, and no gradient back. It exists only until its graph is differentiated.
STOP = "ortclip.torch::StopGradient"

SCALE, STATISTIC = "a quantization scale", "a running statistic"
# The float inputs that configure an operator, by position, and what each is. The runtime's own operators are here too.
SETTINGS = {
    "BatchNormalization": {3: STATISTIC, 4: STATISTIC},
    "Clip": {1: "a bound of Clip", 2: "a bound of Clip"},
    "Dropout": {1: "a dropout ratio"},
    "OneHot": {1: "a setting of OneHot", 2: "a setting of OneHot"},
    "Pad": {2: "a padding value"},
    "Pow": {1: "an exponent"},
    "Resize": {1: "a setting of Resize", 2: "a setting of Resize"},
    "Upsample": {1: "a setting of Resize"},
    "RotaryEmbedding": dict.fromkeys((1, 2, 3), "a rotary table"),
    "GroupQueryAttention": dict.fromkeys((7, 8), "a rotary table"),
    "QuantizeLinear": {1: SCALE},
    "DequantizeLinear": {1: SCALE},
    "QLinearConv": dict.fromkeys((1, 4, 6), SCALE),
    "QLinearMatMul": dict.fromkeys((1, 4, 6), SCALE),
    "MatMulNBits": {2: SCALE, 3: SCALE},
    "MatMulBnb4": {2: SCALE},
    "QAttention": {3: SCALE, 4: SCALE},
    "DynamicQuantizeMatMul": {2: SCALE},
    "MatMulIntegerToFloat": {2: SCALE, 3: SCALE},
    "GatherBlockQuantized": {2: SCALE},
}


def constant_of(value: ir.Value | None, most: int | None = None, *, defaults: bool = False) -> Array | None:
    """The elements of a numeric constant, if it has at most `most` of them.

    An initializer that is also an input is only a default, which a caller can override. It counts with `defaults`.
    """
    if value is None or (value.is_graph_input() and not defaults):
        return None
    data = ir.convenience.get_const_tensor(value)
    if data is None or data.dtype == ir.DataType.STRING or data.dtype.bitwidth < 8:
        return None
    return data.numpy() if most is None or data.size <= most else None


def scalar_of(value: ir.Value | None) -> float | None:
    """The number in a constant or a default of one element, seen through casts."""
    data = None if value is None else constant_of(behind(value, COPIES), 1, defaults=True)
    return None if data is None or not data.size else float(data.astype(np.float64).item())


def behind(value: ir.Value, operators: Collection[str] = VIEWS) -> ir.Value:
    """Where a value comes from, back through the first inputs of these operators."""
    while (node := value.producer()) is not None and qualified_name(node) in operators:
        if not node.inputs or node.inputs[0] is None:
            break
        value = node.inputs[0]
    return value


def linear_inputs(node: ir.Node) -> Sequence[int]:
    """The positions of the inputs in which the node is linear, all taken together, while the others are held fixed."""
    if node.op_type == "Cast" and node.attributes.get_int("to") not in FLOAT_TYPES:
        return ()
    if node.domain or node.op_type not in _LINEAR or node.attributes.get_string("reduction") in ("mul", "min", "max"):
        return ()
    return range(len(node.inputs))[_LINEAR[node.op_type]]


def draws_random_numbers(node: ir.Node) -> bool:
    if node.domain or node.op_type not in RANDOM:
        return False
    if node.op_type != "Dropout":
        return True
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    training = constant_of(node.inputs[2])
    return training is None or bool(training.item())
