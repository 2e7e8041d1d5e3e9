"""What a tensor's name, its elements and its readers give away."""

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.graph.traits import MATMULS, RECURRENT, SHAPE_READERS, VIEWS, behind

MULTIPLYING = MATMULS | {"FusedMatMul", *RECURRENT}
# Additive attention masks hold this, or less.
MASKED = -1e4
_REARRANGING = VIEWS | {"Slice", "Expand"}
# TorchScript's names for folded values, the dynamo exporter's, and tf2onnx's.
_GENERATED = re.compile(
    r"onnx::.*|_v_\d+|\d+|val_\d+|const_fold_opt__\d+"
    r"|(embedding|unsqueeze|view|permute|transpose|expand|repeat|slice|select|index|cat|getitem)(_\d+)?"
)


def float_initializers(model: ir.Model) -> dict[str, ir.Value]:
    return {name: value for name, value in model.graph.initializers.items() if value.dtype in FLOAT_TYPES}


def readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with the value, looking through those that only rearrange it."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type not in _REARRANGING and node.op_type not in SHAPE_READERS:
                yield node, index
            elif node.op_type in _REARRANGING and index == 0:
                pending.append(node.outputs[0])


def initializer_behind(value: ir.Value | None) -> ir.Value | None:
    """The float initializer that the value is a view of."""
    value = value and behind(value, _REARRANGING)
    return value if value is not None and value.is_initializer() and value.dtype in FLOAT_TYPES else None


def is_multiplied(value: ir.Value) -> bool:
    return any(node.op_type in MULTIPLYING for node, _ in readers(value))


def is_looked_up(value: ir.Value) -> bool:
    return any(node.op_type == "Gather" and index == 0 for node, index in readers(value))


def is_generated(name: str | None) -> bool:
    """Whether an exporter made the name up."""
    return _GENERATED.fullmatch(name or "0") is not None


def has_folded_bias(node: ir.Node) -> bool:
    """How TorchScript leaves a convolution that it has folded a BatchNorm into."""
    names = [value.name or "" for value in node.inputs[1:] if value is not None]
    return len(names) == 2 and all(name.startswith("onnx::Conv_") or name.isdigit() for name in names)


def elements(value: ir.Value) -> Array:
    return np.empty(0, np.float32) if value.const_value is None else value.const_value.numpy()


def dims(value: ir.Value) -> tuple[int, ...]:
    return (0,) if value.const_value is None else tuple(value.const_value.shape.numpy())


def long_axes(value: ir.Value) -> int:
    """The number of axes longer than 1: 0 for a single number and 1 for a vector, however they broadcast."""
    return sum(size != 1 for size in dims(value))


def is_uniform(value: ir.Value) -> bool:
    """Whether all elements are equal. Such tensors coincide by initialisation; any others are copies."""
    flat = elements(value).ravel()
    return flat.size > 0 and bool((flat[:64] == flat[0]).all() and (flat == flat[0]).all())


def is_sinusoid_table(value: ir.Value) -> bool:
    """Whether the rows are sines and cosines of positions, at several frequencies."""
    data = np.squeeze(elements(value))
    if data.ndim != 2 or data.shape[0] < 2 or data.shape[1] < 4:
        return False
    table = data[:32].astype(np.float64)
    table = table[table.any(axis=1)]  # a padding row is zeros
    largest = np.abs(table).max(initial=0)
    if len(table) < 2 or not 0.9 < largest < 2 or len(np.unique(table)) < 4:
        return False
    is_rounded = data.itemsize < 4 or (table == table.astype(np.float16)).all()  # Whisper's was stored in float16
    tolerance = 2e-2 if is_rounded else 1e-4
    if largest <= 1 and np.allclose((table**2).mean(axis=1), 0.5, rtol=0, atol=tolerance / 10):
        return True  # each sine comes with its cosine
    # Sines alone, or cosines alone: f(n-1) + f(n+1) = 2 cos(w) f(n).
    around, middle = table[:-2] + table[2:], table[1:-1]
    factor = (around * middle).sum(axis=0) / np.maximum((middle**2).sum(axis=0), 1e-30)
    fits = len(table) >= 4 and np.allclose(around, factor * middle, rtol=0, atol=tolerance)
    return bool(fits and factor.max() - factor.min() > 0.5)
