"""A step by its stages."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortclip.fusion import regions
from ortclip.inspection.subject import Subject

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
_QUIET |= dict.fromkeys(("weight", "hysteresis", "floor"), 1)
_QUIET |= {"growth_factor": 2, "backoff_factor": 0.5, "ceiling": 2**24, "l2": 0}


@dataclass(frozen=True)
class Stage:
    name: str
    nodes: int
    summary: str
    settings: dict[str, Any]


def stage_of(node: ir.Node) -> str:
    return regions.stage_of(node) or "other"


def layer_of(node: ir.Node) -> str:
    """The model's node, or the parameter, that a node of the step was added for."""
    stage, _, rest = regions.place_of(node).partition("/")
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
    if stage == "loss_scale" and isinstance(settings.get(stage), dict):
        return f"dynamic, {words}"
    if stage == "loss_scale":
        return f"fixed at {words}" if settings.get(stage) else "none"
    return words or _PURPOSES.get(stage, "")


def setting_text(value: Any) -> str:
    """Settings in few words: those that are off or unremarkable are left out."""
    if isinstance(value, Mapping):
        shown = {key: x for key, x in value.items() if x is not False and x not in (None, [], _QUIET.get(key))}
        bare = ("name", "optimizer", "loss", "loss_scale")
        texts = (setting_text(x) if key in bare else f"{key}={setting_text(x)}" for key, x in shown.items())
        return ", ".join(filter(None, texts))
    if isinstance(value, list):
        items = [setting_text(item) for item in value]
        return "; ".join(filter(None, items)) if value and isinstance(value[0], dict) else f"({', '.join(items)})"
    return f"{value:g}" if isinstance(value, float) else str(value)
