"""Tells parameters from the other float initializers, and applies the user's choice of what trains."""

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.frontends.repair import evidence, tables
from ortclip.frontends.repair.evidence import float_initializers as float_initializers
from ortclip.frontends.repair.evidence import readers as readers
from ortclip.frontends.repair.metadata import Inventory
from ortclip.frontends.source import Source
from ortclip.globs import matching
from ortclip.graph.dataflow import ancestors
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.graph.traits import SCALE, SETTINGS, STATISTIC, constant_of

# Under this key of a value's `meta`, a repair leaves why it is constant, or None for a parameter.
VERDICT = "ortclip.constant"
NAMED_AS_BUFFER = "a buffer, by its name"

# The second kind is Paddle's.
PARAMETER_NAME = re.compile(r"(^|[./_])(weight|bias|kernel|gamma|beta|logit_scale)(:0)?$|\.[wb]_\d+$")
_BUFFER_NAME = re.compile(
    r"(^|[./_])(?<!log_)(mean|std|variance|running_var|inv_freq|mask|eps|epsilon|(cos|sin)_cached?)(:0)?$"
)
# What the dynamo exporter calls a tensor that `forward` fills, and TensorFlow a literal operand.
_LITERAL_NAMES = {
    "pytorch": re.compile(r"(new_)?(zeros|ones|full)(_like)?(_\d+)?"),
    "tf2onnx": re.compile(r".*/[xy]:0"),
}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def find_constants(model: ir.Model) -> dict[str, str]:
    """The float initializers that are no parameters, with the reason."""
    inventory = Inventory(model.graph)
    reasons = {name: why_constant(value, model, inventory) for name, value in float_initializers(model).items()}
    return {name: reason for name, reason in reasons.items() if reason}


def find_literals(model: ir.Model) -> dict[str, str]:
    """The float tensors that the outputs need from Constant nodes, less settings and plain numbers, with the reason."""
    needed, literals = ancestors(model.graph.outputs), {}
    for node in model.graph.all_nodes():
        data = node.attributes.get_tensor("value") if node.op_type == "Constant" and node in needed else None
        if data is None or data.dtype not in FLOAT_TYPES or not len(data.shape):
            continue
        is_number = data.size == 1 and model.producer_name == "pytorch"
        if not is_number and not all(setting(*use, model) for use in readers(node.outputs[0])):
            literals[node.outputs[0].name or ""] = "a literal in a Constant node"
    return literals


def why_constant(value: ir.Value, model: ir.Model, inventory: Inventory) -> str | None:
    """The exporter's records decide where there are any, and the structure elsewhere."""
    if 0 in evidence.dims(value):
        return "empty"
    recorded = value.meta.get(VERDICT, inventory.why_constant(value))
    declared = not recorded and (VERDICT in value.meta or bool(inventory.sources(value)))
    roles = [setting(node, index, model) for node, index in readers(value)]
    if roles and all(roles) and (not declared or roles[0] == STATISTIC):
        return roles[0]
    # PyTorch models hold these as parameters without a gradient, which no export records.
    if not evidence.is_multiplied(value) and evidence.is_sinusoid_table(value):
        return "a table of sinusoids"
    if evidence.is_multiplied(value) and tables.is_fourier_basis(value):
        return "a Fourier basis"
    if evidence.is_multiplied(value) and tables.is_filter_bank(value):
        return "a bank of filters"
    if declared:
        return None
    return recorded if recorded == "a buffer" else _by_structure(value, model) or recorded


def setting(node: ir.Node, index: int, model: ir.Model) -> str | None:
    """What an input is to its node, if it is nothing that could be learnt."""
    if (function := model.functions.get(node.op_identifier())) is not None:
        inner = readers(function.inputs[index]) if index < len(function.inputs) else ()
        roles = [SETTINGS.get(reader.op_type, {}).get(position) for reader, position in inner]
        return roles[0] if roles and all(roles) else None
    producers = [x.producer() for x in node.inputs if x is not None]
    if node.op_type == "Mul" and any(p is not None and p.op_type == "DynamicQuantizeLinear" for p in producers):
        return SCALE
    if node.op_type == "InstanceNormalization" and index and _reshapes_into_groups(producers[0]):
        return "the filler of a group normalisation"
    return SETTINGS.get(node.op_type, {}).get(index)


def _reshapes_into_groups(node: ir.Node | None) -> bool:
    """How both of PyTorch's exporters spell GroupNorm, whose own scale and bias come after."""
    if node is None or node.op_type != "Reshape" or len(node.inputs) < 2:
        return False
    shape = constant_of(node.inputs[1], defaults=True)
    return shape is not None and shape.ravel().tolist()[::2] == [0, -1] and shape.size == 3


def _by_structure(value: ir.Value, model: ir.Model) -> str | None:
    name, operators = value.name or "", {node.op_type for node, _ in readers(value)}
    from_pytorch = model.producer_name == "pytorch"
    if operators == {"PRelu"}:  # a fixed slope would be LeakyRelu's
        return None
    if not evidence.dims(value):
        # TorchScript writes literals as Constant nodes, and the dynamo exporter's names for them have no dot.
        named = from_pytorch and not evidence.is_generated(name) and ("." in name or _is_torchscript(value))
        return None if (named or PARAMETER_NAME.search(name)) and not _BUFFER_NAME.search(name) else "a scalar"
    if _are_frequencies(value):
        return "the frequencies of a position encoding"
    if evidence.is_multiplied(value) or (evidence.is_looked_up(value) and evidence.long_axes(value) == 2):
        return None
    data = evidence.elements(value)
    if (data <= evidence.MASKED).any() or (operators <= {"Mul", "Sub", "Where"} and _is_binary_matrix(value)):
        return "a mask"
    if PARAMETER_NAME.search(name):
        return None
    if _BUFFER_NAME.search(name):
        return NAMED_AS_BUFFER
    if operators <= _ARITHMETIC | {"Concat", "GridSample"} and tables.is_grid(value):
        return "a grid"
    if tables.is_number_of_activation(value):
        return "a number in an activation's formula"
    if _standardizes_input(value):
        return "it normalises the input"
    if (literal := _LITERAL_NAMES.get(model.producer_name or "")) and literal.fullmatch(name):
        return "a literal"
    if from_pytorch and evidence.is_generated(name) and evidence.is_uniform(value):
        if data.size == 1:
            return "a scalar"
        if operators <= {"LayerNormalization", "InstanceNormalization"} and name.startswith("val_"):
            return "the filler of a normalisation without parameters"
    return None


def _is_torchscript(value: ir.Value) -> bool:
    return all((node.name or "").startswith("/") for node, _ in readers(value))


def _is_binary_matrix(value: ir.Value) -> bool:
    data = evidence.elements(value)
    return evidence.long_axes(value) > 1 and bool(((data == 0) | (data == 1)).all()) and not evidence.is_uniform(value)


def _are_frequencies(value: ir.Value) -> bool:
    """Whether a vector falls from 1, and soon arrives at Sin or Cos."""
    if evidence.long_axes(value) != 1:
        return False
    data = evidence.elements(value).ravel().astype(np.float64)
    if data[0] != 1 or (np.diff(data) >= 0).any():
        return False
    reached = {value}
    for _ in range(4):
        nodes = {node for x in reached for node, _ in readers(x)}
        if any(node.op_type in ("Sin", "Cos") for node in nodes):
            return True
        reached = {node.outputs[0] for node in nodes}
    return False


def _standardizes_input(value: ir.Value) -> bool:
    """Whether the value is one of those in (input - mean) / std, on the way to a layer that has weights."""

    def is_input(x: ir.Value | None) -> bool:
        while x is not None and (node := x.producer()) is not None:
            fixed = all(y is None or not y.is_initializer() or y.shape == () for y in node.inputs[1:])
            passes = node.op_type in ("Cast", "Transpose", "Reshape") or (node.op_type in _ARITHMETIC and fixed)
            x = node.inputs[0] if passes else None
        return x is not None and x.is_graph_input() and not x.is_initializer()

    def is_centred_input(x: ir.Value | None) -> bool:
        node = None if x is None else x.producer()
        return node is not None and node.op_type == "Sub" and is_input(node.inputs[0])

    def leads_to_weights(node: ir.Node) -> bool:
        following = [reader for reader, _ in readers(node.outputs[0])]
        following += [reader for scale in following for reader, _ in readers(scale.outputs[0])]
        return any(reader.op_type in evidence.MULTIPLYING for reader in following)

    def fits(node: ir.Node, index: int) -> bool:
        first = node.op_type in ("Sub", "Div") and is_input(node.inputs[0])
        second = node.op_type in ("Mul", "Div") and is_centred_input(node.inputs[0])
        return index == 1 and (first or second) and leads_to_weights(node)

    uses = list(readers(value))
    return bool(uses) and all(fits(node, index) for node, index in uses)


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
    return sum(dim != 1 for dim in dims) <= 1 and operators <= _ARITHMETIC
