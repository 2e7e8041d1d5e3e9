"""The canonical form's operators beside the standard ones. Each is defined by its formula in standard operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.rules.convolution import Window, conv_weight_grad
from ortclip.files import Array
from ortclip.format.signature import PREFIX
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim
from ortclip.graph.functions import DOMAIN
from ortclip.graph.inference import Inferred
from ortclip.graph.splice import splice
from ortclip.graph.tensor import FLOAT, Tensor, qualified_name

UNIFORM, CONV_WEIGHT_GRAD = f"{DOMAIN}::Uniform", f"{DOMAIN}::ConvWeightGrad"
# State that counts a step's runs, skipped or not. Dropout's masks are a hash of it.
MASK_COUNTER = PREFIX + "masks"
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


def _conv_weight_grad(op: Builder, x: Tensor, dy: Tensor, *, group: int, **window: Sequence[int]) -> Tensor:
    return conv_weight_grad(op, x, dy, Window.of(**window), group)


# A backend adds its own.
FORMULAS: dict[str, Callable[..., Tensor]] = {UNIFORM: uniform, CONV_WEIGHT_GRAD: _conv_weight_grad}


def intrinsic(
    op: Builder, operator: str, inputs: Sequence[Tensor], dtype: ir.DataType, dims: Sequence[Dim], **settings: Any
) -> Tensor:
    return op.emit(operator, inputs, settings, [Inferred(ir.TensorType(dtype), tuple(dims))])[0]


def formula_of(node: ir.Node) -> Callable[..., Tensor] | None:
    """As `splice` takes it. None for any other operator."""
    formula, settings = FORMULAS.get(qualified_name(node)), {name: a.value for name, a in node.attributes.items()}
    return formula and (lambda op, _, *inputs: formula(op, *inputs, **settings))


def spell_out(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if (formula := formula_of(node)) is not None:
            splice(node, formula, model.opset_imports[""])
