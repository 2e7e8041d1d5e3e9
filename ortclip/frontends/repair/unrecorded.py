"""Repairs by structure and values alone, for models whose exporter left no records."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from ortclip.frontends.parameters import NAMED_AS_BUFFER, setting, why_constant
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.metadata import Inventory
from ortclip.frontends.repair.recorded import add_bias
from ortclip.frontends.repair.regroup import Provenance, regroup
from ortclip.frontends.repair.report import Notes
from ortclip.frontends.repair.scopes import first_call, known_modules, module_of
from ortclip.graph.editor import Editor, Use
from ortclip.graph.traits import SHAPE_READERS

_NORMALIZATION_INPUTS = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}
# How far a layer's next weight may lie.
_MOST_STEPS = 16
_MERGING_PRODUCERS = ("pytorch", "tf2onnx")
# The dynamo exporter leaves larger tensors alone, equal or not.
_MOST_MERGED_ELEMENTS = 1024


def separate_uniform(editor: Editor, notes: Notes) -> None:
    """Splits a tensor of equal elements among the layers that read it. One layer that runs twice keeps sharing."""
    values = evidence.float_initializers(editor.model)
    worth_reading = (v for v in values.values() if evidence.dims(v) and (_is_small(v) or len(v.uses()) > 1))
    uniform = dict.fromkeys(filter(evidence.is_uniform, worth_reading))
    kinds = Counter((evidence.dims(x), x.dtype, evidence.elements(x).flat[0]) for x in uniform if _is_small(x))
    if any(count > 1 for count in kinds.values()):
        return  # equal tensors survived, so nothing merged them
    shared, inventory = [v for v in uniform if len(v.uses()) > 1], Inventory(editor.graph)
    # A buffer's name may have outlived those of the parameters that were merged into it.
    suspects = [v for v in shared if why_constant(v, editor.model, inventory) in (None, "", NAMED_AS_BUFFER)]
    if editor.model.producer_name not in _MERGING_PRODUCERS:
        # Someone who writes a graph means what it shares, so only the biases and norms of real layers are in doubt.
        has_layers = any(_distinctive_weight(node, uniform) is not None for node in editor.graph.all_nodes())
        suspects = [value for value in suspects if has_layers and _starts_as_bias_or_scale(value)]
    if not suspects:
        return
    layers, claims, taken = _layers(editor.model, uniform), {}, set(values)
    order = {node: position for position, node in enumerate(editor.graph.all_nodes())}
    for value in suspects:
        names: dict[Hashable, str] = {}
        uses = [(node, index) for node, index in value.uses() if node in layers]
        # The first use that could be a parameter keeps the name.
        for use in sorted(uses, key=lambda use: (bool(setting(use[0], use[1], editor.model)), order[use[0]], use[1])):
            slot = use[1] if use[0].op_type.endswith("Normalization") else 0
            keys = [(layer, slot) for layer in (layers[use[0]], _fed_weight(use[0], uniform)) if layer is not None]
            known = next((names[key] for key in keys if key in names), None)
            claims[use] = Provenance(known or (_new_name(use, value, taken) if names else value.name or ""))
            names |= dict.fromkeys(keys, claims[use].name)
    regroup(editor, notes, claims, report.SEPARATED_BY_GUESS)


def _is_small(value: ir.Value) -> bool:
    return math.prod(evidence.dims(value)) <= _MOST_MERGED_ELEMENTS


def _starts_as_bias_or_scale(value: ir.Value) -> bool:
    return evidence.long_axes(value) <= 1 and evidence.elements(value).flat[0] in (0, 1)


def _layers(model: ir.Model, uniform: Container[ir.Value]) -> dict[ir.Node, Hashable]:
    """Identifies each node by the last distinctive weight before it, and by the uniform tensors read since."""
    known, numbers = known_modules(model), dict[Hashable, int]()
    latest: dict[ir.Value, tuple[int, int]] = {}  # the position of the last node that read a weight, and its layer
    layers: dict[ir.Node, Hashable] = {}
    for position, node in enumerate(model.graph.all_nodes()):
        if node.op_type in SHAPE_READERS:
            continue
        before = max((latest[x] for x in node.inputs if x in latest), default=(-1, -1))
        if (weight := _distinctive_weight(node, uniform)) is not None:
            # An embedding may serve an encoder and a decoder, so it says little about what follows.
            before = position, -1 if node.op_type == "Gather" else numbers.setdefault(weight, len(numbers))
            layers[node] = weight
        elif read := tuple(x for x in node.inputs if x in uniform):
            anchor = before[1] if before[1] >= 0 else _next_weight(node, uniform) or node
            before = position, numbers.setdefault((anchor, node.op_type, read), len(numbers))
            layers[node] = before[1]
        if node in layers and (module := module_of(node)) is not None:
            layers[node] = first_call(module, known)
        latest.update(dict.fromkeys(node.outputs, before))
    return layers


def _distinctive_weight(node: ir.Node, uniform: Container[ir.Value]) -> ir.Value | None:
    if node.op_type not in (*evidence.MULTIPLYING, "Gather"):
        return None
    weights = (evidence.initializer_behind(x) for x in node.inputs)
    return next((x for x in weights if x is not None and x not in uniform and evidence.dims(x)), None)


def _next_weight(node: ir.Node, uniform: Container[ir.Value]) -> ir.Value | None:
    reached = [node]
    for _ in range(_MOST_STEPS):
        following = (after for one in reached for after in one.successors() if after.op_type not in SHAPE_READERS)
        reached = list(dict.fromkeys(following))
        if weights := [weight for one in reached if (weight := _distinctive_weight(one, uniform)) is not None]:
            return weights[0]
    return None


def _fed_weight(node: ir.Node, uniform: Container[ir.Value]) -> tuple[ir.Value, int] | None:
    """The weight that a normalisation's result meets with nothing mixed in, and after how many nodes."""
    for distance in range(2 if node.op_type.endswith("Normalization") or node.op_type == "Mul" else 0):
        following = [after for after in node.successors() if after.op_type not in SHAPE_READERS]
        for after in following:
            if (weight := _distinctive_weight(after, uniform)) is not None:
                return weight, distance
        if len(following) != 1 or len(following[0].predecessors()) != 1:
            break
        node = following[0]
    return None


def _new_name(use: Use, value: ir.Value, taken: set[str]) -> str:
    node, index = use
    is_norm = node.op_type.endswith("Normalization")
    role = _NORMALIZATION_INPUTS.get(index) if is_norm else "weight" if evidence.elements(value).any() else "bias"
    matmul = node if node.op_type != "Add" else next(iter(node.predecessors()), node)
    weight = evidence.initializer_behind(matmul.inputs[:2][-1]) if matmul.op_type in evidence.MULTIPLYING else None
    if role == "bias" and weight is not None and (weight.name or "").endswith(".weight"):
        wish = (weight.name or "").removesuffix("weight") + "bias"
    else:
        wish = f"{module_of(node) or node.outputs[0].name}.{role}"
    name = wish if wish not in taken else f"{wish}_{len(taken)}"
    taken.add(name)
    return name


def tie_transposes(editor: Editor, notes: Notes) -> None:
    """Ties a matrix to its exact transpose, if one is an embedding or has a name that the exporter made up."""
    values = evidence.float_initializers(editor.model).values()
    matrices = [value for value in values if len(evidence.dims(value)) == 2 and evidence.long_axes(value) == 2]
    shapes = Counter(evidence.dims(value) for value in matrices)
    matrices = [value for value in matrices if shapes[evidence.dims(value)[::-1]] and 0 not in evidence.dims(value)]
    # The original comes before its copy.
    matrices.sort(key=lambda value: (not evidence.is_looked_up(value), evidence.is_generated(value.name)))
    originals: defaultdict[Hashable, list[ir.Value]] = defaultdict(list)
    claims: dict[Use, Provenance] = {}
    for value in matrices:
        data = evidence.elements(value)
        if (corner := data[:8, :8]).tobytes() == corner.T.tobytes() and np.array_equal(data, data.T):
            continue  # an identity matrix is the transpose of every other
        if evidence.is_uniform(value):
            continue
        for original in originals[data.shape[::-1], corner.T.tobytes()]:
            likely = evidence.is_looked_up(original) or evidence.is_generated(value.name)
            if likely and np.array_equal(data.T, evidence.elements(original)):
                claims |= dict.fromkeys(value.uses(), Provenance(original.name or "", "Transpose"))
                break
        else:
            originals[data.shape, corner.tobytes()].append(value)
    regroup(editor, notes, claims)


def restore_biases(editor: Editor, notes: Notes) -> None:
    """The dynamo exporter's optimizer renames the nodes that it rewrites, which for Gemm means a deleted bias."""
    for node in editor.graph.all_nodes():
        rewritten = re.fullmatch(r"node_(Gemm|Conv|ConvTranspose)_\d+", node.name or "")
        if not rewritten or len(node.inputs) != 2 or (weight := evidence.initializer_behind(node.inputs[1])) is None:
            continue
        if node.op_type == "Gemm":
            add_bias(editor, notes, node, f"{(weight.name or '').removesuffix('.weight')}.bias", shared=True)
        else:  # a convolution without a bias is given one of zeros first, and then loses it in the same way
            notes.add(report.NO_RECORDS, weight.name)
