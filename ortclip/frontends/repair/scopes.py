"""Repairs by what the TorchScript exporter leaves: Identity nodes for merged tensors, and modules in node names."""

import re

import onnx_ir as ir

from ortclip.frontends.parameters import why_constant
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.metadata import Inventory
from ortclip.frontends.repair.regroup import Provenance, regroup
from ortclip.frontends.repair.report import Notes
from ortclip.graph.dataflow import reads
from ortclip.graph.editor import Editor, Use, bypass
from ortclip.graph.traits import RECURRENT
from ortclip.iterables import grouped

_CALL_NUMBER = re.compile(r"_\d+$")
_RECURRENT_INPUTS = {1: "W", 2: "R", 3: "B"}


def module_of(node: ir.Node) -> str | None:
    """`encoder.layer.0.query` for the node `/encoder/layer.0/query/MatMul`."""
    if not (node.name or "").startswith("/"):
        return None
    path: list[str] = []
    for scope in (node.name or "").split("/")[1:-1]:
        if path and re.fullmatch(rf"{re.escape(path[-1])}(\.\d+)+(_\d+)?", scope):
            path.pop()  # the members of a Sequential repeat its name
        path.append(scope)
    return ".".join(path)


def first_call(module: str, known: set[str]) -> str:
    """A module's second call is scoped `name_1`. `known` are the modules that are named like that anyway."""
    return module if module in known else _CALL_NUMBER.sub("", module)


def known_modules(model: ir.Model) -> set[str]:
    return {name.rpartition(".")[0] for name in model.graph.initializers}


def separate_aliases(editor: Editor, notes: Notes) -> bool:
    """Undoes the exporter's merging, which leaves `Identity(kept)` under the other's name. Says if there was any."""
    families = grouped(filter(_is_alias, editor.graph), lambda node: reads(node)[0])
    named = [(kept, node) for kept, nodes in families.items() for node in nodes if not _is_folded(kept, node)]
    # Distinct parameters with the same random values show which modules are copies of one another.
    copied = {_difference(kept.name, node.outputs[0].name) for kept, node in named if not evidence.is_uniform(kept)}
    known = known_modules(editor.model) | {(node.outputs[0].name or "").rpartition(".")[0] for _, node in named}

    def place(value: ir.Value) -> tuple[str, str]:
        reader = next((node for node, _ in value.uses() if not _is_alias(node)), None)
        module = None if reader is None else module_of(reader)
        if reader is None or module is None:
            return "", value.name or ""
        return first_call(module, known), (reader.name or "").rpartition("/")[2]

    for kept, nodes in families.items():
        assert kept.const_value is not None
        home, is_uniform = place(kept), evidence.is_uniform(kept)
        owners = {home: kept}
        for node in nodes:
            here, is_folded = place(node.outputs[0]), _is_folded(kept, node)
            if is_folded and here in owners:
                bypass(node, owners[here])
            elif is_folded and not is_uniform and _difference(home[0], here[0]) not in copied:
                bypass(node, kept)
                if here[0] != home[0]:
                    notes.add(report.MAYBE_COPIES, f"{home[0]}.weight" if home[0] else kept.name)
            else:
                owners[here] = editor.replace_by_initializer(node, kept.const_value)
                notes.add(report.SEPARATED, owners[here].name)
    return bool(families)


def _is_alias(node: ir.Node) -> bool:
    if node.op_type != "Identity" or not node.inputs or node.outputs[0].is_graph_output():
        return False
    kept = node.inputs[0]
    if kept is None or evidence.initializer_behind(kept) is not kept:
        return False
    if node.name and not node.name.startswith("node_"):
        return re.fullmatch(r"Identity_\d+", node.name) is not None
    # Without the exporter's name for the node, Identity may be someone's way to share a weight.
    is_parameter = (node.outputs[0].name or "").endswith((".weight", ".bias"))
    return not node.metadata_props and is_parameter and evidence.is_uniform(kept)


def _is_folded(kept: ir.Value, alias: ir.Node) -> bool:
    """Each use of a shared weight is folded by itself, so two folded values may be one parameter."""
    return evidence.is_generated(alias.outputs[0].name) or evidence.is_generated(kept.name)


def _difference(first: str | None, second: str | None) -> frozenset[str]:
    """The two paths without the end that they have in common."""
    a, b = (first or "").split("."), (second or "").split(".")
    while a and b and a[-1] == b[-1]:
        del a[-1], b[-1]
    return frozenset({".".join(a), ".".join(b)})


def recover_names(editor: Editor, notes: Notes) -> None:
    """Names folded weights after the module that reads them, or else after the bias that follows."""
    claims: dict[Use, Provenance] = {}
    inventory, wished = Inventory(editor.graph), set(editor.graph.initializers)
    for name, value in evidence.float_initializers(editor.model).items():
        if not evidence.is_generated(name) or not value.uses() or why_constant(value, editor.model, inventory):
            continue
        node, index = next(iter(value.uses()))
        module = module_of(node) or _module_of_bias(node, index)
        is_linear = (node.op_type, index) == ("MatMul", 1) and len(evidence.dims(value)) == 2
        wish = f"{module}.{_role(node, index, value)}" if module else name
        if wish in wished and module:  # the module reads several
            wish += "".join(_CALL_NUMBER.findall(node.name or ""))
        if wish not in wished:
            wished.add(wish)
            notes.rename(name, wish)
            claims |= dict.fromkeys(value.uses(), Provenance(wish, "Transpose" if is_linear else None))
        if node.op_type == "Conv" and index == 1 and evidence.has_folded_bias(node):
            notes.add(report.FOLDED_NORM, wish)
    regroup(editor, notes, claims)


def _role(node: ir.Node, index: int, value: ir.Value) -> str:
    if node.op_type in RECURRENT:
        return _RECURRENT_INPUTS.get(index, "state")
    if node.op_type in evidence.MULTIPLYING:
        return "bias" if index == 2 else "weight"
    roles = {"Add": "bias", "Mul": "weight", "PRelu": "weight"}
    return roles.get(node.op_type, "table") if evidence.long_axes(value) == 1 else "table"


def _module_of_bias(node: ir.Node, index: int) -> str | None:
    following = node.outputs[0].consumers()
    if (node.op_type, index) != ("MatMul", 1) or len(following) != 1 or following[0].op_type != "Add":
        return None
    for bias in following[0].inputs:
        is_named = bias is not None and bias.is_initializer() and (bias.name or "").endswith(".bias")
        if bias is not None and is_named and (len(bias.uses()) == 1 or not evidence.is_uniform(bias)):  # not merged
            return (bias.name or "").removesuffix(".bias")
    return None
