"""Weights that a graph takes as inputs, with their values in a separate file."""

import zipfile
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line, listing
from ortclip.files import Array, PathLike, existing_file
from ortclip.tensor_files import read_tensors

Weights = PathLike | Mapping[str, Array]


def read_arrays(source: Weights) -> dict[str, Array]:
    """Named arrays from a mapping, an .npz file or a safetensors file."""
    if isinstance(source, Mapping):
        return {name: np.asarray(array) for name, array in source.items()}
    path = existing_file(source)
    if path.suffix.lower() == ".safetensors":
        return read_tensors(path)[0]
    if not zipfile.is_zipfile(path):
        raise Error(f"{path}: is not a whole .npz file. Save named arrays with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, zlib and numpy each have their own
        raise Error(f"{path}: cannot be read ({first_line(error)}).") from error


def bind_weights(model: ir.Model, weights: Mapping[str, Array]) -> None:
    """Makes initializers of the inputs that `weights` names, and replaces the initializers that it names."""
    graph = model.graph
    values = {value.name: value for value in (*graph.inputs, *graph.initializers.values()) if value.name in weights}
    if not values:
        raise Error(f"weights: the graph has no input or initializer named {listing(weights)}.")
    for name, value in values.items():
        array = weights[name or ""]
        declared = list(array.shape) if value.shape is None else list(value.shape)
        differs = any(isinstance(a, int) and a != b for a, b in zip(declared, array.shape, strict=False))
        if differs or len(declared) != array.ndim or array.dtype.kind not in "biufV":
            raise Error(f"weights: {name!r} is {array.dtype}{list(array.shape)}, but the graph needs {value.shape}.")
        data = ir.Tensor(np.asarray(array, value.dtype.numpy() if value.dtype else None, order="C"), name=name)
        value.const_value, value.shape, value.dtype = data, ir.Shape(array.shape), data.dtype
        if value.is_graph_input():
            graph.inputs.remove(value)
        graph.initializers[name or ""] = value
    model.ir_version = max(model.ir_version, 4)  # from here on, initializers need not be inputs
