"""Loading and saving models. Weights are shared or mapped, never copied."""

import math
import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.parser
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import PathLike, existing_file

ModelLike: TypeAlias = PathLike | onnx.ModelProto | ir.Model

# Protocol buffers end at 2 GiB; this leaves room for the graph itself.
_MOST_INLINE_BYTES = 1800 * 2**20
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")


def load_model(source: ModelLike) -> ir.Model:
    """A private, sorted copy of the model's structure, which the caller may edit."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | ir.Model):
        raise Error(f"A model is a path, an onnx.ModelProto or an onnx_ir.Model, not a {type(source).__name__}.")
    path = None if isinstance(source, onnx.ModelProto | ir.Model) else existing_file(source)
    try:
        if isinstance(source, ir.Model):
            model = source.clone()
        else:
            model = ir.serde.deserialize_model(source if isinstance(source, onnx.ModelProto) else _parse(Path(source)))
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        if not model.graph.outputs or not model.opset_imports:
            raise ValueError("it has no outputs or no opset")
        if path is not None:
            ir.external_data.set_base_dir(model.graph, path.resolve().parent)
        model.graph.sort()
        for graph in model.graphs():
            for value in graph.initializers.values():
                _check_data(value, path)
                if path is None and value.const_value is not None and value.dtype != ir.DataType.STRING:
                    value.const_value = _alias(value.const_value)
    except Error:
        raise
    except Exception as error:  # the parsers raise many kinds, and all mean the same here
        raise Error(f"{path or 'The model'}: is not a valid ONNX model ({first_line(error)}).") from error
    return model


def _parse(path: Path) -> onnx.ModelProto:
    if path.suffix in _TEXT_SUFFIXES:
        return onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    return onnx.load_model_from_string(path.read_bytes())


def _alias(data: ir.TensorProtocol) -> ir.TensorProtocol:
    """Renaming a value renames its tensor, and the caller's tensors must stay as they are."""
    return ir.LazyTensor(lambda: data, data.dtype, ir.Shape(data.shape.numpy()), name=data.name)


def _check_data(value: ir.Value, path: Path | None) -> None:
    data = value.const_value
    if data is None or any(size < 0 for size in data.shape.numpy()):
        raise ValueError(f"the initializer {value.name!r} has no data or a negative size")
    value.shape, value.dtype = ir.Shape(data.shape.numpy()), data.dtype
    if isinstance(data, ir.ExternalTensor):
        _check_external(data, f"{path or 'The model'}: the data of {value.name!r}")
    elif isinstance(data, ir.serde.TensorProtoTensor) and data.dtype != ir.DataType.STRING:
        if data.raw.HasField("raw_data") and len(data.raw.raw_data) != data.nbytes:
            raise ValueError(f"the data of {value.name!r} does not fit its shape")
        if not data.raw.HasField("raw_data") and data.numpy().size != math.prod(data.shape.numpy()):
            raise ValueError(f"{value.name!r} has too few elements")


def _check_external(data: ir.ExternalTensor, subject: str) -> None:
    if not data.base_dir:
        raise Error(f"{subject} is in a separate file. Pass the model's path, so that it can be found.")
    folder = Path(data.base_dir).resolve()
    file = (folder / data.location).resolve()
    if not file.is_relative_to(folder):
        raise Error(f"{subject} is outside the model's folder, at {str(data.location)!r}. Put it beside the model.")
    if not file.is_file() or file.stat().st_size < (data.offset or 0) + data.nbytes:
        raise Error(f"{subject} should be in {str(file)!r}, which is missing or cut short.")


def is_large(model: ir.Model) -> bool:
    """Whether the weights must go in a file of their own."""
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(data.nbytes for data in tensors if data and data.dtype != ir.DataType.STRING) > _MOST_INLINE_BYTES


def write_model(model: ir.Model, path: Path) -> None:
    """Writes one file, or `path` and `path.data` if the weights are too large for one."""
    if is_large(model):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    elif path.suffix in _TEXT_SUFFIXES:
        onnx.save(to_proto(model), path, format="onnxtxt")
    else:
        path.write_bytes(to_proto(model).SerializeToString(deterministic=True))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    if any(isinstance(value.const_value, ir.ExternalTensor) for value in values):
        model = ir.external_data.load_to_model(model.clone())
    return ir.serde.serialize_model(model)
