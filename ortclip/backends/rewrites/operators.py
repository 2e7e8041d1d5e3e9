"""Which operators each provider has kernels for, and for which types of their data input.

Slow tests compare the tables for CUDA and ROCm with the providers' own registries.
"""

from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir

from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, INT64

Operators: TypeAlias = Mapping[str, frozenset[ir.DataType]]

# The types that steps compute in. Others, such as uint8, are left to the provider.
TYPES = {
    "f": FLOAT,
    "d": DOUBLE,
    "h": ir.DataType.FLOAT16,
    "b": ir.DataType.BFLOAT16,
    "l": INT64,
    "i": ir.DataType.INT32,
    "?": BOOL,
}


def _table(text: str) -> Operators:
    """Each line has letters of TYPES, or * for all, and then operators."""
    rows = (line.split() for line in text.strip().splitlines())
    return {
        name: frozenset(dtype for letter, dtype in TYPES.items() if letters == "*" or letter in letters)
        for letters, *names in rows
        for name in names
    }


# onnxruntime-gpu 1.32, at opsets 20 and 21.
CUDA = _table("""
    fdhbl?  GatherND
    fdhbli  Abs Add Div Max Min Mod Mul Neg Pow ReduceSum Sign Sub Tile Where
    fdhli?  Equal
    fdhb?   Pad
    fdhbi   ReduceMean
    fdhli   CumSum Greater GreaterOrEqual Less LessOrEqual ReduceMax ReduceMin Shrink TopK
    fhli?   NonZero
    fdhb    ArgMax ArgMin Dropout Erf Exp Gelu Gemm IsInf IsNaN LayerNormalization MatMul Relu Sigmoid Softmax Sqrt
    fdhb    Sum Tanh
    fdhi    ReduceL1 ReduceL2 ReduceProd Resize
    fdhl    Clip
    fdli    EyeLike Range
    fdh     AveragePool BatchNormalization Ceil Conv ConvTranspose Cos DeformConv DepthToSpace Einsum Elu Floor GRU
    fdh     GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish InstanceNormalization LRN LSTM LeakyRelu Log
    fdh     LogSoftmax MaxPool PRelu RNN Reciprocal ReduceLogSum ReduceLogSumExp ReduceSumSquare RoiAlign Round Selu
    fdh     Sin Softplus Softsign SpaceToDepth ThresholdedRelu
    fh      LpNormalization QuantizeLinear
    li      BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    *       BitShift Cast Compress Concat ConcatFromSequence ConstantOfShape DequantizeLinear Expand Flatten Gather
    *       GatherElements Identity If Loop MatMulInteger OneHot RandomNormal RandomNormalLike RandomUniform
    *       RandomUniformLike Reshape ReverseSequence Scan ScatterElements ScatterND SequenceAt SequenceConstruct
    *       SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Size Slice Split Squeeze Transpose Trilu
    *       Unsqueeze NonMaxSuppression
    ?       And Not Or Xor
    f       GridSample
""")
# It has these only up to opset 21.
CUDA_UNTIL_21 = frozenset({"Dropout", "Elu", "EyeLike", "InstanceNormalization", "MaxPool", "Selu", "ThresholdedRelu"})

# onnxruntime-rocm 1.22.2, at opset 18.
ROCM = _table("""
    fdhbl?  GatherND
    fdhbli  Add Div Max Min Mod Mul Neg Sub Tile Where
    fdhli?  Equal
    fdhli   Abs CumSum Greater GreaterOrEqual Less LessOrEqual Pow Shrink Sign TopK
    fhbli   ReduceSum
    fhli?   NonZero
    fdh?    Pad
    fdhb    Dropout Erf Exp Gemm IsNaN LayerNormalization MatMul Relu Sigmoid Sqrt Sum Tanh
    fdhi    Resize
    fdhl    Clip
    fdli    EyeLike Range
    fhli    ReduceMax ReduceMin
    fdh     AveragePool Ceil Cos DepthToSpace Elu Floor GlobalAveragePool GlobalMaxPool HardSigmoid
    fdh     InstanceNormalization LRN LeakyRelu Log MaxPool PRelu Reciprocal Round Selu Sin Softplus Softsign
    fdh     SpaceToDepth ThresholdedRelu
    fhb     Softmax
    fhi     ReduceL1 ReduceL2 ReduceMean ReduceProd
    fd      IsInf
    fh      ArgMax ArgMin BatchNormalization Conv ConvTranspose Einsum LogSoftmax ReduceLogSum ReduceLogSumExp
    fh      ReduceSumSquare
    *       Cast Compress Concat ConcatFromSequence ConstantOfShape DequantizeLinear Expand Flatten Gather
    *       GatherElements Identity If Loop MatMulInteger OneHot RandomNormal RandomNormalLike RandomUniform
    *       RandomUniformLike Reshape ReverseSequence Scan ScatterElements ScatterND SequenceAt SequenceConstruct
    *       SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Size Slice Split Squeeze Transpose Trilu
    *       Unsqueeze NonMaxSuppression
    ?       And Not Or Xor
    f       QuantizeLinear
""")

# What the provider's source hands to MIGraphX, less Dropout and the random operators, which it gets wrong.
MIGRAPHX = _table("""
    *       Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu
    *       Clip Concat ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear
    *       Div DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    *       GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    *       GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization LRN LSTM LayerNormalization
    *       LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization MatMul MatMulInteger Max MaxPool Mean Min
    *       Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QLinearConv QLinearMatMul
    *       QuantizeLinear RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    *       ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence Round ScatterElements
    *       ScatterND Selu Shape Sigmoid Sign Sin Sinh Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt
    *       Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor
""")
