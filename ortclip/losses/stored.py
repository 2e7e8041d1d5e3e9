"""Losses as JSON, so that a step's own files are enough to evaluate it."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import onnx

from ortclip.graph.io import to_proto
from ortclip.losses.attach import function_model
from ortclip.losses.loss import Loss


@dataclass(frozen=True)
class _Function:
    """Stands for the onnxscript function that it was made from."""

    name: str
    model: str

    def to_model_proto(self) -> onnx.ModelProto:
        return onnx.load_model_from_string(base64.b64decode(self.model))


class _LossWithoutReads(Loss):
    """Of a step that records no `reads`. It went by the output's rank and last operator, and so must its evaluation."""

    follows_graph = False


def stored_loss(loss: Loss) -> dict[str, Any]:
    table = {field.name: getattr(loss, field.name) for field in fields(loss)}
    if not isinstance(loss.name, str | None):
        serialized = to_proto(function_model(loss)).SerializeToString(deterministic=True)
        table["name"] = {"name": loss.title, "model": base64.b64encode(serialized).decode()}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in table.items()}


def restored_loss(table: Mapping[str, Any]) -> Loss:
    name, kind = table["name"], Loss if "reads" in table else _LossWithoutReads
    return kind(**{**table, "name": _Function(**name) if isinstance(name, Mapping) else name})
