"""Tells parameters from the other float initializers, and applies the user's choice of what trains."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.globs import matching
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.sources.source import Source

# Inputs that configure an operator, by position.
_SETTINGS = {
    "BatchNormalization": {3: "a running statistic", 4: "a running statistic"},
    "Clip": {1: "a bound of Clip", 2: "a bound of Clip"},
    "Pad": {2: "a padding value"},
    "Pow": {1: "an exponent"},
    "RotaryEmbedding": {1: "a rotary table", 2: "a rotary table"},
}
_VIEWS = ("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Unsqueeze", "Squeeze")
_MATRIX_READERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Einsum")
_MASKED = -1e4


def float_initializers(model: ir.Model) -> dict[str, ir.Value]:
    return {name: value for name, value in model.graph.initializers.items() if value.dtype in FLOAT_TYPES}


def readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with the value, looking through those that only rearrange it."""
    for node, index in value.uses():
        if node.op_type not in _VIEWS:
            yield node, index
        elif index == 0:
            yield from readers(node.outputs[0])


def find_constants(model: ir.Model) -> dict[str, str]:
    """The float initializers that are no parameters, with the reason."""
    reasons = {name: _why_constant(value) for name, value in float_initializers(model).items()}
    return {name: reason for name, reason in reasons.items() if reason}


def _why_constant(value: ir.Value) -> str | None:
    roles = [_SETTINGS.get(node.op_type, {}).get(index) for node, index in readers(value)]
    data = value.const_value
    if roles and all(roles):
        return roles[0]
    if data is None or data.size == 0:
        return "empty"
    if not len(data.shape):
        return "a scalar"
    if not any(node.op_type in _MATRIX_READERS for node, _ in readers(value)):
        return "a mask" if (data.numpy().astype(np.float64) <= _MASKED).any() else None
    return None


def choose_trainable(source: Source, train: Sequence[str], freeze: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The initializers that may train, and why the other float initializers do not."""
    names = list(float_initializers(source.model))
    chosen = matching("train", train, names) if train or source.frozen_by_default else set(names)
    chosen.update(source.added)
    refused = matching("freeze", freeze, names)
    frozen = {}
    for name in names:
        if name in source.constants and name not in train:
            frozen[name] = source.constants[name]
        elif name in source.frozen and not train:
            frozen[name] = source.frozen[name]
        elif name in refused:
            frozen[name] = "matches freeze"
        elif name not in chosen:
            frozen[name] = source.frozen_by_default or "does not match train"
    if len(frozen) == len(names):
        why = "every parameter is frozen. Freeze less" if names else "the model has no float initializers. Give weights"
        raise Error(f"Nothing would train: {why}.")
    return [name for name in names if name not in frozen], frozen


def biases_and_norms(model: ir.Model) -> set[str]:
    return {name for name, value in float_initializers(model).items() if _is_bias_or_norm(value)}


def _is_bias_or_norm(value: ir.Value) -> bool:
    dims = [] if value.shape is None else list(value.shape)
    operators = {node.op_type for node, _ in readers(value)}
    if len(dims) <= 1 or any(operator.endswith("Normalization") for operator in operators):
        return True
    return sum(dim != 1 for dim in dims) <= 1 and operators <= {"Add", "Sub", "Mul", "Div"}
