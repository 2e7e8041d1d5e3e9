"""Loading and saving models. Weights are shared or mapped, never copied."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import PathLike, existing_file
from ortclip.graph import limits
from ortclip.graph.external import DataFiles
from ortclip.graph.maps import with_maps, without_maps
from ortclip.graph.validity import check_structure

ModelLike: TypeAlias = PathLike | onnx.ModelProto | ir.Model
_Piece: TypeAlias = bytes | ir.TensorProtocol

# The key of `model.meta` that lists the files a model came from.
FILES = "ortclip.files"
# And that which names the file of its weights, if they are not inside.
DATA_NAME = "ortclip.data_name"

# Protocol buffers end at 2 GiB; this leaves room for the graph itself.
_MOST_INLINE_BYTES = 1800 * 2**20
_LEAST_STREAMED_BYTES = 64 * 2**20
# Shape inference cannot read an external tensor, so small ones stay inside.
_MOST_SMALL_BYTES = 1024
_LEAST_WEIGHT_BYTES = 2**16
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
# Files that are taken for ONNX models, by how they begin.
_OTHER_FORMATS = {
    rb".{4}ORTM": "is in ONNX Runtime's own format, .ort, which cannot train. Give the .onnx file that it was "
    "converted from, and convert the tuned one with python -m onnxruntime.tools.convert_onnx_models_to_ort",
    rb".{4}TFL3": "is a TensorFlow Lite model. Convert it to ONNX with tf2onnx",
    rb"GGUF": "is a GGUF file. Give the model's name on the Hugging Face hub, or its export to ONNX",
    rb'.{4}\0{4}\{"': "is a safetensors file, which has weights and no graph. Give the model's folder or its ONNX file",
    rb"PK\x03\x04": "is a zip archive, such as a checkpoint of PyTorch or Keras. Export the model to ONNX",
    rb"version https://git-lfs": "is only a pointer of Git LFS. Fetch the file with git lfs pull",
}


def load_model(source: ModelLike) -> ir.Model:
    """A private, sorted copy of the model's structure, which the caller may edit."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | ir.Model):
        raise Error(f"A model is a path, an onnx.ModelProto or an onnx_ir.Model, not a {type(source).__name__}.")
    path = None if isinstance(source, onnx.ModelProto | ir.Model) else existing_file(source)
    try:
        if isinstance(source, ir.Model):
            model = source.clone()
        else:
            proto = source if isinstance(source, onnx.ModelProto) else _parse(Path(source))
            limits.check_proto(proto)
            if proto.graph.sparse_initializer:
                raise Error(f"{path or 'The model'}: has sparse initializers. Export it with dense ones.")
            model = ir.serde.deserialize_model(without_maps(proto))
        limits.check_model(model)
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        if not model.graph.outputs or not model.opset_imports:
            raise ValueError("it has no outputs or no opset")
        for graph in _all_graphs(model):
            check_structure(graph, model.opset_imports.get(""))
        model.graph.sort()
        _open_tensors(model, path)
    except Error:
        raise
    except limits.Excess as error:
        raise Error(f"{path or 'The model'}: {error}.") from error
    except Exception as error:  # the parsers raise many kinds, and all mean the same here
        raise Error(f"{path or 'The model'}: is not a valid ONNX model ({first_line(error)}).") from error
    return model


def files_of(model: ir.Model) -> list[Path]:
    """The model's own file and its data files, which no output may replace."""
    return list(model.meta.get(FILES, ()))


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        start = file.read(32)
    if problem := next((text for mark, text in _OTHER_FORMATS.items() if re.match(mark, start, re.DOTALL)), None):
        raise Error(f"{path}: {problem}.")
    limits.check_file_size(path.stat().st_size)
    if path.suffix in _TEXT_SUFFIXES:
        limits.check_text(text := path.read_text(encoding="utf-8-sig"))
        return onnx.parser.parse_model(text)
    return onnx.load_model_from_string(path.read_bytes())


def aliased(data: ir.TensorProtocol) -> ir.TensorProtocol:
    """Renaming a value renames its tensor, and the caller's tensors must stay as they are."""
    return ir.LazyTensor(lambda: data, data.dtype, ir.Shape(data.shape.numpy()), name=data.name)


def _own_copy(data: ir.TensorProtocol) -> ir.TensorProtocol:
    """Reading a Constant node names its tensor."""
    return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(data))


def is_plain_weight(data: ir.TensorProtocol) -> bool:
    """Whether it is large, and holds numbers of a type that NumPy itself has."""
    dtype = data.dtype.numpy()
    return dtype.isbuiltin == 1 and dtype.kind in "fiub" and data.nbytes >= _LEAST_WEIGHT_BYTES


def _as_array(data: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(data.numpy(), name=data.name, doc_string=data.doc_string, metadata_props=dict(data.metadata_props))


def _open_tensors(model: ir.Model, path: Path | None) -> None:
    files = DataFiles(path)
    # Each look at a tensor in a parsed file copies it, and one such tensor keeps the whole file in memory.
    detaches = path is not None and path.stat().st_size >= _LEAST_STREAMED_BYTES
    for graph in _all_graphs(model):
        for value in graph.initializers.values():
            data = _checked_data(value)
            if isinstance(data, ir.ExternalTensor):
                value.const_value, model.meta[DATA_NAME] = files.tensor(data), Path(data.location).name
            elif path is None and data.dtype != ir.DataType.STRING:
                value.const_value = aliased(data)
            elif detaches:
                value.const_value = _as_array(data) if is_plain_weight(data) else _own_copy(data)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, files.tensor(attribute.value))
                elif (detaches or not path) and attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, _own_copy(attribute.value))
    model.meta[FILES] = [*([path.absolute()] if path else files_of(model)), *files.contents]


def _all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield from (function.graph, *function.graph.subgraphs())


def _checked_data(value: ir.Value) -> ir.TensorProtocol:
    data = value.const_value
    if data is None or any(size < 0 for size in data.shape.numpy()):
        raise ValueError(f"the initializer {value.name!r} has no data or a negative size")
    value.shape, value.dtype = ir.Shape(data.shape.numpy()), data.dtype
    if isinstance(data, ir.serde.TensorProtoTensor) and data.dtype != ir.DataType.STRING:
        if data.raw.HasField("raw_data") and len(data.raw.raw_data) != data.nbytes:
            raise ValueError(f"the data of {value.name!r} does not fit its shape")
        if not data.raw.HasField("raw_data") and data.numpy().size != math.prod(data.shape.numpy()):
            raise ValueError(f"{value.name!r} has too few elements")
    return data


def is_large(model: ir.Model) -> bool:
    """Whether the weights must go in a file of their own."""
    return weight_bytes(model) > _MOST_INLINE_BYTES


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(data.nbytes for data in tensors if data and data.dtype != ir.DataType.STRING)


def write_model(model: ir.Model, path: Path, data: str | None = None) -> None:
    """Writes one file, or `path` and `path.data` if the weights are too large for one, or `data` names their file."""
    if data or is_large(model):
        data = data if data and data.startswith(path.name) else f"{path.name}.data"
        ir.save(model, path, format="protobuf", external_data=data, size_threshold_bytes=_MOST_SMALL_BYTES)
    elif path.suffix in _TEXT_SUFFIXES:
        onnx.save(with_maps(to_proto(model)), path, format="onnxtxt")
    elif weight_bytes(model) < _LEAST_STREAMED_BYTES:
        path.write_bytes(with_maps(to_proto(model)).SerializeToString(deterministic=True))
    else:
        with path.open("wb") as file:
            for piece in _serialized(model):
                file.write(piece if isinstance(piece, bytes) else _bytes_of(piece))


def _bytes_of(data: ir.TensorProtocol) -> bytes | memoryview:
    """Without a copy, where NumPy's layout is the file's."""
    return np.ascontiguousarray(data.numpy()).data if is_plain_weight(data) else data.tobytes()


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    try:
        return ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while isinstance(cause, ir.serde.SerdeError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, Error):  # such as that a file of weights has changed
            raise cause from None
        raise


def _serialized(model: ir.Model) -> list[_Piece]:
    """The model's bytes, with each weight left as it is. Serializing in one go would hold three copies of them all."""
    weights, skeleton = {}, model.clone()
    for name, value in skeleton.graph.initializers.items():
        data = value.const_value
        if data is not None and data.dtype != ir.DataType.STRING and data.nbytes > _MOST_SMALL_BYTES:
            empty = onnx.TensorProto(name=name, data_type=int(data.dtype), dims=data.shape.numpy())
            weights[name], value.const_value = data, ir.serde.TensorProtoTensor(empty)
    proto = with_maps(to_proto(skeleton))
    tensors = [
        _with_field(tensor, "raw_data", [[weights[tensor.name]]])
        if tensor.name in weights
        else [tensor.SerializeToString(deterministic=True)]
        for tensor in proto.graph.initializer
    ]
    return _with_field(proto, "graph", [_with_field(proto.graph, "initializer", tensors)])


def _with_field(message: Any, name: str, entries: Iterable[list[_Piece]]) -> list[_Piece]:
    """A protocol buffer's bytes, with `entries` as the contents of one length-delimited field."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    fields = message.ListFields()
    before = type(message)(**{field.name: value for field, value in fields if field.number < number})
    after = type(message)(**{field.name: value for field, value in fields if field.number > number})
    pieces: list[_Piece] = [before.SerializeToString(deterministic=True)]
    for entry in entries:
        length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in entry)
        pieces += [_varint(number << 3 | 2) + _varint(length), *entry]
    return [*pieces, after.SerializeToString(deterministic=True)]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
