"""What the transform made of each of the model's nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from ortclip.frontends.repair.history import ADDED
from ortclip.graph.opset import modernized
from ortclip.graph.replay import label
from ortclip.graph.tensor import FLOAT, HALF_TYPES
from ortclip.graph.traits import COPIES
from ortclip.inspection.diff.changes import Change, described
from ortclip.inspection.diff.edits import differing
from ortclip.inspection.diff.vertices import attributes
from ortclip.inspection.step_stages import layer_of, stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import type_name
from ortclip.inspection.wording import operator_of
from ortclip.iterables import grouped
from ortclip.transforms.autocast import PRECISIONS, own_precision


def model_stages(step: Subject) -> tuple[str, ...]:
    """The stages whose nodes come from the model."""
    return ("forward", "backward") if step.step.own_gradients else ("forward",)


def forward_changes(original: ir.Model, step: Subject) -> Iterator[Change]:
    """Compares each of the model's nodes, at the step's opset, with the nodes that stand for it in the step."""
    versions = [model.opset_imports.get("") for model in (original, step.model)]
    if versions[0] != versions[1]:
        yield described(Change("changed", "opset", "ai.onnx"), {"version": (versions[0], versions[1])})
    groups = grouped((node for node in step.model.graph.all_nodes() if stage_of(node) in model_stages(step)), layer_of)
    opset, usual = versions[1] or 1, PRECISIONS[own_precision(original)]
    model = modernized(original).graph
    shared = ir.convenience.create_value_mapping(model).keys() & ir.convenience.create_value_mapping(step.model.graph)
    repairs = {label(node) for node in original.graph.all_nodes() if ADDED in node.metadata_props}
    for node in model.all_nodes():
        # Equal constants are shared, which changes no result.
        if node.op_type != "Constant" and label(node) not in repairs:
            change = Change("changed", "node", label(node), operator_of(node), stage="forward")
            nodes = groups.get(label(node).lstrip("/"))
            if not nodes:
                yield Change("removed", "node", change.name, change.operator, stage="forward")
            elif details := _rewriting(node, nodes, opset, shared) | _retyping(node, nodes, usual):
                yield described(change, details)


def _aliases(value: ir.Value | None) -> Iterator[str | None]:
    """The names of a value, and of what it was cast from."""
    while value is not None:
        yield value.name
        node = value.producer()
        value = node.inputs[0] if node is not None and node.op_type in COPIES else None


def _rewriting(node: ir.Node, nodes: Sequence[ir.Node], opset: int, shared: set[str]) -> dict[str, tuple[Any, Any]]:
    """`shared` has the names of the values that are in both the model and the step."""
    # A target may put casts around a node, to round as a GPU would.
    core = [n for n in nodes if n.op_type != "Cast" or node.op_type == "Cast"] or nodes
    operators = [operator_of(n) for n in core]
    details: dict[str, tuple[Any, Any]] = {}
    if operators == [operator_of(node)]:
        details = differing(attributes(node, opset), attributes(core[0], opset))
        for index, (old, new) in enumerate(zip(node.inputs, core[0].inputs, strict=False)):
            names = [name for name in _aliases(new) if name in shared]
            if old is not None and old.name in shared and names and old.name not in names:
                details[f"input {index}"] = old.name, names[0]
    elif node.op_type != "Cast" or set(operators) != {"Cast"}:
        details["operator"] = operator_of(node), operators[0] if len(operators) == 1 else operators
    return details


def _retyping(node: ir.Node, nodes: Sequence[ir.Node], usual: ir.DataType) -> dict[str, tuple[Any, Any]]:
    """`usual` is the type of the model's weights, which stands in where it declares none."""
    own, types = node.outputs[0].dtype or usual, {value.dtype for n in nodes for value in n.outputs}
    new = next((dtype for dtype in (*HALF_TYPES, FLOAT) if dtype in types), own)
    return {"type": (type_name(own), type_name(new))} if new != own and {own, new} & set(HALF_TYPES) else {}
