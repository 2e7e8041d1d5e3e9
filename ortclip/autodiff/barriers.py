"""Keeps the runtime from computing early what the backward pass needs late.

A float copy of a quantized weight depends on constants alone. The runtime would fold it, or make all such copies at
the start of the step, and either way the whole model would be in memory as floats.
"""

import numpy as np

from ortclip.files import Array
from ortclip.graph.builder import Builder
from ortclip.graph.semantics import operand
from ortclip.graph.tensor import FLOAT, Tensor


def gate(op: Builder, after: Tensor) -> Tensor:
    """A flag of no meaning, which is known only once `after` is."""
    one_element = op.Slice(op.Reshape(after, [-1]), [0], [1])
    return op.ReduceSum(op.cast(one_element, FLOAT), keepdims=0) > 0


def constant_after(op: Builder, flag: Tensor, data: Array) -> Tensor:
    """The constant `data`, known only once the flag is."""
    return op.Where(flag, data, data)


def one_after(op: Builder, after: Tensor) -> Tensor:
    """The float 1, known only once `after` is."""
    return constant_after(op, gate(op, after), np.ones((), np.float32))


def dequantized_again(op: Builder, x: Tensor, after: Tensor) -> Tensor:
    """If `x` is a dequantized weight, a new copy, so that the one of the forward pass need not be kept."""
    call, stored = x.producer, operand(x, "DequantizeLinear", "Transpose", "Cast")
    if call is None or stored is None:
        return x
    settings = call.inputs[1:]
    if call.operator != "DequantizeLinear":
        inner = dequantized_again(op, stored, after)
        return x if inner is stored else op.emit(call.operator, [inner], call.attributes)[0]
    if stored.producer is not None or (scale := settings[0]) is None:
        return x
    late_scale = scale * op.cast(one_after(op, after), scale.dtype)
    return op.DequantizeLinear(stored, late_scale, *settings[1:], **call.attributes)
