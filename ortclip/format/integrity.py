"""Marks in a checkpoint's metadata that tell a damaged file, and one that belongs to another model."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.format.signature import ORIGINAL_KEY, TRAINING_KEY, Signature
from ortclip.tensor_files import TensorData

_SAMPLED_ELEMENTS = 256
# Settings that give the same tensors another meaning.
_MEANINGS = {"lora": ("rank", "alpha"), "head": ("on", "pooling", "mask", "axis"), "optimizer": ("grad_averaging",)}


def checksum(tensors: Mapping[str, TensorData], crc: int = 0) -> int:
    """CRC-32 of all the tensors' bytes, in the order of their names. `crc` is that of the tensors before them."""
    for name in sorted(tensors):
        crc = zlib.crc32(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data, crc)
    return crc


def model_marks(step: ir.Model, signature: Signature) -> dict[str, int]:
    """`model` is of the original's operators and the start of each frozen weight, and `frozen` of all of them.

    Neither depends on the optimizer or the precision.
    """
    try:
        original = onnx.load_model_from_string(base64.b64decode(step.metadata_props.get(ORIGINAL_KEY, "")))
    except Exception as error:  # whatever the parsers raise
        raise Error(f"The step's copy of the original model is damaged ({first_line(error)}).") from error
    own = [node for node in original.graph.node if all(entry.key != TRAINING_KEY for entry in node.metadata_props)]
    added = {name for node in original.graph.node for name in node.input} - {x for node in own for x in node.input}
    crc = zlib.crc32(repr(sorted(str(node.op_type) for node in own)).encode())
    small = (x for x in original.graph.initializer if x.name not in added and x.name not in signature.initializers)
    whole = sum(zlib.crc32(x.raw_data) for x in small if x.data_type != onnx.TensorProto.INT64) % 2**32
    for name, place in sorted(signature.initializers.items()):
        value = None if name in added else step.graph.initializers.get(place)
        if value is not None and value.const_value is not None:
            array = value.const_value.numpy()
            crc = zlib.crc32(array.flat[:_SAMPLED_ELEMENTS].tobytes(), crc)
            whole = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, whole)
    return {"model": crc, "frozen": whole}


def check_meaning(signature: Signature, entries: Mapping[str, Any], path: object) -> None:
    then, now = _meanings(entries.get("settings")), _meanings(signature.settings)
    for name in (name for name in now if name in then and then[name] != now[name]):
        raise Error(
            f"{path}: was trained with the {name} {then[name]!r}, and this step has {now[name]!r}. "
            "Its tensors would mean something else here. Make the step with the same setting."
        )


def _meanings(settings: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for option, names in _MEANINGS.items():
        if isinstance(settings, dict) and isinstance(table := settings.get(option), dict):
            found |= {f"{option} {name}": table[name] for name in names if name in table}
    if "lora alpha" in found and found["lora alpha"] is None:
        found["lora alpha"] = found.get("lora rank")
    return found


def verify(
    step: ir.Model, signature: Signature, tensors: Mapping[str, TensorData], entries: Mapping[str, Any], path: object
) -> None:
    """A file without the marks, as other hosts write it, passes."""
    if "checksum" in entries and entries["checksum"] != checksum(tensors):
        raise Error(
            f"{path}: is damaged: its tensors do not match its checksum. "
            "If you changed them on purpose, save them without the metadata."
        )
    if "model" in entries and any(
        entries.get(name, mark) != mark for name, mark in model_marks(step, signature).items()
    ):
        raise Error(
            f"{path}: belongs to another model, whose operators or frozen weights differ. "
            "If its run had --weights, give those again. "
            "To take its weights all the same, pass them to Trainer.set_weights."
        )
