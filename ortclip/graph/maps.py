"""onnx-ir has no map type, yet scikit-learn's classifiers output one. In memory it travels as the value's metadata."""

import copy

import onnx

_KEY = "ortclip.map_type"


def without_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy if it has maps."""
    if not any(_has_map(value.type) for value in _values(model)):
        return model
    model = copy.deepcopy(model)
    for value in _values(model):
        if _has_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString(deterministic=True).hex())
            value.ClearField("type")
    return model


def with_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """Undoes `without_maps`, in place."""
    for value in _values(model):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return model


def _values(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    return [*model.graph.output, *model.graph.value_info]


def _has_map(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or (kind.HasField("sequence_type") and _has_map(kind.sequence_type.elem_type))
