"""The few operators that a plan has besides the standard ones. Each is defined by its formula in standard operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.rules.convolution import Window, kernel_gradient
from ortclip.files import Array
from ortclip.format.signature import PREFIX
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim
from ortclip.graph.functions import DOMAIN
from ortclip.graph.inference import Inferred
from ortclip.graph.splice import splice
from ortclip.graph.tensor import FLOAT, Tensor, qualified_name

UNIFORM, PARTIAL_SUMS, KERNEL_GRADIENT = (f"{DOMAIN}::{name}" for name in ("Uniform", "PartialSums", "KernelGradient"))
# State that counts a step's runs, skipped or not. Dropout's masks are a hash of it.
MASK_COUNTER = PREFIX + "masks"
# A part of a sum starts at a multiple of this, so that its loads are aligned.
PART_ALIGNMENT = 64
# Odd, and below 2^31, so that the formula's products fit int64. The first two are those of the hash "lowbias32".
MULTIPLIERS = 0x21F0AAAD, 0x735A2D97, 0x61C88647


def mask_state() -> dict[str, Array]:
    """A fixed start would repeat the masks after a restart."""
    return {MASK_COUNTER: np.asarray(np.random.default_rng().integers(2**32))}


def uniform(op: Builder, counter: Tensor, sizes: Tensor, *, salt: int, rank: int) -> Tensor:
    """Float32 in [0, 1): a hash, in 32-bit arithmetic, of a counter, a salt and each element's row and column."""

    def low(x: Tensor) -> Tensor:
        return op.BitwiseAnd(x, 2**32 - 1)

    def mixed(x: Tensor) -> Tensor:
        x = low(x)
        x = low(op.BitwiseXor(x, x / 2**16) * MULTIPLIERS[0])
        x = low(op.BitwiseXor(x, x / 2**15) * MULTIPLIERS[1])
        return op.BitwiseXor(x, x / 2**15)

    seed = mixed(mixed(counter) + salt)
    rows = shapes.positions(op, op.ReduceProd(shapes.vector(op, 1, op.Slice(sizes, [0], [max(rank - 1, 0)]))))
    columns = shapes.positions(op, op.Gather(shapes.vector(op, 1, sizes), [rank]))
    keys = op.BitwiseXor(mixed(rows + seed), seed)
    bits = mixed(op.Unsqueeze(keys, [1]) + low(columns) * MULTIPLIERS[2])
    return op.Reshape(op.cast(bits / 2**8, FLOAT) * 2.0**-24, sizes, allowzero=1)


def partial_sums(op: Builder, x: Tensor, *, axes: Sequence[int], parts: int) -> Tensor:
    """[parts, kept elements]: sums over consecutive stretches of the given axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    x = shapes.transpose(op, x, [*axes, *kept])
    length, width = shapes.volume(op, x, 0, len(axes)), shapes.volume(op, x, len(axes))
    stretch = (length + (parts * PART_ALIGNMENT - 1)) / (parts * PART_ALIGNMENT) * PART_ALIGNMENT
    padded = shapes.pad(op, shapes.reshape(op, x, length, width), shapes.vector(op, 0, stretch * parts - length), [0])
    return op.ReduceSum(shapes.reshape(op, padded, parts, stretch, width), [1], keepdims=0)


def convolution_kernel_gradient(op: Builder, x: Tensor, dy: Tensor, *, group: int, **window: Any) -> Tensor:
    return kernel_gradient(op, x, dy, Window.of(**window), group)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    UNIFORM: uniform,
    PARTIAL_SUMS: partial_sums,
    KERNEL_GRADIENT: convolution_kernel_gradient,
}


def intrinsic(
    op: Builder, operator: str, inputs: Sequence[Tensor], dtype: ir.DataType, dims: Sequence[Dim], **settings: Any
) -> Tensor:
    return op.emit(operator, inputs, settings, [Inferred(ir.TensorType(dtype), tuple(dims))])[0]


def formula_of(node: ir.Node) -> Callable[..., Tensor] | None:
    """As `splice` takes it. None for any other operator."""
    formula, settings = _FORMULAS.get(qualified_name(node)), {name: a.value for name, a in node.attributes.items()}
    return formula and (lambda op, _, *inputs: formula(op, *inputs, **settings))


def spell_out(model: ir.Model) -> None:
    for node in list(model.graph):
        if (formula := formula_of(node)) is not None:
            splice(node, formula, model.opset_imports[""])
