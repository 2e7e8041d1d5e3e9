"""Functions of parameters that an exporter computed once and for all. A mask can be put back; the others are told."""

import re
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.frontends.parameters import VERDICT, why_constant
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.history import for_training
from ortclip.frontends.repair.metadata import Inventory, folded_from, stem
from ortclip.frontends.repair.report import Notes
from ortclip.frontends.repair.scopes import first_call, known_modules, module_of
from ortclip.graph.editor import Editor, redirect
from ortclip.graph.traits import RECURRENT
from ortclip.iterables import grouped

_MOVES = frozenset(
    """val t numpy_t numpy_T transpose permute squeeze unsqueeze view _unsafe_view reshape flatten unflatten expand
    repeat slice select narrow split split_with_sizes getitem cat stack clone alias detach _to_copy contiguous
    sym_size_int""".split()  # noqa: SIM905
)
# Their indices are computed too, so arithmetic beside them shows nothing.
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_MASKINGS = {"tril", "triu"}
_MASK_NAME = re.compile(r"mask|keep")
# What TorchScript folds into these is known: gates in another order, or a slope with more axes.
_REARRANGED_FOR = {*RECURRENT, "PRelu"}
# A pruned weight has more zeros than this, and one that was rounded to 8 bits has fewer.
_PRUNED_SHARE = 0.1


def folded_operators(value: ir.Value, inventory: Inventory) -> set[str]:
    """The arithmetic that the dynamo exporter did on the way from parameters to this tensor."""
    # What the graph still computes can only have given its shape.
    names = [x for x in (value.name or "", *folded_from(value)) if x not in inventory.position]
    names = [x for x in names if x not in inventory.computed]
    return arithmetic_in(names[:1] if _LOOKUPS.intersection(map(stem, names)) else names)


def arithmetic_in(names: Iterable[str]) -> set[str]:
    """The dynamo exporter names each value after its operator."""
    return {stem(name) for name in names if "/" not in name} - _MOVES - _LOOKUPS


def is_masked(value: ir.Value, inventory: Inventory) -> bool:
    """Whether the tensor is one parameter with some elements set to 0."""
    others = [name for name in folded_from(value) if name in inventory.position and name not in inventory.parameters]
    by_buffer = len(others) == 1 and _MASK_NAME.search(others[0].rpartition(".")[2]) is not None
    operators = folded_operators(value, inventory)
    is_form = (operators == {"mul"} and by_buffer) or (bool(operators) and operators <= _MASKINGS)
    data = evidence.elements(value)
    return is_form and len(inventory.sources(value)) == 1 and bool(data.any() and not data.all())


def restore_mask(editor: Editor, notes: Notes, parameter: ir.Value) -> None:
    _keep_only(editor, parameter, evidence.elements(parameter) != 0)
    notes.add(report.MASKED, parameter.name)


def hold_padded_biases(editor: Editor, notes: Notes) -> None:
    """ONNX's recurrent layers have two biases. For Keras's one, tf2onnx fills the second with zeros."""
    for node in list(editor.graph.all_nodes()) if editor.model.producer_name == "tf2onnx" else ():
        has_one = node.op_type in RECURRENT and not node.attributes.get_int("linear_before_reset")
        if has_one and node.inputs[3:] and (bias := node.inputs[3]) is not None and bias.is_initializer():
            own, added = np.split(evidence.elements(bias), 2, axis=-1)
            if not added.any():
                _keep_only(editor, bias, np.concatenate([np.ones_like(own), added], axis=-1))
                notes.add(report.ONE_BIAS, bias.name)


def _keep_only(editor: Editor, parameter: ir.Value, kept: Array) -> None:
    uses = list(parameter.uses())
    mask = editor.initializer(f"{parameter.name}/mask", kept.astype(evidence.elements(parameter).dtype))
    mask.meta[VERDICT] = "a mask"
    with for_training(editor):
        redirect(uses, editor.view("Mul", parameter, mask))


def warn_of_unrecorded_folds(editor: Editor, notes: Notes) -> None:
    """TorchScript gives what it folds a name such as `onnx::Mul_23`. Some of those are explained by their layer."""
    inventory, known = Inventory(editor.graph), known_modules(editor.model)
    layers = grouped(editor.graph, lambda node: first_call(module_of(node) or "", known))
    for name, value in evidence.float_initializers(editor.model).items():
        if not name.startswith("onnx::") or why_constant(value, editor.model, inventory) not in (None, "a scalar"):
            continue
        for node, index in evidence.readers(value):
            module = first_call(module_of(node) or "", known)
            if module_of(node) is not None and not _is_explained(value, node, index, module, layers[module]):
                notes.add(report.MAYBE_COMPUTED, name)


def _is_explained(value: ir.Value, node: ir.Node, index: int, module: str, layer: list[ir.Node]) -> bool:
    operators = {other.op_type for other in layer}
    if node.op_type in _REARRANGED_FOR or "InstanceNormalization" in operators:  # the second is a GroupNorm
        return True
    if node.op_type == "Conv":
        return evidence.has_folded_bias(node)  # which has its own warning
    data = evidence.elements(value)
    if (node.op_type, index) != ("MatMul", 1) or data.ndim != 2:
        return False
    # A Linear has no other nodes and tensors, and attention has its own names for them.
    named = (x.name or "" for other in layer for x in other.inputs if x is not None and x.is_initializer())
    is_linear = operators <= {"MatMul", "Add"} and all(x.startswith("onnx::") or x.endswith("bias") for x in named)
    is_pruned = _PRUNED_SHARE < np.mean(data[:64] == 0) < 1
    return ((bool(module) and is_linear) or "Softmax" in operators) and not is_pruned
