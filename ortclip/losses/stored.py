"""Losses as JSON, so that a step's own files are enough to evaluate it."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from ortclip.format.signature import typed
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


def stored_loss(loss: Loss) -> dict[str, Any]:
    table = loss.as_table()
    if not isinstance(loss.name, str | None):
        serialized = to_proto(function_model(loss)).SerializeToString(deterministic=True)
        table["name"] = {"name": loss.title, "model": base64.b64encode(serialized).decode()}
    return table


def restored_loss(table: Mapping[str, Any]) -> Loss:
    name = table.get("name")
    return Loss(**{**table, "name": typed(name, _Function, "The step's loss") if isinstance(name, Mapping) else name})
