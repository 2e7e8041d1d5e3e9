"""Reads optimizer_model.onnx as options of the transform, and a checkpoint's moments as a step's state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.format.signature import UPDATES, slot_key
from ortclip.frontends.ort_training.checkpoint import Checkpoint
from ortclip.graph.io import load_model

SLOTS = {"momentum0": "m", "momentum1": "v"}
_OPTIMIZERS = ("AdamWOptimizer", "SGDOptimizerV2")


def read_optimizer(path: Path) -> dict[str, Any]:
    """The options `optimizer`, as a table, and `max_norm`."""
    nodes = list(load_model(path).graph)
    *clips, update = nodes or [ir.node("Identity", [])]
    if update.op_type not in _OPTIMIZERS or [node.op_type for node in clips] not in ([], ["InplaceClipGradNorm"]):
        raise Error(
            f"{path}: is not AdamW or SGD with an optional clip, but {listing(node.op_type for node in nodes)}. "
            "Move the file away, and choose the optimizer with the optimizer option."
        )
    try:
        max_norm = _number(clips[0], "max_norm", 1.0) if clips else None
        table = _adamw(update) if update.op_type == "AdamWOptimizer" else {"name": "sgd"}
        return {"optimizer": table, "max_norm": max_norm}
    except TypeError as error:
        raise Error(f"{path}: an attribute of the optimizer has the wrong type. Generate it again.") from error


def _adamw(node: ir.Node) -> dict[str, Any]:
    """Mode 0 is PyTorch's AdamW, and mode 1, which the training API writes, is that of early transformers."""
    correction, order = ("step_size", "after") if node.attributes.get_int("adam_mode", 0) else ("moments", "before")
    return {
        "name": "adamw",
        "betas": (_number(node, "alpha", 0.9), _number(node, "beta", 0.999)),
        "eps": _number(node, "epsilon", 1e-8),
        "weight_decay": _number(node, "weight_decay", 0.01),
        "bias_correction": correction if node.attributes.get_int("correct_bias", 1) else "none",
        "decay_order": order,
    }


def _number(node: ir.Node, name: str, default: float) -> float:
    return as_written(node.attributes.get_float(name, default))


def as_written(number: float) -> float:
    """The shortest decimal that is the same in float32: 0.9, not 0.89999998."""
    return float(str(np.float32(number)))


def optimizer_state(checkpoint: Checkpoint, shapes: Mapping[str, Any]) -> dict[str, Array]:
    """`shapes` are those of the trainable parameters."""
    if (progress := checkpoint.progress) is None:
        return {}
    state: dict[str, Array] = {UPDATES: np.array(progress.updates, np.int64)}
    if not any("momentum1" in moments for moments in progress.moments.values()):  # SGD saves one, and never uses it
        return state
    for name, shape in shapes.items():
        for theirs, ours in SLOTS.items():
            moment = progress.moments.get(name, {}).get(theirs)
            if moment is None or shape != moment.shape:
                raise Error(
                    f"{checkpoint.path}: has no {theirs} of shape {shape} for {name!r}. "
                    "Use a checkpoint of this graph, or one without optimizer state."
                )
            if not np.isfinite(moment).all() or (ours == "v" and (moment < 0).any()):
                raise Error(f"{checkpoint.path}: {theirs} of {name!r} is not valid. Use an earlier checkpoint.")
            state[slot_key(ours, name)] = moment.astype(np.float32)
    return state
