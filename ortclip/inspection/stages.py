"""A step by its stages, and what the transform made of each of the model's nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.opset import modernized
from ortclip.graph.replay import label
from ortclip.graph.tensor import FLOAT, HALF_TYPES
from ortclip.graph.traits import COPIES
from ortclip.inspection.diff.changes import Change, described
from ortclip.inspection.diff.edits import differing
from ortclip.inspection.structure import attributes, operator_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import type_name
from ortclip.transforms.precision import PRECISIONS, own_precision

# In the order of the data, each with the options that shape it.
STAGES: dict[str, tuple[str, ...]] = {
    "cast": ("precision", "keep_fp32"),
    "forward": ("lora", "head", "batch_norm", "shapes"),
    "loss": ("loss",),
    "loss_scale": ("loss_scale",),
    "backward": ("train", "freeze", "gradients", "seed", "keep_backward", "recompute"),
    "accumulate": ("accumulate",),
    "unscale": (),
    "norm": ("norm_type",),
    "skip": (),
    "clip": ("max_norm", "clip_eps", "clip_value"),
    "schedule": ("schedule",),
    "optimizer": ("optimizer", "groups", "no_decay"),
    "statistics": (),
    "report": ("report",),
    "constant": (),
}
_PURPOSES = {
    "unscale": "divides the norm and the clip coefficient by the scale",
    "skip": "no update unless the norm and the loss are finite",
    "schedule": "counts the updates",
    "statistics": "running statistics",
    "report": "loss, grad_norm, loss_scale, skipped, updated",
}
# Settings that say nothing to a reader while they have this value.
_QUIET = {"grad_averaging": True, "bias_correction": "moments", "decay_order": "before", "labels": "labels"}
_QUIET |= dict.fromkeys(("weight", "delta", "temperature", "hysteresis", "floor"), 1)
_QUIET |= {"growth_factor": 2, "backoff_factor": 0.5, "ceiling": 2**24}
_QUIET |= {"l2": 0, "label_smoothing": 0, "ignore_index": -100}


@dataclass(frozen=True)
class Stage:
    name: str
    nodes: int
    summary: str
    settings: dict[str, Any]


def namespace_of(node: ir.Node) -> str:
    return node.metadata_props.get(NAMESPACE, "")


def stage_of(node: ir.Node) -> str:
    return namespace_of(node).partition("/")[0] or "other"


def layer_of(node: ir.Node) -> str:
    """The model's node, or the parameter, that a node of the step was added for."""
    stage, _, rest = namespace_of(node).partition("/")
    return (rest.removeprefix("recompute/").removeprefix("cast/") if stage == "backward" else rest) or "loss"


def stages(step: Subject) -> list[Stage]:
    counts = Counter(stage_of(node) for node in step.model.graph.all_nodes())
    found = []
    for name in (name for name in dict.fromkeys((*STAGES, *counts)) if counts[name]):
        settings = {key: step.settings[key] for key in STAGES.get(name, ()) if key in step.settings}
        found.append(Stage(name, counts[name], _summary(name, settings, step), settings))
    return found


def _summary(stage: str, settings: Mapping[str, Any], step: Subject) -> str:
    signature, words = step.step, setting_text(settings)
    if stage == "backward":
        whose = "the graph's own " if signature.own_gradients else ""
        return f"{whose}gradients of {len(signature.parameters):,} parameters, {len(signature.frozen):,} frozen"
    if stage == "loss":
        told = [note.removeprefix("Loss: ").rstrip(".") for note in signature.notes if note.startswith("Loss: ")]
        return "; ".join(filter(None, (*told, words)))
    if stage == "loss_scale":
        scale = settings.get(stage)
        return (
            f"dynamic, {words}" if isinstance(scale, dict) else f"fixed at {setting_text(scale)}" if scale else "none"
        )
    return words or _PURPOSES.get(stage, "")


def setting_text(value: Any) -> str:
    """Settings in few words: those that are off or unremarkable are left out."""
    if isinstance(value, Mapping):
        shown = {key: x for key, x in value.items() if x is not False and x not in (None, [], _QUIET.get(key))}
        bare = ("name", "optimizer", "loss", "loss_scale")
        return ", ".join(
            filter(None, (setting_text(x) if k in bare else f"{k}={setting_text(x)}" for k, x in shown.items()))
        )
    if isinstance(value, list):
        items = [setting_text(item) for item in value]
        return "; ".join(filter(None, items)) if value and isinstance(value[0], dict) else f"({', '.join(items)})"
    return f"{value:g}" if isinstance(value, float) else str(value)


def forward_changes(original: ir.Model, step: Subject) -> Iterator[Change]:
    """Compares each of the model's nodes, at the step's opset, with the nodes that stand for it in the step."""
    versions = [model.opset_imports.get("") for model in (original, step.model)]
    if versions[0] != versions[1]:
        yield described(Change("changed", "opset", "ai.onnx"), {"version": (versions[0], versions[1])})
    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node in step.model.graph.all_nodes():
        if stage_of(node) == "forward" or (step.step.own_gradients and stage_of(node) == "backward"):
            groups[layer_of(node)].append(node)
    opset, usual = versions[1] or 1, PRECISIONS[own_precision(original)]
    model = modernized(original).graph
    shared = ir.convenience.create_value_mapping(model).keys() & ir.convenience.create_value_mapping(step.model.graph)
    for node in model.all_nodes():
        if node.op_type != "Constant":  # equal constants are shared, which changes no result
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
